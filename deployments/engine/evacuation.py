"""When a replica's node is drained or it gives way, its calls move on, so that its GPUs are soon free."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from deployments.util.log import logger
from gateway.errors import replica_leaving

# A call may run on for this long. Serve then needs up to two seconds to notice, and the engine a few to exit.
STAY_S = 3


class Call(NamedTuple):
    """This is what decides when a call is moved. The defaults are for one that streams nothing."""

    is_live: bool
    seconds_left: Callable[[], float] = lambda: 0  # at most, as far as that is known
    may_pause: Callable[[], bool] = lambda: True  # with no harm to its reply


class Evacuation:
    """A replica runs each call inside `movable`."""

    def __init__(self) -> None:
        self._calls: dict[asyncio.Timeout, Call] = {}
        self._has_begun = False

    @asynccontextmanager
    async def movable(self, call: Call) -> AsyncIterator[None]:
        """Raise a GatewayError in the block if its call must go on at another replica."""
        if self._has_begun:
            raise replica_leaving()

        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._calls[limit] = call
                yield
        except TimeoutError:
            if limit.expired():
                raise replica_leaving() from None
            raise
        finally:
            self._calls.pop(limit, None)

    def begin(self, deadline: float = math.inf) -> None:
        """Move at once each call that would not end in time. The node may be turned off at that Unix time."""
        self._has_begun = True
        # Half of the time is kept for moving a call that has not ended after all.
        stay_s = min(STAY_S, (deadline - time.time()) / 2)
        logger.warning("This replica's node is being drained, so its %d calls end or move.", len(self._calls))
        for limit, call in self._calls.items():
            _move_unless_brief(limit, call, stay_s)

    def give_way(self, finishing_s: float) -> None:
        """Pause each live call that has not ended in that time. It may have no other replica, so it is not hurried."""
        self._has_begun = True
        for limit, call in self._calls.items():
            if not call.may_pause():
                continue
            if call.is_live:
                _move_within(limit, finishing_s)
            else:
                _move_unless_brief(limit, call, STAY_S)


def _move_unless_brief(limit: asyncio.Timeout, call: Call, stay_s: float) -> None:
    if call.seconds_left() < stay_s:
        _move_within(limit, stay_s)
    else:
        _move_within(limit, 0)


def _move_within(limit: asyncio.Timeout, seconds: float) -> None:
    if not limit.expired():
        when = asyncio.get_running_loop().time() + seconds
        limit.reschedule(min(when, limit.when() or math.inf))
