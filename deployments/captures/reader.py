"""The `CaptureReader` exports captures as JSON Lines, for `/v1/captures` and `raygate captures`."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from msgspec import json

from deployments.captures.writer import CaptureWriter
from deployments.store import captures
from deployments.store.current import CurrentStore
from gateway.captures.export import Form, lines_of
from gateway.captures.query import CaptureFilter


class Page(NamedTuple):
    lines: bytes
    next: int | None  # what the next page comes after, unless this is the last


class CaptureReader:
    def __init__(self, store: CurrentStore, writer: CaptureWriter) -> None:
        self._store = store
        self._writer = writer
        self._turn = asyncio.Lock()  # so that exports cannot take all of the store's threads

    async def page(self, given: Mapping[str, Any], after: int = 0, key_id: str | None = None) -> Page:
        """Return the lines that follow a position. With `key_id`, they are only that key's."""
        wanted = CaptureFilter.of(given, time.time())
        store = self._store.for_route("Captures are")
        if not after:
            await self._writer.flush()
        async with self._turn:
            found = await store.read(partial(captures.page, wanted=wanted, key_id=key_id, after=after))
            lines = await asyncio.to_thread(_lines, found.values(), wanted.only)
        return Page(lines, max(found, default=None))

    async def export(self, given: Mapping[str, Any], key_id: str | None) -> AsyncIterator[bytes]:
        """Return all lines. A mistake in `given` raises here, before any line has gone out."""
        first = await self.page(given, 0, key_id)

        async def pieces(page: Page) -> AsyncIterator[bytes]:
            while page.next is not None:
                yield page.lines
                page = await self.page(given, page.next, key_id)

        return pieces(first)


def _lines(stored: Iterable[bytes], form: Form) -> bytes:
    return b"".join(json.encode(line) + b"\n" for data in stored for line in lines_of(captures.unpacked(data), form))
