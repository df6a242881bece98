"""What is kept of a request, and the sums of many."""

import hashlib
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct, structs

_LONGEST_NAME = 256


class Sums(Struct, frozen=True, gc=False):
    requests: int = 0
    failures: int = 0  # among the requests
    input_tokens: int = 0
    cached_tokens: int = 0  # among the input tokens
    output_tokens: int = 0
    reasoning_tokens: int = 0  # among the output tokens
    cost: float = 0.0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*map(operator.add, structs.astuple(self), structs.astuple(other)))


class Group(NamedTuple):
    """What usage is summed by. An empty name stands for none."""

    key: str
    day: str
    model: str
    user: str


class UsageRecord(Struct, gc=False):
    time: float  # of its end
    request_id: str
    group: Group
    sums: Sums
    backend: str
    estimated: bool
    first_token_s: float | None
    total_s: float
    outcome: str
    status: int


def printable(text: str) -> str:
    """A client's text, made safe for a database and a terminal. Long names that differ stay apart."""
    shown = text[:_LONGEST_NAME]
    if not shown.isprintable():
        shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in shown)
    if max(len(text), len(shown)) <= _LONGEST_NAME:
        return shown
    digest = hashlib.sha256(text[:4096].encode(errors="replace")).hexdigest()[:8]
    return f"{shown[: _LONGEST_NAME - 9]}~{digest}"


def user_in(fields: Any, paths: Iterable[tuple[str, ...]]) -> str:
    """From the first of these fields that names one."""
    for path in paths:
        value = fields
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        if type(value) in (str, int) and (user := str(value)[:4096].strip()):
            return user
    return ""
