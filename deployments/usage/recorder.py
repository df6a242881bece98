"""The recorder writes a record of each request to the store, in batches. No request waits for it."""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from deployments.store import retention, usage
from deployments.store.store import Store
from deployments.store.usage import UsageBatch
from deployments.usage import spool
from deployments.util.log import logger
from deployments.util.tasks import spawn, supervise
from gateway.config.live import UsageConfig
from gateway.errors import GatewayError
from gateway.usage.records import Sums, UsageRecord

_PERIOD_S = 0.5
WRITTEN_WITHIN_S = _PERIOD_S + 0.2  # unless the store is slow
_URGENT_PERIOD_S = 0.02
_RETRY_S = 1
_FLUSH_S = 3
_EXPIRY_PERIOD_S = 60
_BATCH_RECORDS = 2000
_MAX_RECORDS = 100_000
_MAX_TURNS = 5000  # A long conversation's hashes take far more memory than its record.


class Recorder:
    """Each ingress replica has one recorder. Its length is the number of records that wait to be written."""

    def __init__(self, store: Callable[[], Store | None]) -> None:
        self.store = store
        self.ttl_s = 0.0
        self._has_own_ttl = False
        self.writing = asyncio.Lock()
        self.is_in_doubt = False  # whether the store may have a batch that still waits here, as after a failed write

        self._id = uuid.uuid4().hex
        self._batch_numbers = itertools.count()
        self._batches: deque[UsageBatch] = deque()
        # New records go in this batch until its first write begins. A repeated write must not differ from the first.
        self._open_batch: UsageBatch | None = None
        self._record_count = 0
        self._is_dropping = False

        self._spool_folder: Path | None = None
        self._spooled: set[tuple[str, int]] = set()  # the writer and number of each batch that has a file there

        self._is_urgent = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        self._expiring: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return self._record_count

    def configure(self, config: UsageConfig) -> None:
        self.ttl_s = config.ttl_s
        self._has_own_ttl = "ttl_s" in config.model_fields_set
        if self._expiring:
            self._expiring.cancel()
        self._expiring = supervise(self._expire(), "the expiry of usage records")

        store = self.store()
        if store is None:
            return
        folder = spool.folder_for(store.config.url)
        if folder != self._spool_folder:
            self._spool_folder = folder
            for batch in spool.load(folder):
                self._adopt(batch)

    async def stop(self) -> None:
        await self.save()
        for task in (self._writer, self._expiring):
            if task:
                task.cancel()

    def add(self, record: UsageRecord, is_urgent: bool) -> None:
        """Queue a record. An urgent one is written at once, since other ingress replicas need it for a budget."""
        is_full = self._record_count >= _MAX_RECORDS
        if self._record_count >= _MAX_TURNS:
            record.turn = None
        batch = self._open_batch
        if batch is None or (len(batch.records) >= _BATCH_RECORDS and not is_full):
            batch = self._start_batch()

        if is_full:
            if not self._is_dropping:
                message = "%d usage records wait for the store. Of further ones, only sums are kept."
                logger.error(message, self._record_count)
            self._is_dropping = True
            batch.sums[record.group._replace(user="")] += record.sums
        else:
            self._record_count += 1
            batch.records.append(record)
            batch.sums[record.group] += record.sums
        self._write_soon(is_urgent)

    def unwritten(self) -> defaultdict[str, defaultdict[str, Sums]]:
        """Return the sums of all that waits here, by the id of a key or a team, and by day."""
        found: defaultdict[str, defaultdict[str, Sums]] = defaultdict(lambda: defaultdict(Sums))
        for batch in self._batches:
            for group, sums in batch.sums.items():
                for payer in group.payers:
                    found[payer][group.day] += sums
        return found

    async def flush(self) -> bool:
        """Write all records so far. Return False if the store has failed or is too slow."""
        if not self._batches:
            return True
        writing = spawn(self._write(), detached=True)
        await asyncio.wait([writing], timeout=_FLUSH_S)
        return writing.done() and not self.is_in_doubt

    async def save(self) -> None:
        """Write all records so far to the store, or else to a file, since this process is about to end."""
        await self.flush()
        if not self._batches or self._spool_folder is None:
            return

        self._open_batch = None
        unsaved = [batch for batch in self._batches if _identity(batch) not in self._spooled]
        try:
            await asyncio.to_thread(spool.save, self._spool_folder, unsaved)
        except OSError as error:
            message = "The usage of %d requests is lost: the store is down, and %s."
            logger.error(message, self._record_count, error.strerror)
            return
        self._spooled.update(map(_identity, unsaved))
        if unsaved:
            logger.warning("The store is down, so the latest usage waits in %s.", self._spool_folder)

    def _start_batch(self) -> UsageBatch:
        batch = UsageBatch(self._id, next(self._batch_numbers))
        self._batches.append(batch)
        self._open_batch = batch
        return batch

    def _adopt(self, batch: UsageBatch) -> None:
        """Queue a batch that an earlier ingress has left in the spool."""
        self._batches.append(batch)
        self._spooled.add(_identity(batch))
        self._record_count += len(batch.records)
        self.is_in_doubt = True
        self._write_soon(is_urgent=True)

    def _write_soon(self, is_urgent: bool) -> None:
        if is_urgent:
            self._is_urgent.set()
        if self._writer is None:
            self._writer = supervise(self._write_until_none_is_left(), "the writer of usage records")

    async def _write_until_none_is_left(self) -> None:
        while self._batches:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_S):
                    await self._is_urgent.wait()
            self._is_urgent.clear()
            await self._write()
            pause_s = _RETRY_S if self.is_in_doubt else _URGENT_PERIOD_S
            await asyncio.sleep(pause_s)
        self._writer = None

    async def _write(self) -> None:
        """Write the batches that wait now, in their order, and stop at the first that fails."""
        async with self.writing:
            for batch in list(self._batches):
                if batch is self._open_batch:
                    self._open_batch = None
                store = self.store()
                try:
                    if store:
                        await store.write(partial(usage.write, batch=batch))
                except GatewayError:
                    self.is_in_doubt = True
                    return
                self._forget_oldest_batch()

    def _forget_oldest_batch(self) -> None:
        batch = self._batches.popleft()
        self._record_count -= len(batch.records)
        self.is_in_doubt = False
        self._is_dropping = False
        if self._spool_folder and _identity(batch) in self._spooled:
            with suppress(OSError):  # a file that stays does no harm, since writing it again counts nothing
                spool.discard(self._spool_folder, batch)

    async def _expire(self) -> None:
        while True:
            with suppress(GatewayError):
                await self._delete_expired()
            await asyncio.sleep(_EXPIRY_PERIOD_S)

    async def _delete_expired(self) -> None:
        agree_on_ttl = partial(retention.usage_ttl_s, own_ttl_s=self.ttl_s, is_set=self._has_own_ttl)
        while store := self.store():
            moment = time.time() - await store.write(agree_on_ttl, for_worker=True)
            has_more = await store.write(partial(usage.delete_older_than, moment=moment), for_worker=True)
            if not has_more:
                return
            await asyncio.sleep(_URGENT_PERIOD_S)


def _identity(batch: UsageBatch) -> tuple[str, int]:
    return batch.writer, batch.number
