"""When a replica's node is drained, its calls move to other replicas, so that its GPUs are free within seconds."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from deployments.util.log import logger
from gateway.errors import replica_leaving

# A call may run on for this long. Serve then needs up to two seconds to notice, and the engine a few to exit.
STAY_S = 3

# This returns how long a call would still take at most, as far as that is known.
SecondsLeft = Callable[[], float]


class Evacuation:
    """A replica runs each call inside `movable`."""

    def __init__(self) -> None:
        self._calls: dict[asyncio.Timeout, SecondsLeft] = {}
        self._has_begun = False

    @asynccontextmanager
    async def movable(self, seconds_left: SecondsLeft) -> AsyncIterator[None]:
        """Raise a GatewayError in the block if its call must go on at another replica."""
        if self._has_begun:
            raise replica_leaving()

        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._calls[limit] = seconds_left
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
        now = asyncio.get_running_loop().time()
        logger.warning("This replica's node is being drained, so its %d calls end or move.", len(self._calls))

        for limit, seconds_left in self._calls.items():
            if seconds_left() < stay_s:
                limit.reschedule(now + stay_s)
            else:
                limit.reschedule(now)
