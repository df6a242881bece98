"""A place in a model's output, which may still be growing."""

from typing import Literal

import regex

Pattern = regex.Pattern[str]
Match = regex.Match[str]
# Whether more output will come, the model has ended its turn, or a limit has ended it.
Progress = Literal["growing", "ended", "cut_off"]

SPACE = regex.compile(r"\s*+")
END = regex.compile(r"\s*+\Z")


class Incomplete(Exception):
    """What the output means here depends on text that has not come yet."""


class Unreadable(Exception):
    """The output is not a call in its format, whatever follows."""


class Cursor:
    def __init__(self, text: str, progress: Progress = "ended") -> None:
        self.text = text
        self.place = 0
        self.progress = progress

    @property
    def is_growing(self) -> bool:
        return self.progress == "growing"

    def peek(self, pattern: Pattern, place: int | None = None) -> Match | None:
        """Raises Incomplete if more text could change the answer. So a pattern must not end in an optional part."""
        start = self.place if place is None else place
        found = pattern.match(self.text, start, partial=self.is_growing)
        if found and self.is_growing and found.end() == len(self.text):
            raise Incomplete
        return found

    def take(self, pattern: Pattern) -> Match | None:
        found = self.peek(pattern)
        if found:
            self.place = found.end()
        return found

    def expect(self, pattern: Pattern) -> Match:
        found = self.take(pattern)
        if found is None:
            raise Unreadable
        return found

    def certain_until(self, pattern: Pattern, start: int) -> int:
        """Returns where the first match begins, or the first text that could grow into one."""
        found = pattern.search(self.text, start, partial=self.is_growing)
        return found.start() if found else len(self.text)

    def wait_for_end(self) -> None:
        """Raises Incomplete unless the model has ended its turn. A guess must never complete a call that was cut."""
        if self.progress != "ended":
            raise Incomplete
