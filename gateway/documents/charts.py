"""This module tells a chart from the other things that a page draws, such as rules, frames and a table's cells."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gateway.documents.order import Box

Point = tuple[float, float]
Outline = Sequence[Point]  # one unbroken stroke, without the control points of its curves

# Sizes are in points.
_LEAST_PLOT_WIDTH = 72
_LEAST_PLOT_HEIGHT = 30
_LEAST_SLANT = 0.1
_THINNEST_BAR = 3
_WIDEST_DOT = 12
_FEWEST_BARS = 3
_FEWEST_DOTS = 8
_FEWEST_SLICES = 3
_LEAST_RADIUS = 20
_FEWEST_TICKS = 3
LONGEST_TICK = 8
LEAST_AREA = 90 * 90  # of a picture, so that an icon is none


class Shape(NamedTuple):
    outline: Outline
    paint: tuple[int, int, int] | None = None  # the colour of its inside, unless that is the paper's


def has_axes(shapes: Sequence[Shape]) -> bool:
    boxes = [_box_of(shape.outline) for shape in shapes]
    return _has_ticks(boxes) and _has_ticks(_turned(boxes))


def has_marks(shapes: Sequence[Shape], lines: Sequence[Box]) -> bool:
    """Tell whether the shapes show data. `lines` are the boxes of the page's lines of text."""
    outlines = [shape.outline for shape in shapes]
    if any(map(_is_plot, outlines)) or _has_pie(outlines) or _has_slanted_strokes(outlines):
        return True
    boxes = [_box_of(outline) for outline in outlines]
    painted = [box for box, shape in zip(boxes, shapes, strict=True) if shape.paint]
    if _has_bare_paint(painted, lines):
        return True
    # Highlighted lines look like bars that lie on their side.
    lying = [box for box in boxes if not any(_is_filled_by(box, line) for line in lines)]
    return _has_dots(boxes) or _has_bars(_turned(boxes)) or _has_bars(lying)


def _turned(boxes: Sequence[Box]) -> list[Box]:
    return [Box(box.bottom, box.left, box.top, box.right) for box in boxes]


def _box_of(outline: Outline) -> Box:
    xs, ys = zip(*outline, strict=True)
    return Box(min(xs), min(ys), max(xs), max(ys))


def _is_plot(outline: Outline) -> bool:
    """Tell a graph, an area or a pie's slice from a frame, which slants only at its corners."""
    box = _box_of(outline)
    width = box.right - box.left
    height = box.top - box.bottom
    if max(width, height) < _LEAST_PLOT_WIDTH or min(width, height) < _LEAST_PLOT_HEIGHT:
        return False
    slanted = sum(math.dist(start, end) for start, end in pairwise(outline) if _slants(start, end))
    return slanted > max(width, height) / 2


def _slants(start: Point, end: Point) -> bool:
    return min(abs(end[0] - start[0]), abs(end[1] - start[1])) > _LEAST_SLANT


def _has_slanted_strokes(outlines: Sequence[Outline]) -> bool:
    """Tell whether a graph is drawn one straight stroke at a time."""
    strokes = [outline for outline in outlines if len(outline) == 2]
    return sum(math.dist(start, end) for start, end in strokes if _slants(start, end)) >= 2 * _LEAST_PLOT_WIDTH


def _has_bare_paint(boxes: Sequence[Box], lines: Sequence[Box]) -> bool:
    """Tell whether much is painted that is no background of text, as in a heat map or a chart of two bars."""
    bare = [box for box in boxes if not any(_overlap(box, line) for line in lines)]
    return sum((box.right - box.left) * (box.top - box.bottom) for box in bare) >= LEAST_AREA


def _overlap(one: Box, other: Box) -> bool:
    return one.left < other.right and other.left < one.right and one.bottom < other.top and other.bottom < one.top


def _has_pie(outlines: Sequence[Outline]) -> bool:
    """Tell whether several outlines slant away from one point."""
    slices: Counter[Point] = Counter()
    for outline in outlines:
        ends = set()
        for start, end in pairwise(outline):
            if _slants(start, end) and math.dist(start, end) >= _LEAST_RADIUS:
                ends |= {(round(x), round(y)) for x, y in (start, end)}
        slices.update(ends)
    return max(slices.values(), default=0) >= _FEWEST_SLICES


def _has_ticks(boxes: Sequence[Box]) -> bool:
    """Tell whether short dashes stand above each other, as on an upright axis."""
    heights = defaultdict(set)
    for box in boxes:
        if 1 < box.right - box.left <= LONGEST_TICK and box.top - box.bottom < _LEAST_SLANT:
            heights[round(box.left)].add(round(box.bottom))
    return any(len(axis) >= _FEWEST_TICKS for axis in heights.values())


def _has_bars(boxes: Sequence[Box]) -> bool:
    """Tell whether boxes of one thickness begin at one left edge, and end at several."""
    ends = defaultdict(set)
    for box in boxes:
        thickness = round(box.top - box.bottom)
        if thickness >= _THINNEST_BAR:
            ends[round(box.left), thickness].add(round(box.right))
    return any(len(rights) >= _FEWEST_BARS for rights in ends.values())


def _has_dots(boxes: Sequence[Box]) -> bool:
    """Tell whether small marks of one size are scattered. Bullets and dotted borders stand in columns and rows."""
    dots = defaultdict(set)
    for box in boxes:
        size = round(box.right - box.left)
        if 1 < size <= _WIDEST_DOT and size == round(box.top - box.bottom):
            dots[size].add((round(box.left), round(box.bottom)))
    return any(map(_are_scattered, dots.values()))


def _are_scattered(dots: set[tuple[int, int]]) -> bool:
    in_column = Counter(x for x, _ in dots)
    in_row = Counter(y for _, y in dots)
    loose = [(x, y) for x, y in dots if max(in_column[x], in_row[y]) < _FEWEST_DOTS]
    columns = {x for x, _ in loose}
    rows = {y for _, y in loose}
    return min(len(columns), len(rows)) >= _FEWEST_DOTS


def _is_filled_by(box: Box, line: Box) -> bool:
    shared_width = min(box.right, line.right) - max(box.left, line.left)
    middle = (line.bottom + line.top) / 2
    return box.bottom < middle < box.top and shared_width > 0.7 * (box.right - box.left)
