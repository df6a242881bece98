"""Telling a caller what was left out of its request."""

import re
from collections.abc import Collection

DROPPED_HEADER = "x-raygate-dropped"
_UNSAFE = re.compile(r"[^A-Za-z0-9_.:*$\[\] -]")
_LONGEST_NAME = 100
_LONGEST_LIST = 1000  # proxies refuse a reply whose headers have a few KiB


def listed_names(names: Collection[str]) -> str:
    """Returns a header's value, which is short and plain ASCII whatever text of the caller's is in the names."""
    safe = {_UNSAFE.sub("_", name[:_LONGEST_NAME]).strip() or "_" for name in names}
    shown: list[str] = []
    length = 0
    # Settings come before places in a list, so that a long history cannot crowd them out.
    for name in sorted(safe, key=lambda name: ("[" in name, name)):
        length += len(name) + len(", ")
        if length > _LONGEST_LIST:
            shown.append(f"and {len(safe) - len(shown)} more")
            break
        shown.append(name)
    return ", ".join(shown)


def dropped_headers(names: Collection[str]) -> list[tuple[str, str]]:
    if not names:
        return []
    return [(DROPPED_HEADER, listed_names(names))]
