"""Input that raygate cannot obey has one rule: the request is refused, or the caller is told what was left out.

Readers say what they meet with `leave_out`, `leave_out_tool` and `refuse`. `reading` gathers that for one request.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.errors import GatewayError

DROPPED_HEADER = "x-raygate-dropped"
CHANGED_HEADER = "x-raygate-changed"
_UNSAFE = re.compile(r"[^A-Za-z0-9_.:*$\[\] -]")
_LONGEST_NAME = 100
_LONGEST_LIST = 1000  # proxies refuse a reply whose headers have a few KiB
_MOST_NAMES = 1000  # far more than a header can show


class LeftOutTool(NamedTuple):
    kind: str
    param: str


@dataclass(slots=True)
class Reading:
    """This gathers what has been left out of the request that is being read."""

    refuses: bool
    dropped: set[str] = field(default_factory=set)
    in_order: list[str] = field(default_factory=list)  # the same names, as often as each was met
    first_tool: LeftOutTool | None = None


_current: ContextVar[Reading | None] = ContextVar("reading", default=None)


@contextmanager
def reading(refuses: bool = True) -> Iterator[Reading]:
    """Gather what readers leave out. Without `refuses`, they pass over what only an upstream could obey."""
    current = Reading(refuses)
    token = _current.set(current)
    try:
        yield current
    finally:
        _current.reset(token)


def leave_out(place: str) -> None:
    """Note that what the request has at `place` does not reach the model."""
    current = _current.get()
    if current is None:
        return
    name = place[:_LONGEST_NAME]
    current.in_order.append(name)
    if len(current.dropped) < _MOST_NAMES:
        current.dropped.add(name)


def left_out_so_far() -> list[str]:
    """Return the list that `leave_out` adds to."""
    current = _current.get()
    if current is None:
        return []
    return current.in_order


def refuse(error: GatewayError) -> None:
    """Raise the error, unless the request is only being skimmed."""
    current = _current.get()
    if current is None or current.refuses:
        raise error


def leave_out_tool(kind: str, param: str) -> None:
    """Note a tool that only its own provider can offer. Agents send these beside their own tools in every request."""
    kind = kind[:_LONGEST_NAME]
    leave_out(f"tools.{kind}")
    current = _current.get()
    if current and current.first_tool is None:
        current.first_tool = LeftOutTool(kind, param)


def first_left_out_tool() -> LeftOutTool | None:
    current = _current.get()
    if current is None:
        return None
    return current.first_tool


def listed_names(names: Collection[str]) -> str:
    """Return a header's value, which is short and plain ASCII whatever text of the caller's is in the names."""
    safe = {_UNSAFE.sub("_", name[:_LONGEST_NAME]).strip() or "_" for name in names}
    shown: list[str] = []
    length = 0
    # Settings come before places in a list, so that a long history cannot crowd them out.
    for name in sorted(safe, key=lambda name: ("[" in name, name)):
        length += len(name) + len(", ")
        if length > _LONGEST_LIST:
            shown.append("and more")
            break
        shown.append(name)
    return ", ".join(shown)


def dropped_headers(names: Collection[str], changed: Collection[str] = ()) -> list[tuple[str, str]]:
    """Return the headers that name what was left out of a request, and what was changed in it."""
    headers = []
    if names:
        headers.append((DROPPED_HEADER, listed_names(names)))
    if changed:
        headers.append((CHANGED_HEADER, listed_names(changed)))
    return headers


def as_member(headers: Iterable[tuple[str, str]]) -> dict[str, dict[str, str]]:
    """Return what to add to a JSON reply whose caller sees no headers. It is empty if there is nothing to tell."""
    told = {name: value for name, value in headers if name in (DROPPED_HEADER, CHANGED_HEADER)}
    if not told:
        return {}
    return {"headers": told}
