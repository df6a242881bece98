"""This module reads the words on a PDF's page. It runs in the sandbox."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from ctypes import addressof, c_double
from typing import Any, NamedTuple

from pypdfium2 import raw

from gateway.documents.columns import with_columns_apart
from gateway.documents.lines import CELL_GAP, Field, Row, Word, lines_of
from gateway.documents.order import Box, box_around, in_reading_order

_LINE_END_HYPHENS = ("\x02", "\ufffe")
_SAME_ANGLE = 0.1  # radians
_SAMPLED_ANGLES = 25
# Fonts map some glyphs to ligatures and to look-alike radicals, which a model hardly knows.
_LOOK_ALIKES = [*range(0xFB00, 0xFB07), *range(0x2F00, 0x2FD6), *range(0xF900, 0xFA6E)]
_PLAIN_FORMS = {code: unicodedata.normalize("NFKC", chr(code)) for code in _LOOK_ALIKES}


class PageText(NamedTuple):
    text: str
    boxes: list[Box]  # of its upright lines
    is_garbled: bool


def text_of(page: Any, fields: Sequence[Field], pieces: Mapping[int, int]) -> PageText:
    """Return the text in reading order. A wide gap, as between a table's cells, becomes a tab."""
    characters = page.get_textpage()
    quarters = _quarter_turns_of(characters)
    upright = -quarters % 4 * 90
    rotation = page.get_rotation()
    if rotation != upright:
        # PDFium orders a line's letters as they are shown, which scrambles a page that is upside down.
        page.set_rotation(upright)
        characters = page.get_textpage()
        page.set_rotation(rotation)

    rows = list(_rows_of(characters, quarters, pieces))
    lines = lines_of(rows, [field._replace(box=field.box.turned(quarters)) for field in fields])
    text = "\n".join(with_columns_apart(in_reading_order(lines)))
    # PDFium gives a character beyond 16 bits as two halves.
    text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").translate(_PLAIN_FORMS)
    return PageText(text, [line.box.turned(-quarters % 4) for line in lines if line.box], _is_garbled(characters))


def _is_garbled(characters: Any) -> bool:
    """Tell whether most of a page's glyphs are in fonts that do not say which characters they stand for."""
    sample = range(0, characters.count_chars(), 7)
    unknown = sum(raw.FPDFText_HasUnicodeMapError(characters, index) == 1 for index in sample)
    return 2 * unknown > len(sample)


def _quarter_turns_of(characters: Any) -> int:
    """Return how far most of the text is turned clockwise, as on a landscape page."""
    count = characters.count_chars()
    turns: Counter[int] = Counter({0: 0})
    for index in range(0, count, count // _SAMPLED_ANGLES + 1):
        if not raw.FPDFText_IsGenerated(characters, index):
            turns[round(raw.FPDFText_GetCharAngle(characters, index) / (math.pi / 2)) % 4] += 1
    return turns.most_common(1)[0][0]


def _rows_of(characters: Any, quarters: int, pieces: Mapping[int, int]) -> Iterator[Row]:
    """Give the rows as they were drawn."""
    row = _OpenRow(is_upright=True, piece=None)
    last_index = 0
    has_break = True
    has_space = False
    for index in range(characters.count_chars()):
        character = chr(min(raw.FPDFText_GetUnicode(characters, index), 0x10FFFF))
        if character in _LINE_END_HYPHENS:
            row.add_hyphen()
            has_break = True
            continue
        if character.isspace() or character < " ":
            has_break |= character in "\r\n"
            has_space |= character not in "\r\n"
            continue

        box = Box(*characters.get_charbox(index, loose=True))
        if quarters:
            box = box.turned(quarters)
        # PDFium may break a slanting line after each letter, and sees no break between two values of a form.
        if row.is_upright:
            begins_row = has_break or row.is_clear_of(box)
            if not begins_row and row.is_far_from(box):
                begins_row = not _is_upright(characters, index, quarters)
        else:
            begins_row = has_break and not _goes_on(characters, last_index, index, max(box.width, box.height))
        if begins_row:
            yield from row.closed()
            row = _OpenRow(_is_upright(characters, index, quarters), _piece_of(characters, index, pieces))
        row.add(character, box, has_space)
        last_index = index
        has_break = has_space = False
    yield from row.closed()


class _OpenRow:
    def __init__(self, is_upright: bool, piece: int | None) -> None:
        self.is_upright = is_upright
        self._piece = piece
        self._words: list[Word] = []
        self._letters: list[str] = []
        self._boxes: list[Box] = []
        self._joiner = ""

    def is_clear_of(self, box: Box) -> bool:
        """Tell whether the box is wholly above or below the row's last letter and its first word."""
        last = self._boxes[-1]
        if box.bottom <= last.top and last.bottom <= box.top:
            return False
        first = self._words[0].box if self._words else self._boxes[0]
        return box.bottom > first.top or first.bottom > box.top

    def is_far_from(self, box: Box) -> bool:
        return abs(box.left - self._boxes[-1].right) > CELL_GAP * box.height

    def add(self, letter: str, box: Box, has_space: bool) -> None:
        if self._boxes:
            if self.is_upright and box.left - self._boxes[-1].right > CELL_GAP * box.height:
                self._end_word("\t")
            elif has_space:
                self._end_word(" ")
        self._letters.append(letter)
        self._boxes.append(box)

    def add_hyphen(self) -> None:
        self._letters.append("-")

    def closed(self) -> Iterator[Row]:
        if self._boxes:
            self._end_word("")
            yield Row(self._words, self.is_upright, self._piece)

    def _end_word(self, next_joiner: str) -> None:
        self._words.append(Word("".join(self._letters), box_around(self._boxes), self._joiner))
        self._letters = []
        self._boxes = []
        self._joiner = next_joiner


def _piece_of(characters: Any, index: int, pieces: Mapping[int, int]) -> int | None:
    drawn = raw.FPDFText_GetTextObject(characters, index)
    if not drawn:
        return None
    return pieces.get(addressof(drawn.contents))


def _goes_on(characters: Any, last: int, index: int, size: float) -> bool:
    """Tell whether a letter of that size stands next on the baseline of the last one."""
    angle = raw.FPDFText_GetCharAngle(characters, last)
    if not _is_same_angle(angle, raw.FPDFText_GetCharAngle(characters, index)):
        return False
    step = _origin_of(characters, index) - _origin_of(characters, last)
    step *= complex(math.cos(angle), math.sin(angle))  # so that the baseline is the real axis
    return 0 < step.real < 2 * size and abs(step.imag) < size / 4


def _origin_of(characters: Any, index: int) -> complex:
    x = c_double()
    y = c_double()
    raw.FPDFText_GetCharOrigin(characters, index, x, y)
    return complex(x.value, y.value)


def _is_upright(characters: Any, index: int, quarters: int) -> bool:
    return _is_same_angle(raw.FPDFText_GetCharAngle(characters, index), quarters * math.pi / 2)


def _is_same_angle(one: float, other: float) -> bool:
    return abs(math.remainder(one - other, math.tau)) < _SAME_ANGLE
