"""`Store` offers the database to an event loop, which must not wait on it."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from deployments.store import receipts, records
from deployments.store.database import Database, NewerFormat, delete_some_expired
from deployments.store.deadlines import Deadlines
from deployments.store.failures import Failure, cause_in, failure_of
from deployments.store.receipts import Once
from deployments.store.records import ANY_SIZE, DamagedRecord, Packed
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.keys import PYTHON, Key
from gateway.config.live import StoreConfig
from gateway.errors import Blame, GatewayError, Retry, internal
from gateway.protocols.responses.stored import Record

Result = TypeVar("Result")
Work = Callable[[Connection], Result]

STORE_UNAVAILABLE = "store_unavailable"
_DEADLINES = Deadlines()
_SHUN_S = 2
_RETRY_S = 0.5
_LOCKED_PAUSE_S = 0.1
_READING_THREADS = 3
_WRITING_THREADS = 4
_WORKERS_THREADS = 2


class _Unavailable(GatewayError):
    """The store has failed a call, which may succeed later."""

    def __init__(self, message: str, failure: Failure) -> None:
        super().__init__(message, 503, STORE_UNAVAILABLE, retry_after_s=1, blame=Blame.GATEWAY, retry=Retry.LATER)
        self.failure = failure


class _Abandoned(Exception):
    """Nobody waits for the transaction any more, so it is rolled back."""


class Store:
    """A store runs each call in a thread, and raises a 503 if the database fails."""

    def __init__(self, config: StoreConfig, deadlines: Deadlines = _DEADLINES) -> None:
        self.config = config
        self._deadlines = deadlines
        connections = _READING_THREADS + _WRITING_THREADS + _WORKERS_THREADS
        self._database = Database(config.url, config.has_own_ttl, deadlines, connections)
        self.is_local = self._database.is_local
        self.file = self._database.file
        # The store has its own threads, so that a database that hangs cannot take those that tokenize.
        # No read waits behind writes that wait for a lock, and no live request waits behind a batch.
        self._reading_threads: Executor = ThreadPoolExecutor(_READING_THREADS, "store-read")
        self._writing_threads: Executor = ThreadPoolExecutor(_WRITING_THREADS, "store-write")
        self._workers_threads: Executor = ThreadPoolExecutor(_WORKERS_THREADS, "store-work")

        self.problem: str | None = None  # why the last call failed, if it did
        self._failed_at = 0.0
        self._open_calls = 0
        self._why_not_writable: str | None = None  # reads do not notice this, as with a full disk
        self._damaged: set[str] = set()  # the ids of records that could not be read

    @property
    def has_just_failed(self) -> bool:
        """Tell whether a call that can be left out should be. One that is under way will show if the store is back."""
        if self.problem is None:
            return False
        return self._open_calls > 0 or time.monotonic() - self._failed_at < _SHUN_S

    @property
    def why_down(self) -> str | None:
        return self.problem or self._why_not_writable

    @property
    def state(self) -> str:
        if self.why_down:
            return "down"
        if self._damaged:
            return "damaged"
        return "ok"

    async def read(self, work: Work[Result], for_worker: bool = False) -> Result:
        threads = self._workers_threads if for_worker else self._reading_threads
        return await self._run(partial(self._database.read, work), threads)

    async def write(self, work: Work[Result], for_worker: bool = False) -> Result:
        """Run `work` in one transaction. If this raises, it has committed only if its commit had been sent by then."""
        is_abandoned = threading.Event()

        def unless_abandoned(connection: Connection) -> Result:
            result = work(connection)
            if is_abandoned.is_set():
                raise _Abandoned
            return result

        threads = self._workers_threads if for_worker else self._writing_threads
        try:
            return await self._run(partial(self._database.write, unless_abandoned), threads)
        finally:
            is_abandoned.set()

    async def write_once(self, work: Work[Result], undo: Callable[[Connection, Result], object]) -> Result:
        """Run a write that a client would repeat after an error, and that must not take effect twice.

        If this raises and the write turns out to have committed, `undo` is given its result once the store answers.
        """
        once = Once(work, undo)
        try:
            return await self._write_until_certain(once)
        except (GatewayError, asyncio.CancelledError):
            if once.may_have_committed:
                spawn(self._take_back(once), detached=True)
            raise

    async def put(
        self,
        record: Record,
        also: Work[Any] = lambda _: None,
        undo_also: Callable[[Connection, Any], object] = lambda *_: None,
    ) -> bool:
        """Store a record once, and run `also` in the same transaction. Return whether the record is kept."""
        packed = await asyncio.to_thread(Packed, record)

        def put(connection: Connection) -> tuple[Any, records.Stored]:
            return also(connection), records.put(connection, packed, self.config.ttl_s)

        def undo(connection: Connection, results: tuple[Any, records.Stored]) -> None:
            result_of_also, stored = results
            undo_also(connection, result_of_also)
            if stored is records.Stored.NOW:
                records.delete(connection, record.response["id"])

        try:
            _, stored = await self.write_once(put, undo)
        except _Unavailable as error:
            if error.failure is Failure.BROKEN:
                self._why_not_writable = self.problem
            raise
        self._why_not_writable = None
        return stored is not records.Stored.NEVER

    async def get(
        self, ids: Collection[str], items: Collection[str] = (), body_bytes: int = ANY_SIZE, key: Key = PYTHON
    ) -> dict[str, Record]:
        try:
            return await self.read(partial(records.get, ids=ids, item_ids=items, body_bytes=body_bytes, key=key))
        except DamagedRecord as error:
            logger.error(error.message)
            self._damaged.add(error.id)
            raise

    async def delete(self, id: str) -> bool:
        is_deleted = await self.write(partial(records.delete, id=id))
        self._damaged.discard(id)
        return is_deleted

    async def delete_expired(self) -> None:
        while await self.write(delete_some_expired, for_worker=True):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def close_idle_connections(self) -> None:
        self._database.close_idle_connections()

    async def _write_until_certain(self, once: Once[Result]) -> Result:
        try:
            return await self.write(once.run)
        except _Unavailable as error:
            if error.failure is not Failure.SILENT:
                once.may_have_committed = False
            if not once.may_have_committed:
                raise
            with suppress(TimeoutError):
                async with asyncio.timeout(self._deadlines.doubt_s):
                    return await until_store_answers(lambda: self.write(once.run))
            raise

    async def _take_back(self, once: Once[Result]) -> None:
        with suppress(GatewayError, TimeoutError):
            async with asyncio.timeout(receipts.KEPT_S):
                await until_store_answers(lambda: self.write(once.take_back))

    async def _run(self, transaction: Callable[[], Result], threads: Executor) -> Result:
        self._open_calls += 1
        try:
            result = await self._until_not_locked(transaction, threads)
        except (SQLAlchemyError, OSError, NewerFormat) as error:
            raise self._judge(error) from None
        finally:
            self._open_calls -= 1

        if self.problem:
            logger.info("The store is up again.")
            self.problem = None
        return result

    async def _until_not_locked(self, transaction: Callable[[], Result], threads: Executor) -> Result:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._deadlines.call_s
        # A try begins only if it has the time to fail by itself, since running out of time counts as an outage.
        last_try_at = deadline - 4 * self._deadlines.lock_s
        async with asyncio.timeout_at(deadline):
            while True:
                try:
                    return await loop.run_in_executor(threads, transaction)
                except SQLAlchemyError as error:
                    if failure_of(error) is not Failure.LOCKED or loop.time() > last_try_at:
                        raise
                await asyncio.sleep(_LOCKED_PAUSE_S)

    def _judge(self, error: Exception) -> GatewayError:
        """Note an outage if the error shows one, and return the error for the caller."""
        failure = failure_of(error)
        cause = cause_in(error)
        if failure is Failure.REFUSED:
            logger.error("The store has refused a statement: %s", cause)
            return internal()
        if failure in (Failure.LOCKED, Failure.SLOW):
            logger.warning("The store has not finished a call in time: %s", cause)
            return _Unavailable("The response store is too busy to answer this.", failure)

        if cause != self.problem:
            logger.error("The store is down: %s", cause)
        self.problem = cause
        self._failed_at = time.monotonic()
        if isinstance(error, NewerFormat):
            return _Unavailable(f"The response store is down. It is left untouched: {error}.", failure)
        return _Unavailable("The response store is down. The gateway's log has the cause.", failure)


async def until_store_answers(call: Callable[[], Awaitable[Result]]) -> Result:
    while True:
        try:
            return await call()
        except GatewayError as error:
            if error.code != STORE_UNAVAILABLE:
                raise
        await asyncio.sleep(_RETRY_S)
