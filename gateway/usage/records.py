"""These types hold what is kept of one request's usage, and the sums of many."""

import hashlib
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct, structs

from gateway.explain.misses import EndedTurn
from gateway.explain.story import Story

TEAM_PREFIX = "team:"
_LONGEST_NAME = 256
_LONGEST_READ = 4096  # names that differ only after this many characters count as one


class Sums(Struct, frozen=True, gc=False):
    """These are the figures of any number of requests. `+` adds them field by field."""

    requests: int = 0
    failures: int = 0  # among the requests
    input_tokens: int = 0
    cached_tokens: int = 0  # among the input tokens
    output_tokens: int = 0
    reasoning_tokens: int = 0  # among the output tokens
    cost: float = 0.0
    audio_seconds: float = 0.0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*map(operator.add, structs.astuple(self), structs.astuple(other)))


class Group(NamedTuple):
    """Usage is summed by these names. An empty name stands for none."""

    key: str
    day: str
    model: str
    user: str
    team: str = ""
    key_id: str = ""  # empty in what an older release has spooled, when it was the key's name

    @property
    def payers(self) -> list[str]:
        """Return the ids of the key and of its team, whose budgets the usage counts against."""
        payers = [self.key_id or self.key]
        if self.team:
            payers.append(team_id(self.team))
        return payers


class UsageRecord(Struct, gc=False):
    """The store keeps one of these for each request that ran a model."""

    time: float  # when the request ended
    request_id: str
    group: Group
    sums: Sums
    backend: str
    estimated: bool
    first_token_s: float | None
    total_s: float
    outcome: str
    status: int
    story: Story | None = None
    turn: EndedTurn | None = None


def team_id(name: str) -> str:
    """Return what a team's limits and budget are kept under. No key has such an id."""
    return f"{TEAM_PREFIX}{name}"


def printable(text: str) -> str:
    """Make a client's text safe for a database and a terminal. Long names that differ stay apart."""
    shown = text[:_LONGEST_NAME]
    if not shown.isprintable():
        shown = "".join(map(_escaped, shown))
    if max(len(text), len(shown)) <= _LONGEST_NAME:
        return shown

    digest = hashlib.sha256(text[:_LONGEST_READ].encode(errors="replace")).hexdigest()
    ending = f"~{digest[:8]}"
    return shown[: _LONGEST_NAME - len(ending)] + ending


def user_in(fields: Any, paths: Iterable[tuple[str, ...]]) -> str:
    """Return the end user from the first of these paths that names one, or else the empty name."""
    for path in paths:
        value = _value_at(fields, path)
        if type(value) not in (str, int):
            continue
        user = str(value)[:_LONGEST_READ].strip()
        if user:
            return user
    return ""


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]


def _value_at(fields: Any, path: tuple[str, ...]) -> Any:
    value = fields
    for name in path:
        if not isinstance(value, dict):
            return None
        value = value.get(name)
    return value
