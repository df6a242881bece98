"""`Comparisons` answers a client that names an earlier reply, and asks why its prompt misses the cache."""

import asyncio
import time
from collections import OrderedDict
from contextlib import suppress
from functools import partial

from deployments.cluster.replica_status import ReplicaStatus
from deployments.store import turns
from deployments.store.current import CurrentStore
from deployments.usage.recorder import WRITTEN_WITHIN_S
from gateway.config.models import INGRESS
from gateway.conversation import CacheComparison
from gateway.errors import GatewayError
from gateway.explain.misses import SeenTurn, comparison_of

_MOST_RECENT = 1000
_POLL_S = 0.05
_LONGEST_WAIT_S = 1


class Comparisons:
    def __init__(self, store: CurrentStore, replicas: ReplicaStatus) -> None:
        self._store = store
        self._replicas = replicas
        # An agent's next turn comes sooner than the store has the last.
        self._recent: OrderedDict[str, SeenTurn] = OrderedDict()

    def remember(self, id: str, turn: SeenTurn) -> None:
        self._recent[id] = turn
        if len(self._recent) > _MOST_RECENT:
            self._recent.popitem(last=False)

    async def compare(self, earlier_id: str, turn: SeenTurn, block_tokens: int) -> CacheComparison:
        """Never raise, since a diagnosis is not worth a request."""
        with suppress(GatewayError, TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_S):
                earlier = self._recent.get(earlier_id) or await self._stored(earlier_id)
            if earlier is None:
                return CacheComparison("not_found")
            return comparison_of(earlier, turn, block_tokens)
        return CacheComparison("unavailable")

    async def _stored(self, id: str) -> SeenTurn | None:
        store = self._store.get()
        if store is None:
            return None
        if store.has_just_failed:
            raise TimeoutError
        deadline = time.monotonic()
        if self._replicas.last[INGRESS].ready > 1:  # another may be about to write it
            deadline += WRITTEN_WITHIN_S
        while True:
            found = await store.read(partial(turns.find, ids=[id]))
            if found or time.monotonic() >= deadline:
                return found.get(id)
            await asyncio.sleep(_POLL_S)
