"""A memo keeps what was worked out for a conversation's messages, since its next turn sends them all again."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

Value = TypeVar("Value")

# A shorter list is not worth keeping, and most such conversations have no next turn.
FEWEST_ITEMS = 8
GENERATION_S = 300
_BYTES_OF_CONTAINER = 250
_BYTES_OF_VALUE = 60
_WIDEST_CHARACTER_BYTES = 4  # one emoji makes every character of its text this large

_memos: "WeakSet[Memo[Any]]" = WeakSet()


def parsed_bytes(encoded: bytes) -> int:
    """Return about how much memory this JSON takes together with the objects that are made of it."""
    containers = encoded.count(b"{") + encoded.count(b"[")
    bytes_of_character = 1 if encoded.isascii() else _WIDEST_CHARACTER_BYTES
    texts_bytes = (1 + bytes_of_character) * len(encoded)
    return texts_bytes + _BYTES_OF_CONTAINER * containers + _BYTES_OF_VALUE * encoded.count(b",")


def age_memos() -> None:
    """Have every memo drop what has not been used since the last call. The ingress calls this on a timer."""
    for memo in list(_memos):
        memo.age()


class Memo(Generic[Value]):
    """This cache has two generations, and drops the older one whole. An LRU would take longer than most work it saves.

    Several threads may use it at once. The worst that they can do to each other is to lose an entry.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._older: dict[Hashable, tuple[Value, int]] = {}
        self._newer: dict[Hashable, tuple[Value, int]] = {}
        self._newer_bytes = 0
        _memos.add(self)

    def get(self, key: Hashable) -> Value | None:
        entry = self._newer.get(key)
        if entry is not None:
            return entry[0]
        entry = self._older.pop(key, None)
        if entry is None:
            return None
        self.put(key, *entry)
        return entry[0]

    def put(self, key: Hashable, value: Value, size_bytes: int) -> None:
        if size_bytes > self._generation_bytes:
            return
        if self._newer_bytes + size_bytes > self._generation_bytes:
            self.age()
        self._newer[key] = (value, size_bytes)
        self._newer_bytes += size_bytes

    def age(self) -> None:
        self._older = self._newer
        self._newer = {}
        self._newer_bytes = 0
