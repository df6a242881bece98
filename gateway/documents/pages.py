"""This module says what a model gets of a PDF's pages."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

_WINDOW_FOR_FIGURE = 4096  # tokens, of which a page's image takes about a quarter


class Page(Struct, frozen=True):
    text: str
    is_scan: bool = False  # its text is not all there is to read, so it must be seen
    has_figure: bool = False
    picture: bytes = b""  # as JPEG, if the model is to see it

    @property
    def is_blank(self) -> bool:
        return not (self.text or self.is_scan or self.has_figure)


class Shown(NamedTuple):
    pieces: list[str | bytes]  # texts and JPEG images, in their order
    left_out: set[str]  # such as `pages[2]`, which counts from 0 as other places do


def is_mostly_scanned(pages: Sequence[Page]) -> bool:
    """Tell whether a model that cannot see would get too little of the document to answer from."""
    scans = sum(page.is_scan for page in pages)
    return 2 * scans > sum(not page.is_blank for page in pages)


def most_figures_in(window: int) -> int:
    """Return how many figures leave room for the text in a model's window."""
    return max(window // _WINDOW_FOR_FIGURE, 1)


def shown(pages: Sequence[Page], name: str) -> Shown:
    """Return the document with a mark for each page, and a note for all that the model does not get."""
    pieces: list[str | bytes] = []
    left_out = set()
    lines = [f"[Start of the PDF '{name}']" if name else "[Start of a PDF]"]
    for place, page in enumerate(pages):
        lines += ["", f"[Page {place + 1} of {len(pages)}]"]
        if page.text:
            lines.append(page.text)
        if page.picture:
            pieces += ["\n".join(lines), page.picture]
            lines = []
        elif page.is_scan:
            lines.append("[Left out, since the model cannot read it: this page, which is a scan or a picture]")
            left_out.add(f"pages[{place}]")
        elif page.has_figure:
            lines.append("[Left out: a picture on this page]")
            left_out.add("pictures")
    lines += ["", "[End of the PDF]", ""]
    pieces.append("\n".join(lines))
    return Shown(pieces, left_out)
