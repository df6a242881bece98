"""The runner holds what the calls of a started replica share, and does the calls that stream no tokens."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from deployments.engine.remote_prefill import PrefillPool
from deployments.engine.spare_capacity import SpareCapacity
from deployments.engine.uplink import Uplinks
from deployments.engine.watchdog import Watchdog
from deployments.link.messages import BATCH_PRIORITY, PrefillJob
from deployments.util.log import logger
from gateway.config.models import ModelSpec
from gateway.conversation import Image, Json
from gateway.errors import GatewayError
from gateway.pooling.inputs import PoolingInput
from gateway.preprocess.limits import check_image_count
from gateway.routing.fair_order import FairOrder
from gateway.routing.prefix_hashes import PrefixHashes
from gateway.routing.ranks import Ranks
from gateway.routing.scaling import Load, LoadMeter

if TYPE_CHECKING:
    from deployments.engine.vllm_engine import Engine

# This takes a LoRA's `source@version`, and returns what the engine needs to run a request with it.
LoadLora = Callable[[str], Awaitable[Any]]


class Runner:
    """A replica has one runner. Each `Generation` uses its public attributes."""

    def __init__(
        self, model: ModelSpec, engine: "Engine", uplinks: Uplinks, watchdog: Watchdog, prefillers: Any
    ) -> None:
        self.model = model
        self.engine = engine
        self.uplinks = uplinks
        self.ranks = Ranks(model.ranks)
        self.fair_order = FairOrder()
        lacks_room = None
        if engine.holds:
            lacks_room = engine.holds.lacks_room
        self.spare_capacity = SpareCapacity(engine.facts.slots, lacks_room)
        self.prefill_pool: PrefillPool | None = None
        if model.prefill:
            self.prefill_pool = PrefillPool(model, prefillers, engine.transfers.cache_use)
        self._watchdog = watchdog
        self._meter = LoadMeter(engine.facts.slots, time.monotonic())

    async def prefill(self, job: PrefillJob, prefix: PrefixHashes, priority: int, load_lora: LoadLora) -> Json | None:
        """Read a prompt for a decoder, and return where the decoder can fetch its cache."""
        began_at = time.monotonic()
        lora = None
        if job.lora:
            lora = await load_lora(job.lora)

        with self.ranks.take(prefix) as rank:
            source, queued_s = await self.engine.transfers.prefill(job, lora, priority, rank)
        self.note_prompt(began_at + queued_s)
        return source

    async def pool(self, inputs: list[PoolingInput], priority: int) -> list[bytes]:
        with self.spare_capacity.call(is_batch=priority == BATCH_PRIORITY):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._pool_one(given, priority)) for given in inputs]
        return [task.result() for task in tasks]

    async def _pool_one(self, given: PoolingInput, priority: int) -> bytes:
        if priority != BATCH_PRIORITY:
            return await self.engine.pooler.pool(given, priority)
        async with self.spare_capacity.place():
            return await self.engine.pooler.pool(given, priority)

    async def expand(self, token_ids: list[int], images: list[Image]) -> dict[str, Any]:
        """Return the engine's input for a prompt that has images."""
        check_image_count(len(images), self.engine.facts, images[-1].param)
        return await self.engine.images.expand(token_ids, images)

    def note_prompt(self, read_from: float) -> None:
        """Tell the autoscaler's meter that the engine has just finished a prompt that it began at that time."""
        now = time.monotonic()
        self._meter.note_prompt(now - read_from, now)

    def report_load(self) -> Load:
        load = self.engine.load
        sequences = max(load.sequences - self.spare_capacity.held, 0)
        return self._meter.report(sequences, load.queued, load.cache_share, time.monotonic())

    def as_gateway_error(self, error: Exception) -> GatewayError:
        """Return the error to tell the caller. If the engine has died, exit instead, so that the call fails over."""
        self._watchdog.exit_if_engine_is_dead()

        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, GatewayError):
            return error

        logger.error("A generation failed.", exc_info=error)
        message = f"The gateway failed on this request: a replica raised {type(error).__name__}. Its log has more."
        return GatewayError(message, 500, "internal_error")
