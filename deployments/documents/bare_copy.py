"""This module saves the copy of a PDF that a guarded upstream gets, which has only what the guards have read."""

import io
import re
from typing import Any

import pypdfium2 as pdfium

from deployments.documents.annotations import Comment, add_comment, remove_annotations

_FIXED_DATE = b"20000101000000"
_FIXED_ID = b"0" * 32


def bare_copy_of(document: Any, comments_by_page: list[list[Comment]]) -> bytes:
    """Save the pages and these comments. A file has many more places for words, such as its properties and links."""
    for page in document:
        remove_annotations(page)
        page.close()
    copy = pdfium.PdfDocument.new()
    copy.import_pages(document)
    for place, comments in enumerate(comments_by_page):
        for comment in comments:
            add_comment(copy[place], comment)
    saved = io.BytesIO()
    copy.save(saved)
    return _without_stamps(saved.getvalue())


def _without_stamps(saved: bytes) -> bytes:
    """Fix the date and the random id that PDFium adds, so that a resent file hits an upstream's cache."""
    dated = re.sub(rb"(?<=/CreationDate\(D:)\d{14}", _FIXED_DATE, saved, count=1)
    body, keyword, trailer = dated.rpartition(b"trailer")
    return body + keyword + re.sub(rb"[0-9A-F]{32}", _FIXED_ID, trailer)
