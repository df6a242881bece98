"""Puts the client's name for the model into JSON text, and changes no other byte."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gateway.sse.payloads import dump

Path = tuple[str, ...]

_SPACE = re.compile(r"[ \t\r\n]*")
_value_at = json.JSONDecoder().raw_decode


class Renamer:
    """All of `paths` end in the same key. In an array, they are those of each element."""

    def __init__(self, paths: tuple[Path, ...], alias: str) -> None:
        self._paths = paths
        self._alias = alias
        self._literal = dump(alias)
        self._key = dump(paths[0][-1])
        self._member = re.compile(rb'%b\s*:\s*("(?:[^"\\]|\\.)*+")' % self._key)

    def in_value(self, value: Any) -> Any:
        for holder, key in list(self._others(value)):
            holder[key] = self._alias
        return value

    def in_text(self, data: bytes, value: Any) -> bytes:
        """`value` is `data`, parsed."""
        if next(self._others(value), None) is None:
            return data
        if data.count(self._key) == 1 and b"\\u00" not in data and (found := self._member.search(data)):
            return b"%b%b%b" % (data[: found.start(1)], self._literal, data[found.end(1) :])
        text, pieces, kept = data.decode(), [], 0
        for start, end in _spans(text, _skip(text, 0), self._paths):
            pieces += [text[kept:start], self._literal.decode()]
            kept = end
        return "".join([*pieces, text[kept:]]).encode()

    def _others(self, value: Any) -> Iterator[tuple[dict[str, Any], str]]:
        """Where the value names the model by another name."""
        for each in value if isinstance(value, list) else (value,):
            for path in self._paths:
                holder = each if len(path) == 1 or not isinstance(each, dict) else each.get(path[0])
                if isinstance(holder, dict) and isinstance(name := holder.get(path[-1]), str) and name != self._alias:
                    yield holder, path[-1]


def _skip(text: str, place: int) -> int:
    found = _SPACE.match(text, place)
    return found.end() if found else place


def _spans(text: str, place: int, paths: tuple[Path, ...], is_top: bool = True) -> Iterator[tuple[int, int]]:
    """The strings at `paths`, in the valid JSON that starts at `place`."""
    is_object = text[place] == "{"
    if not (is_object or (is_top and text[place] == "[")):
        return
    while text[place] not in "}]" and text[start := _skip(text, place + 1)] not in "}]":
        inner = paths
        if is_object:
            key, end = _value_at(text, start)
            start = _skip(text, _skip(text, end) + 1)
            inner = tuple(path[1:] for path in paths if path[0] == key)
        end = _value_at(text, start)[1]
        if () in inner and text[start] == '"':
            yield start, end
        elif deeper := tuple(filter(None, inner)):
            yield from _spans(text, start, deeper, is_top=False)
        place = _skip(text, end)
