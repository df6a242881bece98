"""`Turns` limits how many lines of batches an ingress has under way. A replica decides which of those run."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.catalog.upstream import Upstream
from deployments.link.messages import BATCH_PLACES_PER_SLOT

# An upstream's capacity is not known, so each of its backends gets this many.
_AT_IDLE_BACKEND = 16
_AT_BUSY_BACKEND = 2
_RECOUNT_S = 0.5


class Turns:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._at_model: Counter[str] = Counter()
        self._of_key: Counter[str] = Counter()
        self._bytes_of_key: Counter[str] = Counter()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def of_key(self, name: str, size: int) -> AsyncIterator[None]:
        """Wait until the key has room for a line of this size, and hold that room."""
        while not self._key_has_room(name):
            await self._change()
        with self._counted(self._of_key, name, 1), self._counted(self._bytes_of_key, name, size):
            yield

    @asynccontextmanager
    async def at_model(self, name: str) -> AsyncIterator[None]:
        """Wait until the model has a place for a line, and hold that place."""
        while self._at_model[name] >= self._places_at(name):
            await self._change()
        with self._counted(self._at_model, name, 1):
            yield

    @contextmanager
    def _counted(self, counts: Counter[str], name: str, amount: int) -> Iterator[None]:
        counts[name] += amount
        try:
            yield
        finally:
            counts[name] -= amount
            self._changed.set()

    def _key_has_room(self, name: str) -> bool:
        """Hold about one largest body for a key, and leave it one of its own and its team's `concurrent_requests`."""
        if self._bytes_of_key[name] >= self._catalog.config.limits.body_bytes:
            return False
        key = self._catalog.access.with_id(name)
        if key is None:
            return True
        limits = [holder.concurrent_requests for holder in key.holders if holder.concurrent_requests]
        return all(self._of_key[name] < max(limit - 1, 1) for limit in limits)

    def _places_at(self, name: str) -> int:
        upstream = self._catalog.upstreams.named.get(name)
        if upstream:
            return self._places_at_upstream(upstream)
        lora = self._catalog.config.adapters.get(name)
        if lora:
            name = lora.model
        model = self._catalog.local.loaded.get(name)
        if model is None or model.last_facts is None:
            return 1
        places = max(int(BATCH_PLACES_PER_SLOT * model.last_facts.slots), 1)
        replicas = max(self._catalog.replicas.recent()[name].ready, 1)
        return places * replicas

    def _places_at_upstream(self, upstream: Upstream) -> int:
        backends = len(upstream.pool.backends)
        has_live_requests = self._catalog.activities[upstream.name].requests > self._at_model[upstream.name]
        if has_live_requests:
            return backends * _AT_BUSY_BACKEND
        return backends * _AT_IDLE_BACKEND

    async def _change(self) -> None:
        """Wait until a line ends, or until the config or the replicas may have changed."""
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECOUNT_S):
                await self._changed.wait()
