"""A `Pooling` is an attempt on a local embedding or rerank model. It has no stream, so it needs no stream adapter."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import orjson

from deployments.cluster.destination import Destination
from deployments.ingress.catalog.local import PoolingModel
from deployments.ingress.catalog.waiting import waiting_for_model
from deployments.ingress.pipeline import budgeting
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.queue_timeout import queue_key, queue_timeout
from deployments.ingress.pipeline.reply import Headers
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.util.failures import expected_or_internal
from deployments.util.tasks import spawn
from deployments.util.threads import compute
from gateway.events import Usage
from gateway.pooling.batch import Batch, Pooled
from gateway.pooling.inputs import PoolingInput
from gateway.protocols.common.dropped import dropped_headers

_SHARDS_AT_ONCE = 16  # so that one batch does not fill the model's queue


@dataclass(slots=True, kw_only=True)
class Pooling(Attempt):
    model: PoolingModel
    batch: Batch
    _places: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_SHARDS_AT_ONCE), init=False)

    @property
    def headers(self) -> Headers:
        return dropped_headers(self.batch.dropped)

    @asynccontextmanager
    async def running(self, heartbeats: bool, quiet_s: float, has_fallback: bool) -> AsyncIterator[StreamBuffer]:
        buffer = StreamBuffer()
        queue_watch = spawn(self._watch_queue(buffer, has_fallback))
        work = spawn(self._answer(buffer, queue_watch))
        try:
            yield buffer
        finally:
            queue_watch.cancel()
            work.cancel()
            self.result.replica_ready_at = self.model.ready_at(self.result.destination)

    async def _watch_queue(self, buffer: StreamBuffer, has_fallback: bool) -> None:
        error = await queue_timeout(self.routed.caller, self.model, has_fallback)
        buffer.end(b"", error, had_output=False)

    async def _answer(self, buffer: StreamBuffer, queue_watch: asyncio.Task[None]) -> None:
        try:
            body = await self._body(queue_watch)
        except Exception as failure:
            buffer.end(b"", expected_or_internal(failure, "A batch"), had_output=False)
        else:
            buffer.end(body, None)

    async def _body(self, queue_watch: asyncio.Task[None]) -> bytes:
        routed = self.routed
        facts = await self.model.facts_of_engine(is_live=not routed.caller.is_batch)
        cut_into_shards = partial(self.model.inputs.shards, self.batch, facts, routed.key.salted(None))
        shards = await compute(routed.is_small, cut_into_shards)
        lengths = [len(item.token_ids) for shard in shards for item in shard]
        await budgeting.reserve_input(routed, self.model.name, lengths)

        destination = self.model.replicas.destination()
        self.result.destination = destination
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._pool(shard, destination, queue_watch)) for shard in shards]

        vectors = [vector for task in tasks for vector in task.result()]
        pooled = Pooled(vectors, sum(lengths), facts.labels)
        return await compute(len(shards) < 2, lambda: orjson.dumps(self.batch.body(pooled)))

    async def _pool(
        self, shard: list[PoolingInput], destination: Destination, queue_watch: asyncio.Task[None]
    ) -> list[bytes]:
        caller = self.routed.caller
        async with self._places, waiting_for_model(caller.config):
            vectors = await self.model.pool(shard, destination, caller.config.max_failovers, queue_key(caller))
        queue_watch.cancel()
        tokens = sum(len(item.token_ids) for item in shard)
        self.result.usage += Usage(tokens, 0, 0)
        return vectors
