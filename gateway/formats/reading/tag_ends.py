"""Finds where a value ends, in a format that puts it between tags and escapes nothing.

A value may hold the format's own tags, as a file of XML does. So a tag closes a value only where the format's next
element follows. Where that leaves a choice, the reading wins in which the fewest tags lack their partner.
"""

import heapq
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from gateway.formats.reading.cursor import Unreadable
from gateway.formats.reading.types import Types

Kind = Literal["value_start", "value_end", "call_start", "call_end"]

# What speaks against a reading. One in which every tag is in its place costs nothing.
_STRAY_TAG = 10
_MISSING_ARGUMENT = 200
_MISSING_TAG = 9  # models do leave out a closing tag
_UNKNOWN_NAME = 25
_SWALLOWED_ARGUMENT = 100
_MAX_STEPS = 100_000  # since the search could take quadratic time


class Tag(NamedTuple):
    kind: Kind
    name: str  # of the argument or the tool
    start: int
    end: int
    is_joined: bool  # only whitespace comes between it and the next tag, or the end of the output


class OpenValue(NamedTuple):
    opening: int  # the index of the tag that opens it
    tool: str
    names: frozenset[str]  # of the call's arguments so far, and its own


_FINISHED = OpenValue(-1, "", frozenset())


class EndFinder:
    """It looks at the tags of the whole output."""

    def __init__(self, tags: list[Tag], tools: Mapping[str, Types]) -> None:
        self._tags = tags
        self._tools = tools
        self._last_openings = {tag.name: index for index, tag in enumerate(tags) if tag.kind == "value_start"}
        self._steps = 0

    def end_of(self, value: OpenValue) -> Tag:
        """Returns the tag at which the value ends, in the cheapest reading of all that follows it."""
        waiting = list(self._ends(value))
        heapq.heapify(waiting)
        done: set[OpenValue] = set()
        while waiting:
            cost, first_end, value = heapq.heappop(waiting)
            if value == _FINISHED:
                return self._tags[first_end]
            if value not in done:
                done.add(value)
                for more, _, following in self._ends(value):
                    heapq.heappush(waiting, (cost + more, first_end, following))
        raise Unreadable

    def _ends(self, value: OpenValue) -> Iterator[tuple[int, int, OpenValue]]:
        """Yields each tag that could end the value: the cost, the tag's index, and the next value after it."""
        strays = 0
        swallowed = 0
        opened: dict[Kind, int] = {"value_start": 0, "call_start": 0}
        for index in self._indexes_from(value.opening + 1):
            kind = self._tags[index].kind
            cost = _STRAY_TAG * (strays + sum(opened.values()))
            if cost:  # where all tags pair up, even one with an argument's name is text
                cost += _SWALLOWED_ARGUMENT * swallowed
            for more, following in self._after(index, value, is_nested=opened["value_start"] > 0):
                yield cost + more, index, following
            if self._is_only_opening(index, value):
                swallowed += 1
            if kind in opened:
                opened[kind] += 1
            elif opened[partner := _partner_of(kind)]:
                opened[partner] -= 1
            elif not self._repeats_call_end(index):
                strays += 1

    def _after(self, index: int, value: OpenValue, is_nested: bool) -> Iterator[tuple[int, OpenValue]]:
        """Yields what follows if the value ends at this tag, unless it cannot end there."""
        tag = self._tags[index]
        is_closed = tag.kind == "value_end"
        if is_closed and not tag.is_joined:
            return
        if not is_closed and index > value.opening + 1:
            return  # that a closing tag is missing is believed only of a value with no tag inside
        cost = 0 if is_closed else _MISSING_TAG
        index += 1 if is_closed else 0
        following = self._tags[index] if index < len(self._tags) else None
        if following is None or following.kind == "call_end":
            yield from self._after_call(index, value, cost, is_closed)
        elif following.kind == "value_start":
            declared = self._types(value.tool).declared
            is_awaited = following.name not in value.names and (following.name in declared or not declared)
            if is_awaited or (is_closed and not is_nested):
                cost += 0 if is_awaited or self._is_plain(index) else _UNKNOWN_NAME
                yield cost, OpenValue(index, value.tool, value.names | {following.name})

    def _after_call(self, start: int, value: OpenValue, cost: int, is_closed: bool) -> Iterator[tuple[int, OpenValue]]:
        cost += _MISSING_ARGUMENT * len(self._types(value.tool).required - value.names)
        for index in self._indexes_from(start):
            tag = self._tags[index]
            if tag.kind in ("value_start", "value_end"):
                return  # it would be outside any call, so the value or the call has not ended here
            if not is_closed and not tag.is_joined and index + 1 < len(self._tags):
                return  # a missing tag is believed only if the rest is in order
            if tag.kind == "call_start" and tag.is_joined:
                if tag.name not in self._tools and not is_closed:
                    return
                first = self._tags[index + 1 : index + 2]
                if first and first[0].kind == "value_start":
                    cost += 0 if tag.name in self._tools or self._is_plain(index + 1) else _UNKNOWN_NAME
                    yield cost, OpenValue(index + 1, tag.name, frozenset([first[0].name]))
                    return
        yield cost, _FINISHED

    def _is_only_opening(self, index: int, value: OpenValue) -> bool:
        """Whether a tag follows a closing one, and is the last chance for an argument that the call still lacks."""
        tag, earlier = self._tags[index], self._tags[index - 1]
        if tag.kind != "value_start" or earlier.kind != "value_end" or not earlier.is_joined:
            return False
        is_lacking = tag.name in self._types(value.tool).declared and tag.name not in value.names
        return is_lacking and self._last_openings[tag.name] == index

    def _is_plain(self, opening: int) -> bool:
        """Whether the value that a tag opens has no tag inside."""
        closing = self._tags[opening + 1 : opening + 2]
        return bool(closing) and closing[0].kind == "value_end" and closing[0].is_joined

    def _repeats_call_end(self, index: int) -> bool:
        """The tag that ends a block of calls belongs with the one that ends its last call."""
        earlier = self._tags[index - 1]
        return earlier.kind == self._tags[index].kind == "call_end" and earlier.is_joined

    def _types(self, tool: str) -> Types:
        return self._tools.get(tool) or Types.of(None)

    def _indexes_from(self, start: int) -> Iterator[int]:
        for index in range(start, len(self._tags)):
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise Unreadable
            yield index


def _partner_of(closing: Kind) -> Kind:
    return "value_start" if closing == "value_end" else "call_start"
