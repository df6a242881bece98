"""The routes, the handle and `raygate usage` get their usage reports here."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from deployments.store import usage
from deployments.store.current import needed_for_route
from deployments.usage.recorder import Recorder
from gateway.access.keys import Key
from gateway.access.teams import Team
from gateway.results import UsageReport
from gateway.usage.budgets import Budget
from gateway.usage.query import Query


class _Budgeted(NamedTuple):
    key: str | None
    team: str | None
    budget: Budget


class Reports:
    """This makes one report at a time, so that reports cannot take all of the store's threads."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._turn = asyncio.Lock()

    async def report(
        self, given: Mapping[str, Any], holders: Iterable[Key | Team], only: Key | None = None
    ) -> UsageReport:
        """Return the report that `given` asks for, with the holders' budgets. It covers all keys or `only` one.

        The holders may be very many, so they are gone through in a thread.
        """
        now = time.time()
        query = Query.read(given, now).with_records_from(now - self._recorder.ttl_s)
        if only:
            query = query._replace(key=only.id)

        store = needed_for_route(self._recorder.store(), "Usage is")
        async with self._turn:
            budgets = await asyncio.to_thread(_budgets_among, holders, query.team)
            is_complete = await self._recorder.flush()
            rows = await store.read(partial(usage.report, query=query))
            spent = await store.read(partial(usage.recent_days, keys=budgets.keys(), now=now))
        uses = await asyncio.to_thread(
            lambda: [budget.use(key, team, spent[id], now) for id, (key, team, budget) in budgets.items()]
        )
        return UsageReport(
            by=list(query.by),
            since=query.since or None,
            until=query.end,
            rows=rows,
            budgets=uses,
            incomplete=not is_complete,
        )


def _budgets_among(holders: Iterable[Key | Team], team: str | None) -> dict[str, _Budgeted]:
    """Return the budgets by their holders' ids. With a `team`, return only its own and those of its keys."""
    budgets = {}
    for holder in holders:
        if holder.budget is None:
            continue
        if isinstance(holder, Team):
            budgeted = _Budgeted(None, holder.name, holder.budget)
        else:
            budgeted = _Budgeted(holder.name, holder.team, holder.budget)
        if team in (None, budgeted.team):
            budgets[holder.id] = budgeted
    return budgets
