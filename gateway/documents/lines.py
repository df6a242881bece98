"""This module makes lines of a page's words, and puts each value of a form beside its label.

A form's values are drawn after all else, so the order of drawing does not say which label a value belongs to.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gateway.documents.order import Box, Line, box_around

CELL_GAP = 1.0  # in heights of a line
_MOST_FIELDS = 500  # each is compared with every row


class Word(NamedTuple):
    text: str
    box: Box
    joiner: str  # what parts it from the word before it in its row: a space, or a tab if it begins a cell
    is_value: bool = False


class Row(NamedTuple):
    words: list[Word]
    is_upright: bool
    piece: int | None = None  # names the part of the page that it begins in, if that is drawn apart from the rest


class Field(NamedTuple):
    box: Box
    is_ticked: bool | None = None  # None unless it is a check box or a radio button


def lines_of(rows: Sequence[Row], fields: Sequence[Field]) -> list[Line]:
    """Return the rows as lines, in the order of drawing except for the fields' values."""
    if fields:
        rows = _with_values_in_place(rows, fields[:_MOST_FIELDS])
    return [Line(_text_of(row.words), _box_of(row.words) if row.is_upright else None) for row in rows]


def _text_of(words: Sequence[Word]) -> str:
    return words[0].text + "".join(word.joiner + word.text for word in words[1:])


def _box_of(words: Sequence[Word]) -> Box:
    return box_around([word.box for word in words])


def _with_values_in_place(rows: Sequence[Row], fields: Sequence[Field]) -> list[Row]:
    values: dict[Field, list[Word]] = {field: [] for field in fields}
    placed = []
    field_of_piece: dict[int, Field | None] = {}
    for row in rows:
        first_field = _field_with(row.words[0], fields)
        if row.piece is not None:
            # A long value's last rows may lie below its field, and in the next one.
            first_field = field_of_piece.setdefault(row.piece, first_field) or first_field
        rest = _without_values(row, first_field, values)
        if rest.words:
            placed.append(rest)
    boxes = [_box_of(row.words) for row in placed]

    for field, words in sorted(values.items(), key=lambda item: item[0].box.left):
        if field.is_ticked is not None:
            value = Word("[x]" if field.is_ticked else "[ ]", field.box, " ")
        elif words:
            value = Word(_value_of(words), field.box, " ", is_value=True)
        else:
            continue
        place = _row_of_label(field, placed, boxes)
        if place is None:
            place = _place_below(field.box, boxes)
            placed.insert(place, Row([value], is_upright=True))
            boxes.insert(place, field.box)
        else:
            placed[place] = _with_value(placed[place], value)
    return placed


def _value_of(words: Sequence[Word]) -> str:
    is_one_row = all(word.joiner != "\n" for word in words[1:])
    has_cell_for_each_letter = len(words) > 2 and all(len(word.text) == 1 for word in words)
    if is_one_row and has_cell_for_each_letter:
        return "".join(word.text for word in words)
    return _text_of(words)


def _field_with(word: Word, fields: Iterable[Field]) -> Field | None:
    return next((field for field in fields if field.box.has_middle_of(word.box)), None)


def _without_values(row: Row, field: Field | None, values: dict[Field, list[Word]]) -> Row:
    """Move each cell that begins in a field to that field's words. `field` is that of the first cell."""
    if not row.is_upright:
        return row
    kept = []
    for place, word in enumerate(row.words):
        if word.joiner == "\t":
            field = _field_with(word, values)
        if field is None:
            kept.append(word)
        elif field.is_ticked is None:
            values[field].append(word._replace(joiner=word.joiner if place else "\n"))
        elif len(word.text) > 1 or not field.box.has_middle_of(word.box):  # it is not the tick's own glyph
            kept.append(word)
    return row._replace(words=kept)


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
    """Return the place after the nearest row above the box, in its own column if that has one."""
    above = [place for place, other in enumerate(boxes) if other.is_above(box)]
    higher = [place for place, other in enumerate(boxes) if other.top > box.top]
    return min(above or higher, key=lambda place: boxes[place].bottom, default=-1) + 1


def _with_value(row: Row, value: Word) -> Row:
    before = [word for word in row.words if word.box.left < value.box.left]
    after = [word for word in row.words if word.box.left >= value.box.left]
    if before:
        value = _parted_from(before[-1], value)
    if after:
        after[0] = _parted_from(value, after[0])
    return row._replace(words=[*before, value, *after])


def _parted_from(before: Word, word: Word) -> Word:
    is_far = word.box.left - before.box.right > CELL_GAP * min(before.box.height, word.box.height)
    are_values = before.is_value and word.is_value
    return word._replace(joiner="\t" if is_far or are_values else " ")
