"""This module says what a model gets of a PDF's pages."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

ATTACHMENTS = "attachments"
_PAGE_MARK = "[Page {} of {}]"


class Page(Struct, frozen=True):
    text: str
    is_scan: bool = False  # its text is not all there is to read, so it must be seen
    has_figure: bool = False

    @property
    def is_blank(self) -> bool:
        return not (self.text or self.is_scan or self.has_figure)


class Pdf(Struct, frozen=True):
    pages: list[Page]
    has_attachments: bool = False
    # These are JPEG images of pages, by their places.
    scans: dict[int, bytes] = {}
    figures: dict[int, bytes] = {}  # the largest comes first
    small_figures: set[int] = set()  # such as a logo
    bare_copy: bytes = b""  # a PDF of only its pages and their comments

    @property
    def pictures(self) -> dict[int, bytes]:
        return self.scans | self.figures


class Shown(NamedTuple):
    pieces: list[str | bytes]  # texts and JPEG images by turns, with a text at each end
    left_out: set[str]  # such as `pages[2]`, which counts from 0 as other places do


def is_mostly_scanned(pages: Sequence[Page]) -> bool:
    """Tell whether a model that cannot see would get too little of the document to answer from."""
    scans = sum(page.is_scan for page in pages)
    return 2 * scans > sum(not page.is_blank for page in pages)


def shown(pdf: Pdf, name: str) -> Shown:
    """Return the document with a mark for each page, and a note for all that the model does not get."""
    pieces: list[str | bytes] = []
    left_out = set()
    pictures = pdf.pictures
    lines = [f"[Start of the PDF '{name}']" if name else "[Start of a PDF]"]
    for place, page in enumerate(pdf.pages):
        lines += ["", _marked_text(pdf, place)]
        if place in pictures:
            pieces += ["\n".join(lines), pictures[place]]
            lines = []
        elif page.is_scan or page.has_figure:
            note, what = _note_for(page, place)
            lines.append(note)
            left_out.add(what)
    if pdf.has_attachments:
        lines += ["", "[Left out: the files that are attached to this PDF]"]
        left_out.add(ATTACHMENTS)
    lines += ["", "[End of the PDF]", ""]
    pieces.append("\n".join(lines))
    return Shown(pieces, left_out)


def with_texts(pdf: Pdf, texts: Sequence[str]) -> Shown:
    """Return what is shown once guards have returned its texts. A changed page loses its image, with the old words."""
    pictures = pdf.pictures
    pieces: list[str | bytes] = []
    left_out = set()
    noted = ""
    for place, text in zip(sorted(pictures), texts, strict=False):
        if text.endswith(_marked_text(pdf, place)):
            pieces += [noted + text, pictures[place]]
            noted = ""
        else:
            note, what = _note_for(pdf.pages[place], place)
            noted += f"{text}\n{note}\n"
            left_out.add(what)
    return Shown([*pieces, noted + texts[-1]], left_out)


def _marked_text(pdf: Pdf, place: int) -> str:
    mark = _PAGE_MARK.format(place + 1, len(pdf.pages))
    return "\n".join(filter(None, [mark, pdf.pages[place].text]))


def _note_for(page: Page, place: int) -> tuple[str, str]:
    """Return the note that stands for a page's image, and its name among what is left out."""
    if page.is_scan:
        return "[Left out, since the model cannot read it: this page, which is a scan or a picture]", f"pages[{place}]"
    return "[Left out: a picture on this page]", "pictures"
