"""This module reads the notes and the form fields on a PDF's page. It runs in the sandbox."""

import ctypes
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from pypdfium2 import raw

from gateway.documents.lines import Field
from gateway.documents.order import Box

# A popup repeats its comment, and a link's or a form field's text is only a hint.
_NO_COMMENTS = (raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_WIDGET)
_TICKED_KINDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_DRAWN_KINDS = (
    raw.FPDF_ANNOT_CIRCLE,
    raw.FPDF_ANNOT_HIGHLIGHT,
    raw.FPDF_ANNOT_INK,
    raw.FPDF_ANNOT_SQUARE,
    raw.FPDF_ANNOT_SQUIGGLY,
    raw.FPDF_ANNOT_STRIKEOUT,
    raw.FPDF_ANNOT_UNDERLINE,
)
_COMB_FLAG = 1 << 24
_TINY_SCALE = 0.01
_WIDE_STRING = ctypes.POINTER(raw.FPDF_WCHAR)


class Comment(NamedTuple):
    author: str
    text: str
    is_typed_on_page: bool


class Annotations(NamedTuple):
    comments: list[Comment]
    fields: list[Field]
    has_attachment: bool


def annotations_of(page: Any) -> Annotations:
    """Call this before `flatten`. It also mends each tick that PDFium would not draw."""
    comments = []
    fields = []
    has_attachment = False
    load_characters = cache(page.get_textpage)  # only a page with a strike-out needs them
    for annotation in _each_annotation(page):
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        has_attachment |= kind == raw.FPDF_ANNOT_FILEATTACHMENT
        if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
            continue
        if kind == raw.FPDF_ANNOT_WIDGET:
            fields.append(_field_of(page, annotation))
        text = _value_of(annotation, b"Contents")
        if kind == raw.FPDF_ANNOT_STRIKEOUT:
            text = f'strikes out "{_marked_text(load_characters(), annotation)}" {text}'.rstrip()
        if text and kind not in _NO_COMMENTS:
            comments.append(Comment(_value_of(annotation, b"T"), text, kind == raw.FPDF_ANNOT_FREETEXT))
    return Annotations(comments, fields, has_attachment)


def _field_of(page: Any, annotation: Any) -> Field:
    corners = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, corners)
    box = _box_of_points([corners.left, corners.right], [corners.bottom, corners.top])
    if not page.formenv:
        return Field(box)
    if raw.FPDFAnnot_GetFormFieldType(page.formenv, annotation) in _TICKED_KINDS:
        if _value_of(annotation, b"AS") not in ("", "Off"):
            _tick(page, annotation)
        return Field(box, bool(raw.FPDFAnnot_IsChecked(page.formenv, annotation)))
    return Field(box, is_comb=bool(raw.FPDFAnnot_GetFormFieldFlags(page.formenv, annotation) & _COMB_FLAG))


def _tick(page: Any, annotation: Any) -> None:
    """LibreOffice may give a ticked box a state that it has no drawing for, and PDFium then takes it for empty."""
    if raw.FPDFAnnot_IsChecked(page.formenv, annotation):
        return
    size = raw.FPDFAnnot_GetFormFieldExportValue(page.formenv, annotation, None, 0)
    state = ctypes.create_string_buffer(size + 2)
    raw.FPDFAnnot_GetFormFieldExportValue(page.formenv, annotation, ctypes.cast(state, _WIDE_STRING), size)
    raw.FPDFAnnot_SetStringValue(annotation, b"AS", ctypes.cast(state, _WIDE_STRING))


def _marked_text(characters: Any, annotation: Any) -> str:
    words = []
    for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        quad = raw.FS_QUADPOINTSF()
        raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        box = _box_of_points([quad.x1, quad.x2, quad.x3, quad.x4], [quad.y1, quad.y2, quad.y3, quad.y4])
        # PDFium gives each letter that the box touches, so the box must keep clear of the lines around it.
        margin = box.height / 4
        words += characters.get_text_bounded(box.left, box.bottom + margin, box.right, box.top - margin).split()
    return " ".join(words)


def _box_of_points(xs: list[float], ys: list[float]) -> Box:
    return Box(min(xs), min(ys), max(xs), max(ys))


def flatten(page: Any) -> bool:
    """Merge the annotations into the page, since only then are their words text. Return whether it has changed."""
    if not raw.FPDFPage_GetAnnotCount(page):
        return False
    if any(map(_lacks_appearance, _each_annotation(page))):
        page.render(scale=_TINY_SCALE).close()  # which makes PDFium work out how such a one looks
    return bool(raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS)


def _lacks_appearance(annotation: Any) -> bool:
    return raw.FPDFAnnot_GetSubtype(annotation) in _DRAWN_KINDS and not raw.FPDFAnnot_HasKey(annotation, b"AP")


def _each_annotation(page: Any) -> Iterator[Any]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            yield annotation
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _value_of(annotation: Any, name: bytes) -> str:
    size = raw.FPDFAnnot_GetStringValue(annotation, name, None, 0)
    buffer = ctypes.create_string_buffer(size)
    raw.FPDFAnnot_GetStringValue(annotation, name, ctypes.cast(buffer, _WIDE_STRING), size)
    return " ".join(buffer.raw.decode("utf-16-le", "replace").rstrip("\0").split())
