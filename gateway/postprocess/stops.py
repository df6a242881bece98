"""This module finds stop strings in text that arrives in pieces."""

import re
from bisect import bisect_right

_UNFINISHED_INDENT = re.compile(r"\n[ \t]*\Z")
_PADDING = "\ud800"  # half a character, which no decoded text has


class StopScanner:
    """A choice's text passes through a scanner, which releases it as soon as it cannot be the start of a stop string.

    Each character is looked at once as the end of a stop string, and ruled out once as the start of one.
    """

    def __init__(self, stops: list[str], include_stop: bool = False) -> None:
        self._stops = tuple(sorted(stops))
        self._first_characters = {stop[0] for stop in stops}
        self._last_characters = {stop[-1] for stop in stops}
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """Return the text that can go out. Unless it `may_stop`, a stop string that ends in this piece is ignored."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text = self._held + piece

        if may_stop:
            # The stop string that ends first wins, which gives the same match however the text was cut.
            for end in range(len(self._held) + 1, len(text) + 1):
                if text[end - 1] in self._last_characters and text.endswith(self._stops, 0, end):
                    return self._stop_after(text[:end])

        for start, character in enumerate(text):
            if character in self._first_characters and self._may_grow(text[start:]):
                self._held = text[start:]
                return text[:start]
        self._held = ""
        return text

    def flush(self) -> str:
        """Release the text that is held back."""
        held = self._held
        self._held = ""
        return held

    def _stop_after(self, text: str) -> str:
        """Record the longest stop string that `text` ends with, and return the last text that goes out."""
        matches = [stop for stop in self._stops if text.endswith(stop)]
        self.matched = max(matches, key=len)
        self._held = ""
        if self._include_stop:
            return text
        return text.removesuffix(self.matched)

    def _may_grow(self, tail: str) -> bool:
        """Return whether a longer stop string begins with `tail`. If one does, it is the next in sorted order."""
        following = bisect_right(self._stops, tail)
        return following < len(self._stops) and self._stops[following].startswith(tail)


class PaddingScanner(StopScanner):
    """This scanner also finds a stop string whose first whitespace has been dropped as a call's padding."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._padded = {_PADDING + stop.lstrip(): stop for stop in stops if stop[0].isspace() and stop.strip()}
        super().__init__([*stops, *self._padded], include_stop)

    def follow_call(self) -> None:
        self._held = _PADDING

    def push(self, piece: str, may_stop: bool = True) -> str:
        released = super().push(piece, may_stop)
        if self.matched:
            self.matched = self._padded.get(self.matched, self.matched)
        return released.removeprefix(_PADDING)

    def flush(self) -> str:
        return super().flush().removeprefix(_PADDING)


class IndentScanner(StopScanner):
    """This scanner also stops ahead of a line that is indented too little, and so leaves the block being completed."""

    def __init__(self, stops: list[str], min_indent: int) -> None:
        super().__init__(stops)
        self._outdent = re.compile(rf"\n[ \t]{{0,{min_indent - 1}}}\S")
        self._held_indent = ""  # a line break and the whitespace after it, until the line's first word comes

    def push(self, piece: str, may_stop: bool = True) -> str:
        text = self._held_indent + piece
        self._held_indent = ""

        outdent = self._outdent.search(text)
        if outdent:
            released = super().push(text[: outdent.start()], may_stop)
            if not self.matched:
                self.matched = outdent[0]
            return released

        indent = _UNFINISHED_INDENT.search(text)
        if not indent:
            return super().push(text, may_stop)

        released = super().push(text[: indent.start()], may_stop)
        if not self.matched:
            self._held_indent = indent[0]
        return released

    def flush(self) -> str:
        indent = self._held_indent
        self._held_indent = ""
        return super().push(indent) + super().flush()


def partial_match_start(text: str, marker: str) -> int:
    """Return where the longest tail of `text` begins that could still grow into `marker`, or else the text's length."""
    earliest = max(0, len(text) - len(marker) + 1)
    start = text.find(marker[0], earliest)
    while start >= 0:
        if marker.startswith(text[start:]):
            return start
        start = text.find(marker[0], start + 1)
    return len(text)
