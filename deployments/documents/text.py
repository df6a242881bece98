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
_SAMPLED_ANGLES = 100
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
    rotation = page.get_rotation()
    quarters = _quarter_turns_of(characters, shown=-rotation // 90 % 4)
    upright = -quarters % 4 * 90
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


def _quarter_turns_of(characters: Any, shown: int) -> int:
    """Return how far the text is turned clockwise. If any is upright as the page is `shown`, that counts."""
    count = characters.count_chars()
    turns: Counter[int] = Counter()
    for index in range(0, count, count // _SAMPLED_ANGLES + 1):
        if not raw.FPDFText_IsGenerated(characters, index):
            turns[_nearest_quarter(_angle_of(characters, index))] += 1
    if not turns or shown in turns:
        return shown
    return turns.most_common(1)[0][0]


def _rows_of(characters: Any, quarters: int, pieces: Mapping[int, int]) -> Iterator[Row]:
    """Give the rows as they were drawn, on a page that has been turned back by these quarters."""
    row = _OpenRow(0, quarters)
    last_index = 0
    has_break = False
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
        # PDFium may break a slanting line after each letter, and sees no break between two values of a form.
        if row.is_empty:
            begins_row = True
        elif has_break:
            begins_row = row.is_upright or not _goes_on(characters, last_index, index, max(box.width, box.height))
        elif row.is_next(box):
            begins_row = False
        else:
            begins_row = row.is_clear_of(box) or not _is_same_angle(row.angle, _angle_of(characters, index))
        if begins_row:
            yield from row.closed()
            row = _OpenRow(_angle_of(characters, index), quarters)
        if row.add(character, box, has_space) and pieces:
            row.piece = _piece_of(characters, index, pieces)
        last_index = index
        has_break = has_space = False
    yield from row.closed()


class _OpenRow:
    """This gathers a row's letters into words. Their boxes are turned so that its baseline is level."""

    def __init__(self, angle: float, quarters_of_page: int) -> None:
        self.angle = angle
        self.is_upright = _is_same_angle(angle, quarters_of_page * math.pi / 2)
        self.piece: int | None = None  # of the last word
        self._quarters = _nearest_quarter(angle)
        self._is_slanting = not _is_same_angle(angle, self._quarters * math.pi / 2)
        self._words: list[Word] = []
        self._letters: list[str] = []
        self._boxes: list[Box] = []
        self._joiner = ""

    @property
    def is_empty(self) -> bool:
        return not self._boxes

    def is_next(self, box: Box) -> bool:
        """Tell whether the box is close beside the last letter, and not far larger."""
        box = box.turned(self._quarters)
        last = self._boxes[-1]
        is_close = abs(box.left - last.right) <= CELL_GAP * box.height
        return is_close and _overlap_in_height(box, last) and box.height < 2 * last.height

    def is_clear_of(self, box: Box) -> bool:
        """Tell whether the box is wholly above or below both the last letter and the first word."""
        box = box.turned(self._quarters)
        first = self._words[0].box if self._words else self._boxes[0]
        return not (self._is_slanting or _overlap_in_height(box, self._boxes[-1]) or _overlap_in_height(box, first))

    def add(self, letter: str, box: Box, has_space: bool) -> bool:
        """Return whether the letter begins a word."""
        box = box.turned(self._quarters)
        if not self.is_empty:
            if box.left - self._boxes[-1].right > CELL_GAP * box.height:
                self._end_word("\t")
            elif has_space:
                self._end_word(" ")
        self._letters.append(letter)
        self._boxes.append(box)
        return len(self._boxes) == 1

    def add_hyphen(self) -> None:
        self._letters.append("-")

    def closed(self) -> Iterator[Row]:
        if not self.is_empty:
            self._end_word("")
            yield Row(self._words, self.is_upright)

    def _end_word(self, next_joiner: str) -> None:
        self._words.append(Word("".join(self._letters), box_around(self._boxes), self._joiner, self.piece))
        self._letters = []
        self._boxes = []
        self._joiner = next_joiner


def _overlap_in_height(one: Box, other: Box) -> bool:
    return one.bottom <= other.top and other.bottom <= one.top


def _piece_of(characters: Any, index: int, pieces: Mapping[int, int]) -> int | None:
    drawn = raw.FPDFText_GetTextObject(characters, index)
    if not drawn:
        return None
    return pieces.get(addressof(drawn.contents))


def _goes_on(characters: Any, last: int, index: int, size: float) -> bool:
    """Tell whether a letter of that size stands next on the baseline of the last one."""
    angle = _angle_of(characters, last)
    if not _is_same_angle(angle, _angle_of(characters, index)):
        return False
    step = _origin_of(characters, index) - _origin_of(characters, last)
    step *= complex(math.cos(angle), math.sin(angle))  # so that the baseline is the real axis
    return 0 < step.real < 2 * size and abs(step.imag) < size / 4


def _origin_of(characters: Any, index: int) -> complex:
    x = c_double()
    y = c_double()
    raw.FPDFText_GetCharOrigin(characters, index, x, y)
    return complex(x.value, y.value)


def _angle_of(characters: Any, index: int) -> float:
    """Return how far a letter's baseline is turned clockwise. PDFium's own angle takes italics for a turn."""
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(characters, index, matrix)
    return -math.atan2(matrix.b, matrix.a)


def _nearest_quarter(angle: float) -> int:
    return round(angle / (math.pi / 2)) % 4


def _is_same_angle(one: float, other: float) -> bool:
    return abs(math.remainder(one - other, math.tau)) < _SAME_ANGLE
