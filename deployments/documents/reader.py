"""Each ingress has one `PdfReader`, which remembers what it has read, since a conversation resends its files."""

import asyncio
import hashlib
from typing import NamedTuple

import msgspec
from cachetools import TTLCache

from deployments.util.sandbox import MEMORY_BYTES, OverLimit
from deployments.util.sandbox_queue import SandboxQueue
from gateway.config.live import Limits
from gateway.documents.pages import Pdf

_REMEMBERED_BYTES = 256 << 20
_REMEMBERED_S = 3600  # since its last use
_ENTRY_BYTES = 1 << 10

Reading = Pdf | str  # or why it cannot be read


class Wanted(NamedTuple):
    """This says what is needed of a PDF beside its text."""

    most_pictures: int
    most_figures: int
    bare_copy: bool


_Name = tuple[str, bytes, Wanted, int, float]


class PdfReader:
    def __init__(self) -> None:
        self._sandbox = SandboxQueue("deployments.documents.worker")
        self._known: TTLCache[_Name, Reading] = TTLCache(_REMEMBERED_BYTES, _REMEMBERED_S, getsizeof=size_of)
        self._running: dict[_Name, asyncio.Task[Reading]] = {}

    async def read(self, data: bytes, key_id: str, limits: Limits, wanted: Wanted) -> Reading:
        """Keys share no results, or the speed of a reply would tell one what another has sent."""
        digest = await asyncio.to_thread(hashlib.sha256, data)
        name = (key_id, digest.digest(), wanted, limits.pdf_pages, limits.pdf_s)
        known = self._known.get(name)
        if isinstance(known, Pdf):  # a failure may have a passing cause, so it is left to expire
            self._known[name] = known
        if known is not None:
            return known
        if name not in self._running:
            self._running[name] = asyncio.create_task(self._parse(name, data))
        return await asyncio.shield(self._running[name])

    async def _parse(self, name: _Name, data: bytes) -> Reading:
        key_id, _, wanted, most_pages, limit_s = name
        reading: Reading
        try:
            answer = await self._sandbox.run(key_id, limit_s, data, most_pages, *wanted)
            reading = msgspec.convert(answer, Reading)
        except OverLimit:
            reading = (
                f"the PDF is damaged, or reading it takes over {MEMORY_BYTES >> 30} GiB of memory "
                f"or the {limit_s:g} s of the gateway's `limits.pdf_s`"
            )
        finally:
            del self._running[name]
        if size_of(reading) <= _REMEMBERED_BYTES:
            self._known[name] = reading
        return reading


def size_of(reading: Reading) -> int:
    if isinstance(reading, str):
        return _ENTRY_BYTES
    files = [*reading.pictures.values(), reading.bare_copy]
    return _ENTRY_BYTES + sum(len(page.text) for page in reading.pages) + sum(map(len, files))
