"""Some programs draw columns line by line across the page, as they would a table. Only the text tells the two apart."""

import re
from collections.abc import Sequence

from gateway.documents.order import Box, Line, box_around

_FEWEST_ROWS = 4
_FEWEST_WORDS = 4  # in most lines of a column
_SENTENCE_BREAK = re.compile(r"[^\W\d]{2}[.!?] \w")


def with_columns_apart(lines: Sequence[Line]) -> list[str]:
    """Return the lines' texts, with each run of rows that is running text read one column after the other."""
    texts: list[str] = []
    place = 0
    while place < len(lines):
        columns, length = _run_at(lines, place)
        if length >= _FEWEST_ROWS and len(columns) > 1 and all(map(_is_running_text, columns)):
            texts += [text for column in columns for text in column]
        else:
            texts += [line.text for line in lines[place : place + length]]
        place += length
    return texts


def _run_at(lines: Sequence[Line], start: int) -> tuple[list[list[str]], int]:
    """Return the columns of the rows that begin there, and how many lines those are."""
    first = lines[start]
    columns = [[cell] for cell in first.text.split("\t")]
    if len(columns) == 1 or first.box is None:
        return columns, 1

    box = first.box
    for length, line in enumerate(lines[start + 1 :], 1):
        cells = line.text.split("\t")
        if line.box and len(cells) == len(columns):
            box = box_around([box, line.box])
            for column, cell in zip(columns, cells, strict=True):
                column.append(cell)
            continue
        alone_in = _column_of(line, box, len(columns))
        if alone_in is None:
            return columns, length
        columns[alone_in].append(line.text)
    return columns, len(lines) - start


def _column_of(line: Line, run: Box, count: int) -> int | None:
    """Return the column of a line that has nothing beside it, as where another column has a gap or has ended."""
    if line.box is None or "\t" in line.text:
        return None
    width = (run.right - run.left) / count
    if width <= 0 or line.box.right - line.box.left > 1.1 * width:
        return None
    middle = (line.box.left + line.box.right) / 2
    return min(max(int((middle - run.left) // width), 0), count - 1)


def _is_running_text(column: list[str]) -> bool:
    """A table's cell mostly stands alone. A column's lines go on from each other, and sentences end within them."""
    long_lines = sum(len(text.split()) >= _FEWEST_WORDS for text in column)
    going_on = sum(text[:1].islower() for text in column)
    starting = sum(text[:1].isupper() for text in column)
    has_break = any(_SENTENCE_BREAK.search(text) for text in column)
    return has_break and 4 * long_lines >= 3 * len(column) and going_on > starting
