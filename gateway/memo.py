"""A memo keeps what was worked out for a conversation's messages, since its next turn sends them all again."""

import time
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

# A shorter list is not worth keeping, and most such conversations have no next turn.
FEWEST_ITEMS = 8
_GENERATION_S = 300
_BYTES_OF_CONTAINER = 250
_BYTES_OF_VALUE = 60


def parsed_bytes(encoded: bytes) -> int:
    """Return about how much memory this JSON takes together with the objects that are made of it."""
    containers = encoded.count(b"{") + encoded.count(b"[")
    return 2 * len(encoded) + _BYTES_OF_CONTAINER * containers + _BYTES_OF_VALUE * encoded.count(b",")


class Memo(Generic[Value]):
    """This cache has two generations, and drops the older one whole. An LRU would take longer than most work it saves.

    Several threads may use it at once. The worst that they can do to each other is to lose an entry.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._older: dict[Hashable, tuple[Value, int]] = {}
        self._newer: dict[Hashable, tuple[Value, int]] = {}
        self._newer_bytes = 0
        self._newer_since = time.monotonic()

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
        now = time.monotonic()
        is_full = self._newer_bytes + size_bytes > self._generation_bytes
        if is_full or now - self._newer_since > _GENERATION_S:
            self._older = self._newer
            self._newer = {}
            self._newer_bytes = 0
            self._newer_since = now
        self._newer[key] = (value, size_bytes)
        self._newer_bytes += size_bytes
