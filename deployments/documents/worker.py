"""This program is the sandbox's helper, which reads PDFs with PDFium."""

import io
import logging
import os
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from msgspec.structs import replace
from pypdf.errors import PyPdfError
from pypdfium2 import raw

from deployments.documents.annotations import Annotations, Comment, annotations_of, flatten
from deployments.documents.bare_copy import bare_copy_of
from deployments.documents.graphics import graphics_of
from deployments.documents.text import text_of
from deployments.util.sandbox import serve
from gateway.conversation import MAX_CHARACTERS
from gateway.documents.figures import Figures
from gateway.documents.pages import Page, Pdf
from gateway.documents.scans import LITTLE_TEXT, Look, are_scans

_DRAWING_SEGMENTS = 100  # more than a page's rules and frames have
_DOTS_PER_POINT = 150 / 72
_LONGEST_SIDE = 1600
_DAMAGED = "the PDF is damaged or incomplete"


class _Sheet(NamedTuple):
    """This is a page as it is known before the other pages have been read."""

    page: Page
    look: Look
    annotations: Annotations


def read(data: bytes, most_pages: int, most_pictures: int, most_figures: int, makes_copy: bool = False) -> Pdf | str:
    """Return a PDF, or the reason why it cannot be read.

    Up to `most_pictures` of its pages are drawn: every scan, and then the `most_figures` with the largest figures.
    """
    try:
        document = pdfium.PdfDocument(data)
        document.init_forms()  # some programs leave it to the reader to draw a form's values
        if len(document) > most_pages:
            return f"the PDF has {len(document)} pages, and the gateway's `limits.pdf_pages` is {most_pages}"
        sheets = []
        characters = 0
        figures = Figures()
        for place in range(len(document)):
            sheets.append(_sheet_at(document, place, figures))
            characters += len(sheets[-1].page.text)
            if characters > MAX_CHARACTERS:
                return f"the PDF has over {MAX_CHARACTERS} characters"
        pdf = _pdf_of(document, sheets)
        if makes_copy:
            comments = [sheet.annotations.comments for sheet in sheets]
            pdf = replace(pdf, bare_copy=bare_copy_of(document, comments))
        if most_pictures:
            return _with_pictures(document, pdf, figures, most_pictures, most_figures)
        return pdf
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            return "the PDF is locked with a password. Save it without one"
        return _DAMAGED
    except PyPdfError:
        return _DAMAGED


def _pdf_of(document: Any, sheets: list[_Sheet]) -> Pdf:
    pages = [sheet.page for sheet in sheets]
    for place, is_scan in enumerate(are_scans([sheet.look for sheet in sheets])):
        if is_scan:
            pages[place] = replace(pages[place], is_scan=True)
    has_attachments = document.count_attachments() > 0 or any(sheet.annotations.has_attachment for sheet in sheets)
    return Pdf(pages, has_attachments)


def _sheet_at(document: Any, place: int, figures: Figures) -> _Sheet:
    page = document[place]
    annotations = annotations_of(page)
    if flatten(page):
        page.close()
        page = document[place]

    graphics = graphics_of(page)
    text, boxes, is_garbled = text_of(page, [*annotations.fields, *graphics.insets], graphics.pieces)
    width, height = page.get_size()
    page.close()

    has_drawing = graphics.segments >= _DRAWING_SEGMENTS
    is_drawing = has_drawing and len(text) < LITTLE_TEXT
    has_figure = figures.add(graphics.images, graphics.drawing, boxes, is_drawing)
    shares = [(image.placing, image.box.area / max(width * height, 1)) for image in graphics.images]
    look = Look(len(text), shares, has_drawing)
    if is_garbled:
        text = ""
    comments = [comment for comment in annotations.comments if not _is_merged(comment, text)]
    read_page = Page(_with_comments(text, comments), is_garbled, has_figure)
    return _Sheet(read_page, look, annotations._replace(comments=comments))


def _is_merged(comment: Comment, text: str) -> bool:
    return comment.is_typed_on_page and comment.text in " ".join(text.split())


def _with_comments(text: str, comments: list[Comment]) -> str:
    lines = [text]
    for comment in comments:
        if comment.author:
            lines.append(f"[Comment by {comment.author}: {comment.text}]")
        else:
            lines.append(f"[Comment: {comment.text}]")
    return "\n".join(filter(None, lines))


def _with_pictures(document: Any, pdf: Pdf, figures: Figures, most: int, most_figures: int) -> Pdf | str:
    scans = [place for place, page in enumerate(pdf.pages) if page.is_scan]
    if len(scans) > most:
        return f"the PDF has {len(scans)} scanned pages, and this model takes up to {most} images. Send fewer pages"
    illustrated = [place for place, page in enumerate(pdf.pages) if page.has_figure and not page.is_scan]
    illustrated.sort(key=figures.weight_of, reverse=True)
    del illustrated[min(most_figures, most - len(scans)) :]
    return replace(
        pdf,
        scans={place: _picture_of(document[place]) for place in scans},
        figures={place: _picture_of(document[place]) for place in illustrated},
        small_figures=set(filter(figures.is_small, illustrated)),
    )


def _picture_of(page: Any) -> bytes:
    scale = min(_DOTS_PER_POINT, _LONGEST_SIDE / max(*page.get_size(), 1))
    encoded = io.BytesIO()
    page.render(scale=scale).to_pil().convert("RGB").save(encoded, "JPEG", quality=85)
    page.close()
    return encoded.getvalue()


if __name__ == "__main__":
    os.nice(10)  # streams come first
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its warnings may quote the file
    serve(read)
