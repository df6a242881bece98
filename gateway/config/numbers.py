"""vLLM takes a length or a size with a suffix, such as `32k`. This reads one as it does."""

import re

_WITH_SUFFIX = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)")
_SUFFIXES = ("", "k", "m", "g", "t")


def read_amount(given: object) -> int | None:
    """Return the number, or None if the value is none. A small suffix counts in thousands, and a capital in 1,024s."""
    match = _WITH_SUFFIX.fullmatch(str(given).strip())
    if match is None:
        return None
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(float(number) * base ** _SUFFIXES.index(suffix.lower()))
