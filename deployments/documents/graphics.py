"""This module reads what a PDF's page has beside its text. It runs in the sandbox."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import addressof, c_float, c_int, c_uint
from typing import Any, NamedTuple

from pypdfium2 import PdfiumError, PdfMatrix, raw

from gateway.documents.charts import LONGEST_TICK, Colour, Outline, Point, Shape
from gateway.documents.figures import Drawing, Image, is_picture
from gateway.documents.lines import Field
from gateway.documents.order import Box

_KINDS = [raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH, raw.FPDF_PAGEOBJ_TEXT]
_MOST_SEGMENTS = 3000  # that are read of one page, since a map may have millions
_THINNEST_SHAPE = 2.5  # points; a long shape that is thinner is a rule, of which a table has thousands
_HIGHEST_INSET = 30  # points
_MOST_INSETS = 500  # each is compared with every row, and a map may have one for each label
_POINTS_OF_CURVE = 3
_MOST_FLAT_BYTES = 1 << 18  # of an image of one colour, as it is stored
_FLAT_BYTES_COMPRESSED = 1 << 10  # once more
_PAPER = 235  # of 255; a lighter colour is a background's


class Graphics(NamedTuple):
    images: list[Image]
    segments: int  # in all of its drawings
    drawing: Drawing
    insets: list[Field]  # low pieces of text that are drawn apart from the page, as the values of a flattened form are
    pieces: dict[int, int]  # the address of the piece that has each text object, by the object's own


def graphics_of(page: Any) -> Graphics:
    images = []
    segments = 0
    shapes = []
    forms = {}
    pieces = {}
    unread = _MOST_SEGMENTS
    for drawn in page.get_objects(filter=_KINDS):
        if drawn.type == raw.FPDF_PAGEOBJ_TEXT:
            if drawn.container is not None:
                piece = addressof(drawn.container.raw.contents)
                pieces[addressof(drawn.raw.contents)] = piece
                forms[piece] = drawn.container
            continue
        if drawn.type == raw.FPDF_PAGEOBJ_IMAGE:
            images.append(_image_of(drawn))
            continue
        count = raw.FPDFPath_CountSegments(drawn)
        segments += count
        if unread > 0 and not _is_rule(drawn):
            paint, ink = _colours_of(drawn)
            shapes += [Shape(outline, paint, ink) for outline in _outlines_of(drawn, min(count, unread))]
            unread -= count
    insets = [Field(_box_of(form), piece=piece) for piece, form in forms.items()]
    insets = [inset for inset in insets if min(inset.box.width, inset.box.height) <= _HIGHEST_INSET]
    return Graphics(images, segments, Drawing(shapes, is_whole=unread > 0), insets[:_MOST_INSETS], pieces)


def _image_of(drawn: Any) -> Image:
    box = Box(*_matrix_of(drawn).on_rect(0, 0, 1, 1))  # an image is a unit square
    data = drawn.get_data()
    # A drawing on a clear ground may be all in its mask, which PDFium gives only by rendering, at a cost.
    if is_picture(box) and _is_one_colour(data):
        with suppress(PdfiumError):  # a damaged image must not cost the document its text
            data = drawn.get_bitmap(render=True, scale_to_original=False).buffer
    return Image(box, zlib.crc32(data))


def _is_one_colour(data: bytes) -> bool:
    return len(data) <= _MOST_FLAT_BYTES and len(zlib.compress(data)) <= _FLAT_BYTES_COMPRESSED


def _matrix_of(drawn: Any) -> Any:
    """Return how the object, and each form around it, stretch and move it on the page."""
    matrix = PdfMatrix()
    while drawn is not None:
        matrix = matrix.multiply(drawn.get_matrix())
        drawn = drawn.container
    return matrix


def _box_of(drawn: Any) -> Box:
    return Box(*_matrix_of(drawn.container).on_rect(*drawn.get_bounds()))


def _is_rule(path: Any) -> bool:
    box = _box_of(path)
    thickness, length = sorted([box.width, box.height])
    return bool(thickness < _THINNEST_SHAPE and length > LONGEST_TICK + _THINNEST_SHAPE)


def _colours_of(path: Any) -> tuple[Colour | None, Colour | None]:
    """Return the paint that fills the path, and the ink of its outline."""
    fill = c_int()
    is_stroked = c_int()
    raw.FPDFPath_GetDrawMode(path, fill, is_stroked)
    paint = None
    if fill.value != raw.FPDF_FILLMODE_NONE:
        colour, opacity = _colour_from(raw.FPDFPageObj_GetFillColor, path)
        if opacity and min(colour) <= _PAPER:
            paint = colour
    ink = None
    if is_stroked.value:
        ink, _ = _colour_from(raw.FPDFPageObj_GetStrokeColor, path)
    return paint, ink


def _colour_from(getter: Callable[..., object], path: Any) -> tuple[Colour, int]:
    red, green, blue, opacity = (c_uint() for _ in range(4))
    getter(path, red, green, blue, opacity)
    return (red.value, green.value, blue.value), opacity.value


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
