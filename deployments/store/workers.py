"""`Workers` runs one ingress's stored work, and takes up the work whose leases have run out."""

import asyncio
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from deployments.store import objects
from deployments.store.leases import Lapsed, Lease, LeaseLost, NotHere
from deployments.store.objects import LEASE_S
from deployments.store.store import Store
from deployments.util.log import logger
from deployments.util.tasks import spawn, supervise
from gateway.errors import GatewayError

Work = Coroutine[Any, Any, None]

_POLL_S = 1
_LEFT_FOR_OTHERS_S = 3
_INQUIRY_WAIT_S = 1


class _Running(NamedTuple):
    lease: Lease
    task: asyncio.Task[None]


class Workers:
    """Each ingress has one of these. Its length is the number of pieces of work that it has."""

    def __init__(self, store: Callable[[], Store | None]) -> None:
        self._store = store
        self._resumers: dict[str, Callable[[Lease], Work]] = {}  # by the kind of object
        self._running: dict[str, _Running] = {}
        self._left_until: dict[str, float] = {}  # work that this ingress could not do, by its id
        self._polling: asyncio.Task[None] | None = None
        self._has_handed_over = False
        self._troubled_at: float | None = None  # when the store last failed or stalled

    def __len__(self) -> int:
        return len(self._running)

    def register(self, kind: str, resume: Callable[[Lease], Work]) -> None:
        """Name the function that takes up abandoned work of this kind."""
        self._resumers[kind] = resume

    def start(self) -> None:
        if self._polling is None:
            self._polling = supervise(self._poll(), "the search for stored work")

    def run(self, lease: Lease, work: Work) -> None:
        running = _Running(lease, spawn(self._hold(lease, work), detached=True))
        self._running[lease.held.id] = running
        if self._has_handed_over:
            _give_up_soon(running, even_if_it_cannot_go_on=False)

    def hand_over(self) -> None:
        """Give up what another ingress can go on with, and from now on leave all new work in the store for others."""
        self._has_handed_over = True
        for running in self._running.values():
            _give_up_soon(running, even_if_it_cannot_go_on=False)

    async def finish(self) -> None:
        """Hand over, and wait for the work that no other ingress could go on with."""
        self.hand_over()
        while self._running:
            await asyncio.wait([running.task for running in self._running.values()])

    async def stop(self) -> None:
        self._has_handed_over = True
        if self._polling:
            self._polling.cancel()
        for running in self._running.values():
            _give_up_soon(running, even_if_it_cannot_go_on=True)
        tasks = [running.task for running in self._running.values()]
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _hold(self, lease: Lease, work: Work) -> None:
        try:
            await self._work_while_renewing(lease, work)
            if lease.inquiries:  # they settle bills, which a stopping ingress must still write
                await asyncio.wait(lease.inquiries, timeout=_INQUIRY_WAIT_S)
        finally:
            del self._running[lease.held.id]

    async def _work_while_renewing(self, lease: Lease, work: Work) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                renewing = group.create_task(lease.keep_renewing())
                await work
                renewing.cancel()
        except asyncio.CancelledError:
            await lease.release()
        except ExceptionGroup as errors:
            _, unexpected = errors.split(LeaseLost)
            if errors.subgroup(NotHere):
                self._left_until[lease.held.id] = time.monotonic() + _LEFT_FOR_OTHERS_S
                await lease.release()
            elif errors.subgroup(Lapsed):
                await lease.release()
            elif unexpected:
                logger.error("Work on a %s failed, and will be tried again.", lease.held.kind, exc_info=unexpected)

    async def _poll(self) -> None:
        # This goes on after a hand-over, since its reads also keep the store's state up to date.
        while True:
            store = self._store()
            if store:
                with suppress(GatewayError):
                    await self._take_up(store)
            await asyncio.sleep(_POLL_S)

    async def _take_up(self, store: Store) -> None:
        now = time.monotonic()
        self._left_until = {id: until for id, until in self._left_until.items() if until > now}
        for id in await self._abandoned(store):
            if self._has_handed_over or id in self._running or id in self._left_until:
                continue
            claim = partial(objects.claim, id=id, worker=uuid.uuid4().hex)
            held = await store.write(claim, for_worker=True)
            if held:
                lease = Lease(store, held)
                resume = self._resumers[held.kind]
                self.run(lease, resume(lease))

    async def _abandoned(self, store: Store) -> list[str]:
        """Return the work to take up.

        An outage of the store runs out every lease. So each holder then gets the time of a lease to renew its own,
        and to store the results that it has.
        """
        began_at = time.monotonic()
        is_after_outage = self._troubled_at is not None and began_at - self._troubled_at < LEASE_S
        try:
            ids = await store.read(partial(objects.abandoned, only_released=is_after_outage), for_worker=True)
        except GatewayError:
            self._troubled_at = time.monotonic()
            raise
        if time.monotonic() - began_at > LEASE_S / 2:
            self._troubled_at = time.monotonic()
            return []
        return ids


def _give_up_soon(running: _Running, even_if_it_cannot_go_on: bool) -> None:
    # Not at once: a task that is cancelled before its first step would keep its lease and its request.
    asyncio.get_running_loop().call_soon(_give_up, running, even_if_it_cannot_go_on)


def _give_up(running: _Running, even_if_it_cannot_go_on: bool) -> None:
    if running.task.cancelling():
        return
    if running.lease.may_hand_over or even_if_it_cannot_go_on:
        running.task.cancel()
