"""One ingress at a time does a piece of stored work. It holds a lease, and each of its writes renews that."""

import asyncio
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection

from deployments.store import objects, receipts
from deployments.store.objects import LEASE_S, Object
from deployments.store.store import Store, until_store_answers
from deployments.util.tasks import spawn
from gateway.errors import GatewayError

Result = TypeVar("Result")

_RENEWAL_S = 1  # which is also how soon a worker learns that it was cancelled
_RELEASE_WAIT_S = 2
_STALL_S = 0.5
_STALLED_POLL_S = 0.05
# New work has this lease until its first write. If its client was told of a failure, it is deleted within this time.
_FIRST_LEASE_S = 600
_FIRST_WRITE_WAIT_S = 2


class LeaseLost(Exception):
    """The work has been ended or deleted, or another ingress has taken it."""


class Lapsed(Exception):
    """The work has stopped because its lease could not be renewed in time, so another ingress may have taken it."""


class NotHere(Exception):
    """The work needs a model or a key that this gateway lacks, so it is left for another."""


class Lease:
    """A lease is a worker's claim on one object. Its reads and writes wait for a store that is down."""

    def __init__(self, store: Store, held: Object, is_first: bool = False) -> None:
        self.store = store
        self.held = held  # as of the last write
        self.may_hand_over = True  # another ingress could go on with it
        self.worker = held.worker or ""
        self.inquiries: list[asyncio.Task[None]] = []  # into writes that may have committed

        self._written_at = time.monotonic()
        self._writing = asyncio.Lock()  # so that no renewal can take the worker's own last write for a loss
        self._writing_since = 0.0
        self._has_usual_term = asyncio.Event()
        if not is_first:
            self._has_usual_term.set()

    @classmethod
    async def create(
        cls, store: Store, new: Object, create: Callable[[Connection], None], undo: Callable[[Connection], None]
    ) -> "Lease":
        """Run `create`, which stores the object `new`, and lease that. If this raises, the work never runs."""

        def create_and_lease(connection: Connection) -> Object:
            create(connection)
            return objects.lease_new(connection, new.id, uuid.uuid4().hex, _FIRST_LEASE_S)

        held = await store.write_once(create_and_lease, lambda connection, _: undo(connection))
        return cls(store, held, is_first=True)

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() - self._written_at > LEASE_S

    async def read(self, work: Callable[[Connection], Result]) -> Result:
        return await until_store_answers(lambda: self.store.read(work, for_worker=True))

    async def write(self, work: Callable[[Connection], object] = lambda _: None, receipt: str | None = None) -> None:
        """Renew the lease and run `work`, or raise `LeaseLost`.

        With a `receipt`, it runs once, and `LeaseLost` means that it has not run. Without, it must be safe to repeat.
        """

        def fenced(connection: Connection) -> Object | None:
            held = objects.renew(connection, self.held.id, self.worker)
            if held is None:
                has_run = receipt is not None and receipts.was_taken(connection, receipt)
                return self.held if has_run else None
            if receipt is None or receipts.take(connection, receipt):
                work(connection)
            return held

        async with self._writing:
            self._writing_since = time.monotonic()
            held = await until_store_answers(lambda: self.store.write(fenced, for_worker=True))
        if held is None:
            raise LeaseLost
        self.held = held
        self._written_at = time.monotonic()
        self._has_usual_term.set()

    def end(self, connection: Connection, **values: Any) -> None:
        """Mark the work as done. Call this inside a write."""
        objects.update(connection, self.held.id, worker=None, leased_until=None, **values)

    async def release(self) -> None:
        """Let another ingress take the work at once."""
        with suppress(LeaseLost, TimeoutError):
            async with asyncio.timeout(_RELEASE_WAIT_S):
                await self.write(partial(objects.release, id=self.held.id))

    async def keep_renewing(self) -> None:
        while True:
            is_due = time.monotonic() - self._written_at > _RENEWAL_S / 2 or not self._has_usual_term.is_set()
            if is_due and not self._writing.locked():
                await self.write()
            await asyncio.sleep(_RENEWAL_S)

    async def until_others_could_take_over(self) -> None:
        """Wait for the first write of new work. Tell its client only then, in case this ingress is lost next."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_WRITE_WAIT_S):
                await self._has_usual_term.wait()

    async def until_store_keeps_up(self) -> None:
        """Wait while a write is stuck. Whatever began now might be done again by another ingress."""
        while self._writing.locked() and time.monotonic() - self._writing_since > _STALL_S:  # noqa: ASYNC110
            await asyncio.sleep(_STALLED_POLL_S)

    def inquire(self, receipt_ids: Collection[str], then: Callable[[bool], None]) -> None:
        """Tell `then` whether one of these receipts was taken, once the store answers. This outlives the lease."""
        self.inquiries.append(spawn(self._inquire(receipt_ids, then), detached=True))

    async def _inquire(self, receipt_ids: Collection[str], then: Callable[[bool], None]) -> None:
        def ask(connection: Connection) -> bool:
            return any(receipts.was_taken(connection, id) for id in receipt_ids)

        was_taken = False
        try:
            with suppress(GatewayError, TimeoutError):
                async with asyncio.timeout(receipts.KEPT_S):
                    was_taken = await until_store_answers(lambda: self.store.write(ask, for_worker=True))
        finally:
            then(was_taken)
