"""An ingress tells the scheduler which models its requests need.

Serve's own figures will not do. They come every ten seconds as averages, and do not tell a batch from a client.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from deployments.cluster.destination import Destination
from deployments.cluster.ray_internals import call_in_controller
from deployments.swapping.messages import Call, report_calls
from deployments.util.log import logger

_PERIOD_S = 1
_QUIET_PERIOD_S = 4
_SHORTEST_PERIOD_S = 0.05
_TIMEOUT_S = 10


class Demand:
    def __init__(self) -> None:
        self._calls: dict[object, tuple[str, Destination | None, bool]] = {}
        self._ended: set[Call] = set()  # since the last report
        self._reported: set[tuple[str, bool]] = set()  # each pool of the last report, and whether live
        self._has_news: asyncio.Event | None = None  # while reports are sent
        self._has_failed = False

    @contextmanager
    def call(self, pool: str, is_live: bool, to: Destination | None = None) -> Iterator[None]:
        """Count the block as a call that needs a replica of the pool."""
        ticket = object()
        self._calls[ticket] = (pool, to, is_live)
        if self._has_news and (pool, is_live) not in self._reported:
            self._has_news.set()
        try:
            yield
        finally:
            del self._calls[ticket]
            if self._has_news and to and to.replica:
                self._ended.add(Call(pool, to.replica, is_live))

    async def keep_reporting(self, ingress: str, has_models_that_give_way: Callable[[], bool]) -> None:
        while True:
            if not has_models_that_give_way():
                self._has_news = None
                await asyncio.sleep(_PERIOD_S)
                continue

            self._has_news = asyncio.Event()
            await self._report(ingress)
            await asyncio.sleep(_SHORTEST_PERIOD_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD_S if self._reported else _QUIET_PERIOD_S):
                    await self._has_news.wait()

    async def _report(self, ingress: str) -> None:
        calls = {Call(pool, to.replica if to else None, is_live) for pool, to, is_live in self._calls.values()}
        self._reported = {(call.pool, call.is_live) for call in calls}
        ended = self._ended
        self._ended = set()
        try:
            await asyncio.to_thread(call_in_controller, _TIMEOUT_S, report_calls, ingress, calls, ended)
        except Exception as error:
            if not self._has_failed:
                logger.warning("Models cannot give way while Serve's controller takes no reports: %s", error)
            self._has_failed = True
        else:
            self._has_failed = False


@cache
def of_this_process() -> Demand:
    return Demand()
