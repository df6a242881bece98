"""This module makes lines of a page's words, and puts each value of a form beside its label.

A form's values are drawn after all else, so the order of drawing does not say which label a value belongs to.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.documents.order import Box, Line, box_around

CELL_GAP = 1.0  # in heights of a line
_TOUCHING_GAP = 0.1


class Word(NamedTuple):
    text: str
    box: Box
    joiner: str  # what parts it from the word before it in its row: a space, or a tab if it begins a cell
    piece: int | None = None  # names what it is in, if that is drawn apart from the page, as a field's value is
    is_value: bool = False


class Row(NamedTuple):
    words: list[Word]
    is_upright: bool


class Field(NamedTuple):
    """This is a form's field. A form that has been flattened has only the pieces that were its fields."""

    box: Box
    is_ticked: bool | None = None  # None unless it is a check box or a radio button
    is_comb: bool = False  # it has a cell for each letter
    piece: int | None = None  # set if it is only a low piece of text, which may never have been a field


def lines_of(rows: Sequence[Row], fields: Sequence[Field]) -> list[Line]:
    """Return the rows as lines, in the order of drawing except for the fields' values."""
    if fields:
        rows = _with_values_in_place(rows, fields)
    return [Line(_text_of(row.words), _box_of(row.words) if row.is_upright else None) for row in rows]


def _text_of(words: Sequence[Word]) -> str:
    return words[0].text + "".join(word.joiner + word.text for word in words[1:])


def _box_of(words: Sequence[Word]) -> Box:
    return box_around([word.box for word in words])


def _with_values_in_place(rows: Sequence[Row], fields: Sequence[Field]) -> list[Row]:
    placed, values = _values_apart(rows, fields)
    boxes = [_box_of(row.words) for row in placed]
    for field in sorted(values, key=lambda field: field.box.left):
        value = _as_word(field, values[field])
        is_piece = field.piece is not None
        place = _row_of_label(field, placed, boxes)
        if place is not None and is_piece and _is_in_other_column(value.box, boxes[place], boxes):
            place = None
        if place is None:
            place = _place_below(value.box, boxes)
            placed.insert(place, Row([value], is_upright=True))
            boxes.insert(place, value.box)
        else:
            placed[place] = _with_value(placed[place], value, may_touch=is_piece)
    return placed


def _values_apart(rows: Sequence[Row], fields: Sequence[Field]) -> tuple[list[Row], dict[Field, list[Word]]]:
    """Return the rows without the fields' words, and those words. A value may run far over its field's edge."""
    ticks = [field for field in fields if field.is_ticked is not None]
    values: dict[Field, list[Word]] = {field: [] for field in ticks}
    field_of_piece: dict[int | None, Field | None] = {None: None}
    rest = []
    for row in rows:
        if not row.is_upright:
            rest.append(row)
            continue
        kept = []
        for place, word in enumerate(row.words):
            if _is_glyph_of_tick(word, ticks):
                continue
            if word.piece not in field_of_piece:
                field_of_piece[word.piece] = _field_that_begins_with(word, fields)
            field = field_of_piece[word.piece]
            if field is None:
                kept.append(word)
            else:
                values.setdefault(field, []).append(word._replace(joiner=word.joiner if place else "\n"))
        if kept:
            rest.append(row._replace(words=kept))
    return rest, values


def _is_glyph_of_tick(word: Word, ticks: Sequence[Field]) -> bool:
    """A font may draw a box or its tick. But a letter that the page itself has in a box names that choice."""
    is_label = word.piece is None and word.text.isalnum()
    return len(word.text) == 1 and not is_label and any(tick.box.has_middle_of(word.box) for tick in ticks)


def _field_that_begins_with(word: Word, fields: Sequence[Field]) -> Field | None:
    for field in fields:
        is_for_text = field.piece is None and field.is_ticked is None
        if field.piece == word.piece or (is_for_text and field.box.has_middle_of(word.box)):
            return field
    return None


def _as_word(field: Field, words: Sequence[Word]) -> Word:
    if field.is_ticked is not None:
        return Word("[x]" if field.is_ticked else "[ ]", field.box, " ")
    if field.is_comb:
        return Word("".join(word.text for word in words), field.box, " ", is_value=True)
    box = field.box if field.piece is None else _box_of(words)
    return Word(_text_of(words), box, " ", is_value=True)


def _is_in_other_column(box: Box, label: Box, rows: list[Box]) -> bool:
    """Tell whether the box is apart from the label, and either lines up with a row near it or stands between two."""
    if box.left - label.right < CELL_GAP * label.height:
        return False
    near = [row for row in rows if max(row.bottom - box.top, box.bottom - row.top) < 2 * row.height]
    lines_up = any(abs(row.left - box.left) < row.height / 2 for row in near)
    is_between = any(row.is_above(box) for row in near) and any(box.is_above(row) for row in near)
    return lines_up or is_between


def _row_of_label(field: Field, rows: list[Row], boxes: list[Box]) -> int | None:
    """Return the nearest row beside the field. Only a box to tick may have its label on the right."""
    distances = {}
    for place, box in enumerate(boxes):
        if not rows[place].is_upright:
            continue
        gap = max(field.box.left - box.right, box.left - field.box.right, 0)
        if box.is_level_with(field.box) and (box.left < field.box.left or field.is_ticked is not None):
            distances[place] = (0, gap)
        elif box.right <= field.box.left and box.bottom < field.box.bottom < box.top:
            distances[place] = (1, gap)  # the value stands a little higher, as in the middle of a frame
    return min(distances, key=distances.__getitem__, default=None)


def _place_below(box: Box, boxes: list[Box]) -> int:
    """Return the place after the nearest row above the box. With none, `in_reading_order` moves it up from the end."""
    above = [place for place, other in enumerate(boxes) if other.is_above(box)]
    return min(above, key=lambda place: boxes[place].bottom, default=len(boxes) - 1) + 1


def _with_value(row: Row, value: Word, may_touch: bool) -> Row:
    """Put the value among the row's words. One that `may_touch` can be part of a word, such as a paler end of it."""
    before = [word for word in row.words if word.box.left < value.box.left]
    after = [word for word in row.words if word.box.left >= value.box.left]
    if before:
        value = value._replace(joiner=_joiner_between(before[-1], value, may_touch))
    if after:
        after[0] = after[0]._replace(joiner=_joiner_between(value, after[0], may_touch))
    return row._replace(words=[*before, value, *after])


def _joiner_between(before: Word, word: Word, may_touch: bool) -> str:
    gap = word.box.left - before.box.right
    height = min(before.box.height, word.box.height)
    if gap > CELL_GAP * height or (before.is_value and word.is_value):
        return "\t"
    if may_touch and abs(gap) < _TOUCHING_GAP * height:
        return ""
    return " "
