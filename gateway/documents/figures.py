"""This module finds the pages of a document whose text lacks something that a picture or a chart shows."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from gateway.documents.charts import LEAST_AREA, Shape, has_axes, marks_in
from gateway.documents.order import Box

_Areas = dict[int, float]  # of a page's pictures and its chart, by their hashes


class Image(NamedTuple):
    box: Box
    checksum: int


class Figures:
    """It is given the pages in their order.

    What they repeat in one place counts only once, or a logo would make each a figure.
    """

    def __init__(self) -> None:
        self._pages: list[_Areas] = []
        self._counts: Counter[int] = Counter()

    def add(self, images: Sequence[Image], shapes: Sequence[Shape], lines: Sequence[Box], is_drawing: bool) -> bool:
        """Take the next page, and tell whether it has a new figure. All shapes count on one that `is_drawing`."""
        pictures = _pictures_of(images)
        chart = _chart_of(shapes, lines, is_drawing)
        new_area = sum(area for picture, area in pictures.items() if picture not in self._counts)
        has_new_chart = any(drawn not in self._counts for drawn in chart)

        areas = pictures | chart
        self._pages.append(areas)
        self._counts.update(areas.keys())
        return new_area >= LEAST_AREA or has_new_chart

    def weight_of(self, place: int) -> float:
        """Return the area of a page's figures, of which it has only a share where other pages have them too."""
        return sum(area / self._counts[figure] for figure, area in self._pages[place].items())


def _pictures_of(images: Sequence[Image]) -> _Areas:
    """An image counts once on a page, so that many copies of an icon are no picture."""
    largest = {image.checksum: image.box for image in sorted(images, key=lambda image: image.box.area)}
    return {hash((checksum, *map(round, box))): box.area for checksum, box in largest.items()}


def _chart_of(shapes: Sequence[Shape], lines: Sequence[Box], is_drawing: bool) -> _Areas:
    """A page's marks count as a whole, so that a chart is new if one bar has changed."""
    if is_drawing or has_axes(shapes):
        marks = shapes
    else:
        marks = marks_in(shapes, lines)
    if not marks:
        return {}
    whole = reduce(Box.joined, (mark.box for mark in marks))
    return {hash(frozenset(map(_hash_of, marks))): whole.area}


def _hash_of(shape: Shape) -> int:
    return hash((shape.paint, *((round(x), round(y)) for x, y in shape.outline)))
