"""A place in a model's output, which may still be growing."""

from dataclasses import dataclass, field
from typing import NamedTuple

import regex

Pattern = regex.Pattern[str]
Match = regex.Match[str]

SPACE = regex.compile(r"\s*+")
END = regex.compile(r"\s*+\Z")


class Incomplete(Exception):
    """What the output means here depends on text that has not come yet."""


class Unreadable(Exception):
    """The output is not a call in its format, whatever follows."""


class Checkpoint(NamedTuple):
    """How far an array or an object has been read. Its elements' JSON is `pieces[start:end]`."""

    place: int
    elements: int
    pieces: list[str]
    start: int
    end: int


@dataclass(slots=True)
class Memory:
    """What earlier readings of a growing text have finished, by the place where each thing begins."""

    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    values: dict[int, str] = field(default_factory=dict)


class Cursor:
    def __init__(self, text: str, is_growing: bool = False, memory: Memory | None = None) -> None:
        self.memory = memory or Memory()
        self.text = text
        self.place = 0
        self.is_growing = is_growing  # the model has not ended its turn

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
        if self.is_growing:
            raise Incomplete
