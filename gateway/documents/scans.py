"""This module tells a scan from a page whose text is all there is to read."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

LITTLE_TEXT = 80  # characters, as in a scanner's stamp or a caption
_SCAN_SHARE = 0.5  # of a page's area


class Look(NamedTuple):
    characters: int
    image_shares: list[tuple[int, float]]  # each image's placing, and its share of the page's area
    has_drawing: bool


def are_scans(looks: Sequence[Look]) -> list[bool]:
    """A large image that several pages have in one place is the background of slides, and no scan."""
    large: Counter[int] = Counter()
    for look in looks:
        large.update({placing for placing, share in look.image_shares if share >= _SCAN_SHARE})
    backgrounds = {placing for placing, count in large.items() if count > 1}
    return [_is_scan(look, backgrounds) for look in looks]


def _is_scan(look: Look, backgrounds: set[int]) -> bool:
    if not look.characters:
        return look.has_drawing or any(share > 0 for _, share in look.image_shares)
    own_share = sum(share for placing, share in look.image_shares if placing not in backgrounds)
    return look.characters < LITTLE_TEXT and own_share >= _SCAN_SHARE
