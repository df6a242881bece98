"""A request's body while a provider's rules change it. It shares its parts with the client's, so none is mutated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic.alias_generators import to_snake

from gateway.conversation import Json
from gateway.protocols.common.dropped import listed_names

_snake = cache(to_snake)  # Google's SDK mixes both spellings in one body


@dataclass(frozen=True, slots=True)
class Changes:
    """The settings that the client is told of."""

    dropped: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)

    @property
    def headers(self) -> list[tuple[str, str]]:
        kinds = {"dropped": self.dropped, "changed": self.changed - self.dropped}
        return [(f"x-raygate-{kind}", listed_names(names)) for kind, names in kinds.items() if names]


@dataclass(slots=True)
class Draft:
    """A path is dotted, as in `reasoning.effort`. In one that is read or dropped, `*` is each item of a list."""

    body: Json
    changes: Changes
    is_translated: bool
    patch: Mapping[str, Any]  # the operator's, which no rule may undo
    answer_tool: str | None = None  # its arguments are the reply's text
    tool_names: dict[str, str] = field(default_factory=dict)  # the client's, by those that go up in their place
    checks_schemas: bool = False  # the upstream is told only part of them, so the gateway checks the reply

    def get(self, path: str) -> Any:
        return next(_values(self.body, path.split(".")), None)

    def is_patched(self, path: str) -> bool:
        steps = path.split(".")
        found = (each for end in range(1, len(steps)) for each in _values(self.patch, steps[:end]))
        return None in found or any(True for _ in _values(self.patch, steps))

    def has(self, path: str) -> bool:
        return any(each is not None for each in _values(self.body, path.split(".")))

    def put(self, path: str, value: Any) -> None:
        """For what is no setting of the client's, so it is not told."""
        self.body = _with(self.body, path.split("."), value)

    def change(self, path: str, value: Any) -> None:
        if self.get(path) != value and not self.is_patched(path):
            self.put(path, value)
            self.changes.changed.add(path)

    def drop(self, path: str) -> None:
        if any(True for _ in _values(self.body, path.split("."))) and not self.is_patched(path):
            if self._is_clients(path):
                self.changes.dropped.add(path)
            self.put(path, None)

    def replace(self, path: str, change: Callable[[Any], Any]) -> None:
        """Changes each value at the path, for what the client will not notice."""
        self.body = _replaced(self.body, path.split("."), change)

    def _is_clients(self, path: str) -> bool:
        """A translated history's fields are of our own making, and so `stream_options` mostly is."""
        if "*" in path:
            return not self.is_translated and any(values_at(self.body, path))
        return self.has(path) and path != "stream_options"


def values_at(body: Json, path: str) -> Iterator[Any]:
    return _values(body, path.split("."))


def _key(holder: Mapping[str, Any], name: str) -> str:
    return name if name in holder or _snake(name) not in holder else _snake(name)


def _values(value: Any, steps: Sequence[str]) -> Iterator[Any]:
    if not steps:
        yield value
    elif steps[0] == "*":
        for each in value if isinstance(value, list) else ():
            yield from _values(each, steps[1:])
    elif isinstance(value, dict) and (key := _key(value, steps[0])) in value:
        yield from _values(value[key], steps[1:])


def _replaced(value: Any, steps: Sequence[str], change: Callable[[Any], Any]) -> Any:
    if not steps:
        return change(value)
    if steps[0] == "*" and isinstance(value, list):
        return [_replaced(item, steps[1:], change) for item in value]
    if isinstance(value, dict) and steps[0] in value:
        return value | {steps[0]: _replaced(value[steps[0]], steps[1:], change)}
    return value


def _with(value: Any, steps: Sequence[str], new: Any) -> Any:
    """None removes. An object that this leaves empty goes too."""
    if not steps:
        return new
    if steps[0] == "*":
        return [_with(each, steps[1:], new) for each in value] if isinstance(value, list) else value
    if value is None and new is not None:
        value = {}
    if not isinstance(value, dict) or ((key := _key(value, steps[0])) not in value and new is None):
        return value
    inner = _with(value.get(key), steps[1:], new)
    is_gone = new is None and (not steps[1:] or (inner == {} != value[key]))
    return {name: each for name, each in value.items() if name != key} if is_gone else value | {key: inner}
