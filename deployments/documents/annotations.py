"""This module reads and writes the notes on a PDF's page. It runs in the sandbox."""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypdfium2 import raw

# A popup repeats its comment, and a link's or a form field's text is only a hint.
_NO_COMMENTS = (raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_WIDGET)
_WIDE_STRING = ctypes.POINTER(raw.FPDF_WCHAR)


class Comment(NamedTuple):
    author: str
    text: str
    is_typed_on_page: bool


class Annotations(NamedTuple):
    comments: list[Comment]
    has_attachment: bool


def annotations_of(page: Any) -> Annotations:
    comments = []
    has_attachment = False
    for annotation in _each_annotation(page):
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        has_attachment |= kind == raw.FPDF_ANNOT_FILEATTACHMENT
        is_hidden = raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN
        text = _value_of(annotation, b"Contents")
        if text and kind not in _NO_COMMENTS and not is_hidden:
            comments.append(Comment(_value_of(annotation, b"T"), text, kind == raw.FPDF_ANNOT_FREETEXT))
    return Annotations(comments, has_attachment)


def remove_annotations(page: Any) -> None:
    for index in reversed(range(raw.FPDFPage_GetAnnotCount(page))):
        raw.FPDFPage_RemoveAnnot(page, index)


def add_comment(page: Any, comment: Comment) -> None:
    annotation = raw.FPDFPage_CreateAnnot(page, raw.FPDF_ANNOT_TEXT)
    for name, value in [(b"T", comment.author), (b"Contents", comment.text)]:
        buffer = ctypes.create_string_buffer(f"{value}\0".encode("utf-16-le"))
        raw.FPDFAnnot_SetStringValue(annotation, name, ctypes.cast(buffer, _WIDE_STRING))
    raw.FPDFPage_CloseAnnot(annotation)


def _each_annotation(page: Any) -> Iterator[Any]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        yield annotation
        raw.FPDFPage_CloseAnnot(annotation)


def _value_of(annotation: Any, name: bytes) -> str:
    size = raw.FPDFAnnot_GetStringValue(annotation, name, None, 0)
    buffer = ctypes.create_string_buffer(size)
    raw.FPDFAnnot_GetStringValue(annotation, name, ctypes.cast(buffer, _WIDE_STRING), size)
    return " ".join(buffer.raw.decode("utf-16-le", "replace").rstrip("\0").split())
