"""What a parser makes of a piece of output."""

from typing import Protocol

from msgspec import Struct


class CallPiece(Struct, gc=False):
    index: int
    name: str | None
    arguments: str


class Parsed(Struct, gc=False):
    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = []


class Parser(Protocol):
    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed: ...

    def read_whole(self, text: str, token_ids: list[int]) -> Parsed: ...
