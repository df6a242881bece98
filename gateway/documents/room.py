"""This module shares a request's room for images among the figures of its PDFs."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.documents.pages import Pdf
from gateway.documents.parts import FilePart, Path

_WINDOW_FOR_FIGURE = 4096  # tokens, of which a page's image takes about a quarter
_SCAN = -1  # the rank of a scan, which is shown in any case


class _Claim(NamedTuple):
    is_small: bool
    turn: int
    rank: int  # in its PDF, where the largest figure has 0
    path: Path
    place: int
    picture: bytes


def most_figures_in(window: int) -> int:
    """Return how many figures leave room for the text in a model's window."""
    return max(window // _WINDOW_FOR_FIGURE, 1)


class Room:
    """The newest turn comes first. In a turn, every PDF gets one figure before any gets a second.

    Small figures get only the room that is left.
    """

    def __init__(self, most_figures: int, most_images: int) -> None:
        self._most_figures = most_figures
        self._most_images = most_images
        self._claims: list[_Claim] = []

    def claim(self, part: FilePart, pdf: Pdf) -> None:
        for place, picture in pdf.scans.items():
            self._claims.append(_Claim(False, part.turn, _SCAN, part.path, place, picture))
        for rank, (place, picture) in enumerate(pdf.figures.items()):
            self._claims.append(_Claim(place in pdf.small_figures, part.turn, rank, part.path, place, picture))
        self._claims.sort(key=lambda claim: (claim.is_small, -claim.turn, claim.rank))
        del self._claims[self._most_figures :]

    def figures_of(self, part: FilePart, image_turns: Sequence[int]) -> dict[int, bytes]:
        """`image_turns` has the turn of each image that the client has sent. No figure pushes out one as new."""
        figures = {}
        for taken, claim in enumerate(self._claims):
            if claim.path == part.path and claim.rank != _SCAN:
                images = sum(turn >= claim.turn for turn in image_turns)
                if taken + images < self._most_images:
                    figures[claim.place] = claim.picture
        return figures
