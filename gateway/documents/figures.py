"""This module finds the pages of a document whose text lacks something that a picture or a chart shows."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.documents.charts import LEAST_AREA, Shape, has_axes, has_marks
from gateway.documents.order import Box


class Image(NamedTuple):
    area: float  # in square points
    checksum: int


class Figures:
    """It is given the pages in their order. What they repeat counts only once, or a logo would make each a figure."""

    def __init__(self) -> None:
        self._images: set[int] = set()
        self._shapes: set[int] = set()

    def has_new_picture(self, images: Sequence[Image]) -> bool:
        area = sum(image.area for image in images if image.checksum not in self._images)
        if area < LEAST_AREA:
            return False
        self._images.update(image.checksum for image in images)
        return True

    def has_new_chart(self, shapes: Sequence[Shape], lines: Sequence[Box]) -> bool:
        if not has_marks(shapes, lines):
            return has_axes(shapes)

        places = [_place_of(shape) for shape in shapes]
        new = []
        repeated = []
        for shape, place in zip(shapes, places, strict=True):
            if place in self._shapes:
                repeated.append(shape)
            else:
                new.append(shape)
        self._shapes.update(places)
        return has_axes(shapes) or has_marks(new, lines) or not has_marks(repeated, lines)


def _place_of(shape: Shape) -> int:
    return hash((shape.paint, *((round(x), round(y)) for x, y in shape.outline)))
