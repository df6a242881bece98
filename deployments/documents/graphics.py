"""This module reads what a PDF's page has beside its text. It runs in the sandbox."""

import zlib
from collections.abc import Iterator
from ctypes import c_float, c_int, c_uint
from typing import Any, NamedTuple

from pypdfium2 import PdfMatrix, raw

from gateway.documents.charts import LONGEST_TICK, Outline, Point, Shape
from gateway.documents.figures import Image

_MOST_SEGMENTS = 3000  # that are read of one page, since a map may have millions
_THINNEST_SHAPE = 2.5  # points; a long shape that is thinner is a rule, of which a table has thousands
_POINTS_OF_CURVE = 3
_PAPER = 235  # of 255; a lighter colour is a background's


class Graphics(NamedTuple):
    images: list[Image]
    image_share: float  # of the page's area
    segments: int  # in all of its drawings
    shapes: list[Shape]


def graphics_of(page: Any) -> Graphics:
    images = []
    segments = 0
    shapes = []
    unread = _MOST_SEGMENTS
    for drawn in page.get_objects(filter=[raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]):
        if drawn.type == raw.FPDF_PAGEOBJ_IMAGE:
            matrix = _matrix_of(drawn)  # an image is a unit square
            area = abs(matrix.a * matrix.d - matrix.b * matrix.c)
            images.append(Image(area, zlib.crc32(drawn.get_data())))
            continue
        count = raw.FPDFPath_CountSegments(drawn)
        segments += count
        if unread > 0 and not _is_rule(drawn):
            paint = _paint_of(drawn)
            shapes += [Shape(outline, paint) for outline in _outlines_of(drawn, min(count, unread))]
            unread -= count
    width, height = page.get_size()
    image_share = sum(image.area for image in images) / max(width * height, 1)
    return Graphics(images, image_share, segments, shapes)


def _matrix_of(drawn: Any) -> Any:
    """Return how the object, and each form around it, stretch and move it on the page."""
    matrix = PdfMatrix()
    while drawn is not None:
        matrix = matrix.multiply(drawn.get_matrix())
        drawn = drawn.container
    return matrix


def _is_rule(path: Any) -> bool:
    left, bottom, right, top = _matrix_of(path.container).on_rect(*path.get_bounds())
    thickness, length = sorted([right - left, top - bottom])
    return bool(thickness < _THINNEST_SHAPE and length > LONGEST_TICK + _THINNEST_SHAPE)


def _paint_of(path: Any) -> tuple[int, int, int] | None:
    fill = c_int()
    raw.FPDFPath_GetDrawMode(path, fill, c_int())
    red, green, blue, opacity = (c_uint() for _ in range(4))
    raw.FPDFPageObj_GetFillColor(path, red, green, blue, opacity)
    colour = (red.value, green.value, blue.value)
    if fill.value == raw.FPDF_FILLMODE_NONE or not opacity.value or min(colour) > _PAPER:
        return None
    return colour


def _outlines_of(path: Any, count: int) -> Iterator[Outline]:
    matrix = _matrix_of(path)
    x = c_float()
    y = c_float()
    outline: list[Point] = []
    curve_points = 0
    for index in range(count):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        kind = raw.FPDFPathSegment_GetType(segment)
        if kind == raw.FPDF_SEGMENT_MOVETO and outline:
            yield outline
            outline = []
        if kind == raw.FPDF_SEGMENT_BEZIERTO:
            curve_points += 1
            if curve_points % _POINTS_OF_CURVE:
                continue
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        outline.append(matrix.on_point(x.value, y.value))
    if outline:
        yield outline
