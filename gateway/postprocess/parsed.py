"""What a parser makes of a piece of output."""

from typing import Protocol

from msgspec import Struct


class CallPiece(Struct, gc=False):
    """A new call if its `index` is new, and more of that call's JSON otherwise."""

    index: int
    name: str
    arguments: str


class Parsed(Struct, gc=False):
    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = []
    is_unreadable: bool = False  # the model has begun a call, and what it wrote next cannot be read


class Parser(Protocol):
    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        """Takes the next piece of output. `is_last` says that the model has ended its turn, and was not cut off."""


def joined(parts: list[Parsed]) -> Parsed:
    return Parsed(
        reasoning="".join(part.reasoning for part in parts),
        text="".join(part.text for part in parts),
        calls=[call for part in parts for call in part.calls],
        is_unreadable=any(part.is_unreadable for part in parts),
    )
