"""Writes a record of each request to the store, in batches. No request waits for it."""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import astuple

from deployments.ingress.request import RequestState
from deployments.store import usage
from deployments.store.store import Store
from deployments.store.usage import Batch
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.errors import GatewayError
from gateway.events import Usage
from gateway.usage.days import day_of
from gateway.usage.records import Group, Sums, UsageRecord, printable

_PERIOD_S, _URGENT_PERIOD_S, _RETRY_S = 0.5, 0.02, 1
_BATCH_RECORDS, _MAX_RECORDS = 2000, 100_000
_FLUSH_S = 3
_EXPIRY_PERIOD_S = 60
_MOST_TOKENS = 2**32  # so that no upstream's claim can overflow a sum


def record_of(request: RequestState) -> UsageRecord:
    used = Usage(*(min(each, _MOST_TOKENS) for each in astuple(request.usage)))
    now, model = time.time(), request.model or ""
    cost = price.cost_of(used) if (price := request.config.price_of(model)) else 0.0
    tokens = used.prompt_tokens, used.cached_tokens, used.output_tokens, used.reasoning_tokens
    return UsageRecord(
        time=now,
        request_id=printable(request.id),
        group=Group(request.key.name, day_of(now), model, printable(request.user)),
        sums=Sums(1, int(request.has_failed), *tokens, cost),
        backend=request.backend if request.is_relayed else (request.destination and request.destination.replica) or "",
        estimated=request.is_estimate,
        first_token_s=request.since_arrival(request.first_token_at),
        total_s=time.monotonic() - request.began_at,
        outcome=request.outcome,
        status=request.status,
    )


class Recorder:
    def __init__(self, store: Callable[[], Store | None]) -> None:
        self.store = store
        self.ttl_s = 0.0
        self.writing = asyncio.Lock()
        self.is_in_doubt = False  # the last write failed, and yet the store may have it
        self._id, self._numbers = uuid.uuid4().hex, itertools.count()
        self._batches: deque[Batch] = deque()
        self._open: Batch | None = None  # the last one, until its first write
        self._records = 0
        self._dropped = 0
        self._is_urgent = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        self._expiring: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return self._records

    def configure(self, ttl_s: float) -> None:
        if self._expiring:
            self._expiring.cancel()
        self.ttl_s, self._expiring = ttl_s, spawn(self._expire(), detached=True)

    async def stop(self) -> None:
        await self.flush()
        for task in filter(None, (self._writer, self._expiring)):
            task.cancel()
        if self._records:
            logger.error("The usage of %d requests is lost, since the store is down.", self._records + self._dropped)

    def add(self, record: UsageRecord, is_urgent: bool) -> None:
        """An urgent one is written at once, since other ingress replicas need it for a budget."""
        is_full = self._records >= _MAX_RECORDS
        if self._open is None or (len(self._open.records) >= _BATCH_RECORDS and not is_full):
            self._batches.append(batch := Batch(self._id, next(self._numbers)))
            self._open = batch
        if is_full:
            if not self._dropped:
                logger.error("%d usage records wait for the store. Of further ones, only sums are kept.", self._records)
            self._dropped += 1
            self._open.sums[record.group._replace(user="")] += record.sums
        else:
            self._records += 1
            self._open.records.append(record)
            self._open.sums[record.group] += record.sums
        if is_urgent:
            self._is_urgent.set()
        self._writer = self._writer or spawn(self._write_until_none_is_left(), detached=True)

    def unwritten(self) -> defaultdict[str, defaultdict[str, Sums]]:
        """By key and day."""
        found: defaultdict[str, defaultdict[str, Sums]] = defaultdict(lambda: defaultdict(Sums))
        for batch in self._batches:
            for group, sums in batch.sums.items():
                found[group.key][group.day] += sums
        return found

    async def flush(self) -> bool:
        """Writes all records so far. False if the store has failed or is too slow."""
        if not self._batches:
            return True
        done, _ = await asyncio.wait([spawn(self._write(), detached=True)], timeout=_FLUSH_S)
        return bool(done) and not self.is_in_doubt

    async def _write_until_none_is_left(self) -> None:
        while self._batches:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_S):
                    await self._is_urgent.wait()
            self._is_urgent.clear()
            await self._write()
            await asyncio.sleep(_RETRY_S if self.is_in_doubt else _URGENT_PERIOD_S)
        self._writer = None

    async def _write(self) -> None:
        async with self.writing:
            for batch in [*self._batches]:
                if batch is self._open:
                    self._open = None
                try:
                    if store := self.store():
                        await store.write(partial(usage.write, batch=batch))
                except GatewayError:
                    self.is_in_doubt = True
                    return
                self._records -= len(self._batches.popleft().records)
                self.is_in_doubt, self._dropped = False, 0

    async def _expire(self) -> None:
        while True:
            delete = partial(usage.delete_older_than, moment=time.time() - self.ttl_s)
            with suppress(GatewayError):
                while store := self.store():
                    if not await store.write(delete, for_worker=True):
                        break
                    await asyncio.sleep(_URGENT_PERIOD_S)
            await asyncio.sleep(_EXPIRY_PERIOD_S)
