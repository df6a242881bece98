"""This module puts a page's lines in reading order.

Programs draw text mostly in that order, a column or a table's cell at a time, and no geometry tells a table from two
columns. So the order of drawing stays, except that a line never comes before one that stands right above it. That
mends headings and footers, which are often drawn first or last.
"""

from collections.abc import Sequence
from typing import NamedTuple

_MOST_LINES = 500  # each is compared with every other


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def area(self) -> float:
        return self.width * self.height

    def is_above(self, other: "Box") -> bool:
        overlaps = self.left < other.right and other.left < self.right
        middle = (self.bottom + self.top) / 2
        return overlaps and middle > other.top

    def is_level_with(self, other: "Box") -> bool:
        """Tell whether the two share at least half the height of the lower one."""
        shared = min(self.top, other.top) - max(self.bottom, other.bottom)
        return 2 * shared >= min(self.height, other.height)

    def has_middle_of(self, other: "Box") -> bool:
        x = (other.left + other.right) / 2
        y = (other.bottom + other.top) / 2
        return self.left <= x <= self.right and self.bottom <= y <= self.top

    def turned(self, quarters: int) -> "Box":
        """Return the box once its page has been turned anticlockwise."""
        if not quarters:
            return self
        return Box(-self.top, self.left, -self.bottom, self.right).turned(quarters - 1)


def box_around(boxes: Sequence[Box]) -> Box:
    lefts, bottoms, rights, tops = zip(*boxes, strict=True)
    return Box(min(lefts), min(bottoms), max(rights), max(tops))


class Line(NamedTuple):
    text: str
    box: Box | None  # None if the line is not upright


def in_reading_order(lines: Sequence[Line]) -> list[Line]:
    if len(lines) > _MOST_LINES:
        return list(lines)
    ordered: list[Line] = []
    taken: set[int] = set()

    def take(place: int) -> None:
        taken.add(place)
        box = lines[place].box
        for other_place, other in enumerate(lines):
            if other_place not in taken and box and other.box and other.box.is_above(box):
                take(other_place)
        ordered.append(lines[place])

    for place in range(len(lines)):
        if place not in taken:
            take(place)
    return ordered
