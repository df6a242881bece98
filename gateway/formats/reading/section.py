"""The calls that follow one opening in a model's output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gateway.formats.reading.cursor import Cursor, Pattern, Unreadable
from gateway.formats.reading.types import Types


@dataclass(slots=True)
class Call:
    name: str
    types: Types
    tools: Mapping[str, Types]  # all that were offered, by name
    pieces: list[str] = field(default_factory=list)  # of its arguments' JSON


@dataclass(slots=True)
class Section:
    tools: Mapping[str, Types]
    takes_any_name: bool  # if not, a call of a tool that was not offered is taken for text
    calls: list[Call] = field(default_factory=list)

    def begin(self, name: str) -> Call:
        name = name.strip()
        if name not in self.tools and not (name and (self.takes_any_name or self.calls)):
            raise Unreadable
        self.calls.append(Call(name, self.tools.get(name) or Types.of(None), self.tools))
        return self.calls[-1]


@dataclass(frozen=True, slots=True)
class Syntax:
    """How one format's calls are read.

    `opening` finds where they may begin. Its group `bare` is an opening that ordinary text has too, and its group
    `closing` is a marker that is left over after a call. `read` starts at the opening, and reads one call or more.
    """

    opening: Pattern
    read: Callable[[Cursor, Section], None]
