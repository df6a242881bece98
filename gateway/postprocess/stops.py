"""Finds stop strings in text that arrives in pieces."""

import re

_OPEN_INDENT = re.compile(r"\n[ \t]*\Z")


class StopScanner:
    """Releases text as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """With `may_stop` false, a stop string that ends in this piece is passed over."""
        text = self._held + piece
        if may_stop and (match := self._first_to_end(text)):
            end, start, self.matched = match
            self._held = ""
            return text[: end if self._include_stop else start]
        cut = min(open_match(text, stop) for stop in self._stops) if self._stops else len(text)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_to_end(self, text: str) -> tuple[int, int, str] | None:
        # Ranking by the end gives the same match however the text was cut.
        matches = (
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        )
        return min(matches, default=None)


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
