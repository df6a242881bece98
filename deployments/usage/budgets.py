"""Keeps keys to their budgets. What a key has spent is the store's sum, plus what this ingress has not yet written."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

from deployments.store import usage
from deployments.usage.recorder import Recorder
from deployments.util.tasks import spawn
from gateway.access.keys import Key
from gateway.errors import GatewayError
from gateway.results import BudgetUse
from gateway.usage.budgets import refusal_for
from gateway.usage.records import Sums, UsageRecord

# A request waits this long for the store. It then goes by what is known, and if nothing is, it waits longer.
_WAIT_S, _FIRST_WAIT_S = 0.25, 2


class Budgets:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._spent: defaultdict[str, defaultdict[str, Sums]] = defaultdict(lambda: defaultdict(Sums))
        self._known: set[str] = set()
        self._wanted: set[str] = set()
        self._next_read: asyncio.Task[None] | None = None  # shared by all who ask before it has begun
        self._is_slow = False

    def add(self, record: UsageRecord) -> None:
        self._spent[record.group.key][record.group.day] += record.sums

    async def admit(self, key: Key) -> None:
        for use in await self.uses([key]):
            if refusal := refusal_for(use, time.time()):
                raise refusal

    async def uses(self, keys: list[Key]) -> list[BudgetUse]:
        """Of those that have a budget."""
        if names := {key.name for key in keys if key.budget}:
            read = self.read_soon(names)
            if not self._is_slow:
                await asyncio.wait([read], timeout=_WAIT_S if names <= self._known else _FIRST_WAIT_S)
                self._is_slow = self._is_slow or not read.done()
        return [key.budget.use(key.name, self._spent[key.name], time.time()) for key in keys if key.budget]

    def read_soon(self, names: set[str]) -> asyncio.Task[None]:
        self._wanted |= names
        self._next_read = self._next_read or spawn(self._read(), detached=True)
        return self._next_read

    async def _read(self) -> None:
        async with self._recorder.writing:  # so that no record is counted twice
            names, self._wanted, self._next_read = self._wanted, set(), None
            store = self._recorder.store()
            if store is None or store.has_just_failed or self._recorder.is_in_doubt:
                return
            with suppress(GatewayError):
                stored = await store.read(partial(usage.recent_days, keys=names, now=time.time()))
                unwritten = self._recorder.unwritten()
                for name, days in stored.items():
                    for day, sums in unwritten[name].items():
                        days[day] += sums
                self._spent.update(stored)
                self._known, self._is_slow = self._known | names, False
