"""Finds stop strings in text that arrives in pieces."""

import re
from bisect import bisect_right

_OPEN_INDENT = re.compile(r"\n[ \t]*\Z")


class StopScanner:
    """Releases text as soon as it cannot be the start of a stop string.

    Each character is looked at once as the end of a stop string, and ruled out once as the start of one.
    """

    def __init__(self, stops: list[str], include_stop: bool = False) -> None:
        self._stops = tuple(sorted(stops))
        self._firsts, self._lasts = {stop[0] for stop in stops}, {stop[-1] for stop in stops}
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """With `may_stop` false, a stop string that ends in this piece is passed over."""
        if not self._held and self._firsts.isdisjoint(piece):
            return piece
        text = self._held + piece
        # The first to end wins, which gives the same match however the text was cut.
        for end in range(len(self._held) + 1, len(text) + 1) if may_stop else ():
            if text[end - 1] in self._lasts and text.endswith(self._stops, 0, end):
                self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self._held = ""
                return text[: end if self._include_stop else end - len(self.matched)]
        cut = 0
        while cut < len(text) and not (text[cut] in self._firsts and self._may_grow(text[cut:])):
            cut += 1
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_grow(self, tail: str) -> bool:
        after = bisect_right(self._stops, tail)
        return after < len(self._stops) and self._stops[after].startswith(tail)


class IndentScanner(StopScanner):
    """Also stops ahead of a line that is indented less, since it would leave the block that is being completed."""

    def __init__(self, stops: list[str], min_indent: int) -> None:
        super().__init__(stops)
        self._outdent = re.compile(rf"\n[ \t]{{0,{min_indent - 1}}}\S")
        self._indent = ""

    def push(self, piece: str, may_stop: bool = True) -> str:
        text = self._indent + piece
        outdent = self._outdent.search(text)
        cut = found.start() if (found := outdent or _OPEN_INDENT.search(text)) else len(text)
        self._indent = "" if outdent else text[cut:]
        released = super().push(text[:cut], may_stop)
        if self.matched:
            self._indent = ""
        elif outdent:
            self.matched = outdent[0]
        return released

    def flush(self) -> str:
        indent, self._indent = self._indent, ""
        return super().push(indent) + super().flush()


def open_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that could still grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
