"""The `CaptureWriter` stores captures in the background. It drops those that it cannot store soon, and says so."""

import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from deployments.store import captures
from deployments.store.captures import Packed
from deployments.store.current import CurrentStore
from deployments.store.store import Store
from deployments.util.log import logger
from deployments.util.tasks import spawn, supervise
from gateway.captures.drafts import Draft
from gateway.config.live import CapturesConfig
from gateway.errors import GatewayError
from gateway.usage.outcome import RequestOutcome

_MOST_WAITING_BYTES = 256 << 20
_DRAFT_BYTES = 8 << 10  # besides its text
_TRANSACTION_BYTES = 1 << 20  # since SQLite's other writers wait for each
_PERIOD_S = 0.25
_FLUSH_S = 3
_EXPIRY_PERIOD_S = 60
_WARNED_S = 3600
_SLOW = "the store is too slow"


class _Waiting(NamedTuple):
    draft: Draft
    outcome: RequestOutcome
    ended_at: float  # in Unix seconds
    size: int


class CaptureWriter:
    def __init__(self, store: CurrentStore) -> None:
        self._store = store
        self._config = CapturesConfig()
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes = 0
        # It has a thread of its own, so that no request's tokenizing waits behind it.
        self._thread = ThreadPoolExecutor(1, "captures")
        self._is_urgent = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        self._expiring: asyncio.Task[None] | None = None

        self._dropped = 0
        self._dropped_at = -float("inf")
        self._why_dropped = ""
        self._full_at = -float("inf")

    def configure(self, config: CapturesConfig) -> None:
        self._config = config
        if self._expiring:
            self._expiring.cancel()
        # Each capture has its own expiry. Only a time that the operator has set shortens that.
        if "ttl_s" in config.model_fields_set:
            self._expiring = supervise(self._expire(config.ttl_s), "the expiry of captures")

    async def stop(self) -> None:
        await self.flush()
        if self._waiting:
            self._drop(len(self._waiting), "the ingress has stopped")
        for task in (self._writer, self._expiring):
            if task:
                task.cancel()

    @property
    def warning(self) -> str | None:
        now = time.monotonic()
        if now - self._dropped_at < _WARNED_S:
            return f"Captures have been dropped, {self._dropped} in all. The latest cause: {self._why_dropped}."
        if now - self._full_at < _WARNED_S:
            return "Captures have reached `captures.max_bytes`, so the oldest are dropped before they expire."
        return None

    def add(self, draft: Draft, outcome: RequestOutcome) -> None:
        size = draft.size + _DRAFT_BYTES
        if self._waiting and self._waiting_bytes + size > _MOST_WAITING_BYTES:
            self._drop(1, _SLOW)
            return
        self._waiting.append(_Waiting(draft, outcome, time.time(), size))
        self._waiting_bytes += size
        if self._writer is None:
            self._writer = spawn(self._write_all(), detached=True)

    async def flush(self) -> None:
        """Wait a while for the captures so far to be stored."""
        if self._writer:
            self._is_urgent.set()
            await asyncio.wait([self._writer], timeout=_FLUSH_S)

    async def _write_all(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_S):
                    await self._is_urgent.wait()
            self._is_urgent.clear()
            while self._waiting:
                await self._write(self._take_some())
        finally:
            self._writer = None

    def _take_some(self) -> list[_Waiting]:
        taken = []
        room_bytes = _TRANSACTION_BYTES
        while self._waiting and room_bytes > 0:
            waiting = self._waiting.popleft()
            taken.append(waiting)
            self._waiting_bytes -= waiting.size
            room_bytes -= waiting.size
        return taken

    async def _write(self, taken: list[_Waiting]) -> None:
        store = self._store.get()
        if store is None or self._store.is_disk_nearly_full:  # what room is left is for responses and usage
            self._drop(len(taken), "the store's disk is nearly full" if store else "there is no store")
            return
        made = await asyncio.get_running_loop().run_in_executor(self._thread, _packed, taken)
        if len(made) < len(taken):
            self._drop(len(taken) - len(made), "raygate cannot read a relayed request or its reply")
        fitting = [capture for capture in made if capture.columns["size"] <= self._config.max_bytes]
        if len(fitting) < len(made):
            self._drop(len(made) - len(fitting), "one is larger than `captures.max_bytes`")
        if not fitting:
            return

        try:
            await store.write(partial(captures.add, added=fitting, config=self._config), for_worker=True)
        except GatewayError:
            self._drop(len(fitting), "the store is down" if store.why_down else _SLOW)
            return
        with suppress(GatewayError):
            await self._keep_within_cap(store)

    async def _keep_within_cap(self, store: Store) -> None:
        while await store.write(partial(captures.delete_beyond, max_bytes=self._config.max_bytes), for_worker=True):
            self._full_at = time.monotonic()

    def _drop(self, count: int, why: str) -> None:
        now = time.monotonic()
        if why != self._why_dropped or now - self._dropped_at > _EXPIRY_PERIOD_S:
            logger.warning("Captures are being dropped, since %s.", why)
        self._dropped += count
        self._dropped_at = now
        self._why_dropped = why

    async def _expire(self, ttl_s: float) -> None:
        while True:
            with suppress(GatewayError):
                await self._delete_older_than(time.time() - ttl_s)
            await asyncio.sleep(_EXPIRY_PERIOD_S)

    async def _delete_older_than(self, moment: float) -> None:
        while store := self._store.get():
            has_more = await store.write(partial(captures.delete_older_than, moment=moment), for_worker=True)
            if not has_more:
                return


def _packed(taken: list[_Waiting]) -> list[Packed]:
    made = []
    for waiting in taken:
        try:
            made.append(captures.packed(waiting.draft.capture(waiting.outcome, waiting.ended_at)))
        except GatewayError:  # an upstream may take what raygate's own reader does not
            continue
        except Exception as error:  # whose message may quote the prompt
            logger.error("Making a capture has raised %s.", type(error).__name__)
    return made
