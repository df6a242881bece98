"""This module tells a chart from the other things that a page draws, such as rules, frames and a table's cells."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from gateway.documents.order import Box

Point = tuple[float, float]
Colour = tuple[int, int, int]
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
LEAST_AREA = 90 * 90  # of a figure that is made of many pieces


@dataclass(frozen=True)
class Shape:
    outline: Outline
    paint: Colour | None = None  # of its inside, unless that is the paper's
    ink: Colour | None = None  # of its outline

    @cached_property
    def box(self) -> Box:
        xs, ys = zip(*self.outline, strict=True)
        return Box(min(xs), min(ys), max(xs), max(ys))


def has_axes(shapes: Sequence[Shape]) -> bool:
    boxes = [shape.box for shape in shapes]
    return _has_ticks(boxes) and _has_ticks([_turned(box) for box in boxes])


def marks_in(shapes: Sequence[Shape], lines: Sequence[Box]) -> list[Shape]:
    """Return the shapes that show data, some of them twice. `lines` are the boxes of the page's lines of text."""
    # Highlighted lines look like bars that lie on their side.
    lying = [shape for shape in shapes if not any(_is_filled_by(shape.box, line) for line in lines)]
    return [
        *filter(_is_plot, shapes),
        *_slices(shapes),
        *_slanted_strokes(shapes),
        *_bare_paint(shapes, lines),
        *_dots(shapes),
        *_bars(shapes, are_upright=True),
        *_bars(lying, are_upright=False),
    ]


def _turned(box: Box) -> Box:
    return Box(box.bottom, box.left, box.top, box.right)


def _is_plot(shape: Shape) -> bool:
    """Tell a graph, an area or a pie's slice from a frame, which slants only at its corners."""
    short_side, long_side = sorted([shape.box.width, shape.box.height])
    if long_side < _LEAST_PLOT_WIDTH or short_side < _LEAST_PLOT_HEIGHT:
        return False
    slanted = sum(math.dist(start, end) for start, end in pairwise(shape.outline) if _slants(start, end))
    return slanted > long_side / 2


def _slants(start: Point, end: Point) -> bool:
    return min(abs(end[0] - start[0]), abs(end[1] - start[1])) > _LEAST_SLANT


def _slanted_strokes(shapes: Sequence[Shape]) -> list[Shape]:
    """Find a graph that is drawn one straight stroke at a time."""
    strokes = [shape for shape in shapes if len(shape.outline) == 2 and _slants(*shape.outline)]
    if sum(math.dist(*stroke.outline) for stroke in strokes) < 2 * _LEAST_PLOT_WIDTH:
        return []
    return strokes


def _bare_paint(shapes: Sequence[Shape], lines: Sequence[Box]) -> list[Shape]:
    """Find much paint that is no background of text, as in a heat map or a chart of two bars."""
    painted = [shape for shape in shapes if shape.paint]
    # An empty cell of a striped table, or a blank line of shaded code, looks like its neighbours that have text.
    backgrounds = {_look_of(shape) for shape in painted if any(_overlap(shape.box, line) for line in lines)}
    bare = [shape for shape in painted if _look_of(shape) not in backgrounds]

    # The two sizes count apart, or a list's bullets would make a new figure of a header's band.
    small = [shape for shape in bare if max(shape.box.width, shape.box.height) <= _WIDEST_DOT]
    large = [shape for shape in bare if max(shape.box.width, shape.box.height) > _WIDEST_DOT]
    marks = []
    for group in (small, large):
        if sum(shape.box.area for shape in group) >= LEAST_AREA:
            marks += group
    return marks


def _look_of(shape: Shape) -> tuple[object, int]:
    return shape.paint, round(shape.box.height)


def _overlap(one: Box, other: Box) -> bool:
    return one.left < other.right and other.left < one.right and one.bottom < other.top and other.bottom < one.top


def _slices(shapes: Sequence[Shape]) -> list[Shape]:
    """Find several outlines that slant away from one point."""
    by_corner = defaultdict(list)
    for shape in shapes:
        corners = set()
        for start, end in pairwise(shape.outline):
            if _slants(start, end) and math.dist(start, end) >= _LEAST_RADIUS:
                corners |= {(round(x), round(y)) for x, y in (start, end)}
        for corner in corners:
            by_corner[corner].append(shape)
    return [shape for pie in by_corner.values() if len(pie) >= _FEWEST_SLICES for shape in pie]


def _has_ticks(boxes: Sequence[Box]) -> bool:
    """Tell whether short dashes stand above each other, as on an upright axis."""
    heights = defaultdict(set)
    for box in boxes:
        if 1 < box.width <= LONGEST_TICK and box.height < _LEAST_SLANT:
            heights[round(box.left)].add(round(box.bottom))
    return any(len(axis) >= _FEWEST_TICKS for axis in heights.values())


def _bars(shapes: Sequence[Shape], are_upright: bool) -> list[Shape]:
    """Find boxes of one thickness that begin at one edge, and end at several."""
    bars = defaultdict(list)
    ends = defaultdict(set)
    for shape in shapes:
        box = _turned(shape.box) if are_upright else shape.box
        thickness = round(box.height)
        if thickness >= _THINNEST_BAR:
            base = round(box.left), thickness
            bars[base].append(shape)
            ends[base].add(round(box.right))
    return [bar for base in bars if len(ends[base]) >= _FEWEST_BARS for bar in bars[base]]


def _dots(shapes: Sequence[Shape]) -> list[Shape]:
    """Find small marks of one size that are scattered. Bullets and dotted borders stand in columns and rows."""
    by_size = defaultdict(list)
    for shape in shapes:
        size = round(shape.box.width)
        if 1 < size <= _WIDEST_DOT and size == round(shape.box.height):
            by_size[size].append(shape)
    return [dot for dots in by_size.values() if _are_scattered(dots) for dot in dots]


def _are_scattered(shapes: Sequence[Shape]) -> bool:
    dots = {(round(shape.box.left), round(shape.box.bottom)) for shape in shapes}
    in_column = Counter(x for x, _ in dots)
    in_row = Counter(y for _, y in dots)
    loose = [(x, y) for x, y in dots if max(in_column[x], in_row[y]) < _FEWEST_DOTS]
    columns = {x for x, _ in loose}
    rows = {y for _, y in loose}
    return min(len(columns), len(rows)) >= _FEWEST_DOTS


def _is_filled_by(box: Box, line: Box) -> bool:
    shared_width = min(box.right, line.right) - max(box.left, line.left)
    middle = (line.bottom + line.top) / 2
    return box.bottom < middle < box.top and shared_width > 0.7 * box.width
