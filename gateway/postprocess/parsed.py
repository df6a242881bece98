"""This module has the interface between the splitter and the parsers of a model's output."""

from typing import Protocol

from msgspec import Struct


class CallPiece(Struct, gc=False):
    """A piece begins a call if its `index` is new. Otherwise it has more of that call's JSON."""

    index: int
    name: str
    arguments: str


class Parsed(Struct, gc=False):
    """A parser returns this for each piece of output. Its fields have only what is new."""

    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = []
    is_unreadable: bool = False  # the model has begun a call, and what it wrote next cannot be read
    begins_answer: bool = False  # the parser has dropped the padding after a thought, so the next text is exact


class Parser(Protocol):
    """A parser tells reasoning, text and calls apart in one choice's output."""

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        """Take the next piece of output. `is_last` says that the model has ended its turn, and was not cut off."""


def joined(parts: list[Parsed]) -> Parsed:
    return Parsed(
        reasoning="".join(part.reasoning for part in parts),
        text="".join(part.text for part in parts),
        calls=[call for part in parts for call in part.calls],
        is_unreadable=any(part.is_unreadable for part in parts),
        begins_answer=any(part.begins_answer for part in parts),
    )
