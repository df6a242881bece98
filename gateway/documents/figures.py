"""This module finds the pages of a document whose text lacks something that a picture or a chart shows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gateway.documents.charts import LEAST_AREA, Shape, has_axes, marks_in
from gateway.documents.order import Box, box_around

_Areas = dict[int, float]  # of a page's pictures and its chart, by the hashes of their content
# Sizes are in points.
_LONGEST_ICON = 50
_THINNEST_PICTURE = 6  # a thinner image is a rule


class Image(NamedTuple):
    box: Box
    checksum: int

    @property
    def placing(self) -> int:
        """Return a hash of the image and its place. In another place, a page may show another part of it."""
        return hash((self.checksum, *map(round, self.box)))


class Drawing(NamedTuple):
    shapes: list[Shape]
    is_whole: bool  # no shape is missing


def is_picture(box: Box) -> bool:
    """An icon is small both ways, while a formula or a signature is only low."""
    short_side, long_side = sorted([box.width, box.height])
    return long_side > _LONGEST_ICON and short_side >= _THINNEST_PICTURE


class Figures:
    """It is given the pages in their order.

    What they repeat in one place counts only once, or a logo would make each a figure.
    """

    def __init__(self) -> None:
        self._pages: list[_Areas] = []
        self._counts: Counter[int] = Counter()
        self._placings: set[int] = set()

    def add(self, images: Sequence[Image], drawing: Drawing, lines: Sequence[Box], is_drawing: bool) -> bool:
        """Take the next page, and tell whether it has a new figure. All shapes count on one that `is_drawing`."""
        pictures = _pictures_of(images)
        new = [picture.box for picture in pictures if picture.placing not in self._placings]
        self._placings.update(picture.placing for picture in pictures)
        has_new_picture = any(map(is_picture, new)) or sum(box.area for box in new) >= LEAST_AREA
        chart = _chart_of(drawing.shapes, lines, is_drawing)
        if not drawing.is_whole:  # it may differ from another in what is missing
            chart = {hash((drawn, len(self._pages))): area for drawn, area in chart.items()}
        has_new_chart = any(drawn not in self._counts for drawn in chart)

        areas = {picture.checksum: picture.box.area for picture in pictures} | chart
        self._pages.append(areas)
        self._counts.update(areas.keys())
        return has_new_picture or has_new_chart

    def weight_of(self, place: int) -> float:
        """Return the area of a page's figures, of which it has only a share where other pages have them too."""
        return sum(area / self._counts[figure] for figure, area in self._pages[place].items())

    def is_small(self, place: int) -> bool:
        return self.weight_of(place) < LEAST_AREA


def _pictures_of(images: Sequence[Image]) -> list[Image]:
    """An image counts once on a page, so that many copies of an icon are no picture."""
    largest = {image.checksum: image for image in sorted(images, key=lambda image: image.box.area)}
    return list(largest.values())


def _chart_of(shapes: Sequence[Shape], lines: Sequence[Box], is_drawing: bool) -> _Areas:
    """A page's marks count as a whole, so that a chart is new if one bar has changed."""
    if is_drawing or has_axes(shapes):
        marks = shapes
    else:
        marks = marks_in(shapes, lines)
    if not marks:
        return {}
    whole = box_around([mark.box for mark in marks])
    return {hash(frozenset(map(_hash_of, marks))): whole.area}


def _hash_of(shape: Shape) -> int:
    return hash((shape.paint, shape.ink, *((round(x), round(y)) for x, y in shape.outline)))
