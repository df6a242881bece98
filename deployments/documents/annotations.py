"""This module reads the text that a PDF has outside its pages' content. It runs in the sandbox."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pypdfium2 import raw

# A popup repeats its comment, and a link's or a form field's text is only a hint.
_NO_COMMENTS = (raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_WIDGET)
_PROPERTIES = (b"Title", b"Author", b"Subject", b"Keywords")


class Comment(NamedTuple):
    author: str
    text: str


class Annotations(NamedTuple):
    comments: list[Comment]
    links: list[str]
    has_attachment: bool


def annotations_of(document: Any, page: Any) -> Annotations:
    comments = []
    links = []
    has_attachment = False
    for annotation in _each_annotation(page):
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        has_attachment |= kind == raw.FPDF_ANNOT_FILEATTACHMENT
        if kind == raw.FPDF_ANNOT_LINK:
            action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation))
            links.append(_text_from(partial(raw.FPDFAction_GetURIPath, document, action), "utf-8"))
        if kind not in _NO_COMMENTS:
            comments.append(Comment(_value_of(annotation, b"T"), _value_of(annotation, b"Contents")))
    return Annotations([comment for comment in comments if comment.text], list(filter(None, links)), has_attachment)


def properties_of(document: Any) -> list[str]:
    values = [_text_from(partial(raw.FPDF_GetMetaText, document, name)) for name in _PROPERTIES]
    return list(filter(None, values))


def _each_annotation(page: Any) -> Iterator[Any]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        yield annotation
        raw.FPDFPage_CloseAnnot(annotation)


def _value_of(annotation: Any, name: bytes) -> str:
    def fill(buffer: Any, size: int) -> Any:
        return raw.FPDFAnnot_GetStringValue(annotation, name, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)

    return _text_from(fill)


def _text_from(fill: Callable[[Any, int], int], encoding: str = "utf-16-le") -> str:
    """Call one of PDFium's functions that return a string's size, and write it if the buffer is large enough."""
    buffer = ctypes.create_string_buffer(fill(None, 0))
    fill(buffer, len(buffer))
    return " ".join(buffer.raw.decode(encoding, "replace").rstrip("\0").split())
