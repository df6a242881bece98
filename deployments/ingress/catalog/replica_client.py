"""A `ReplicaClient` makes the calls to one model's replicas. A failed call returns a `Fault`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, TypeVar

from msgspec import msgpack
from msgspec.structs import replace
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from deployments.cluster import reach
from deployments.cluster.applications import pool_key
from deployments.cluster.destination import Destination
from deployments.cluster.ray_internals import able_to_carry
from deployments.engine.replica import EngineReplica
from deployments.ingress.catalog.fair_queue import FairQueue, party_of
from deployments.link.messages import BATCH_PRIORITY, Fault, Job
from deployments.swapping import demand
from deployments.util.log import logger
from deployments.util.remote import remote
from gateway.config.models import ModelSpec
from gateway.conversation import Prompt
from gateway.errors import REPLICA_LEAVING, GatewayError, Retry, overloaded, replica_lost, unavailable
from gateway.pooling.inputs import PoolingInput
from gateway.preprocess.limits import ModelFacts
from gateway.routing.prefix_hashes import NO_PREFIX, PrefixHashes
from gateway.speech.whisper import Heard, Listening

Result = TypeVar("Result")
Method = Callable[[EngineReplica, bytes, Destination, PrefixHashes, int], Awaitable[Result | Fault]]

BATCH_KEY = "(batch)"  # in place of a key's name. The replica holds such a call back, so it needs no turn here.


class ReplicaClient:
    """A call that has a `key` waits in the fair queue, among those of other keys."""

    def __init__(self, model: ModelSpec, handle: Any, fair_queue: FairQueue) -> None:
        self._name = model.name
        self._checkpoint = model.checkpoint
        self._handle = handle
        self._pool = pool_key(handle.app_name, model.name)
        self._fair_queue = fair_queue

    def destination(self) -> Destination:
        """Return a new destination. After a call with it, it names the replica that got the call."""
        return Destination(self._checkpoint)

    def needed(self, is_live: bool, to: Destination | None = None) -> AbstractContextManager[None]:
        """Have the model loaded for the block. Only a live request can make a busy model give way."""
        return demand.of_this_process().call(self._pool, is_live, to)

    async def describe(self) -> tuple[ModelSpec, ModelFacts]:
        to = self.destination()
        async with reach.this_process().watching(to):
            with self.needed(is_live=False, to=to):
                return await remote(self._handle, EngineReplica.describe)(to)

    async def generate(self, job: Job, to: Destination, prefix: PrefixHashes, key: str | None = None) -> Fault | None:
        return await self._call(EngineReplica.generate, replace(job, key=key and party_of(key)), to, prefix, key)

    async def pool(self, shard: list[PoolingInput], to: Destination, failovers: int, key: str | None) -> list[bytes]:
        return await self._repeated(EngineReplica.pool, shard, to, failovers, key)

    async def listen(self, job: Listening, to: Destination, failovers: int, key: str | None) -> Heard:
        return await self._repeated(EngineReplica.listen, job, to, failovers, key)

    async def expand(self, prompt: Prompt, failovers: int) -> list[int]:
        return await self._repeated(EngineReplica.expand, prompt, self.destination(), failovers, None)

    async def _repeated(
        self, method: Method[Result], work: object, to: Destination, failovers: int, key: str | None
    ) -> Result:
        """Make a call that streams nothing, and make it again if its replica is lost or is leaving."""
        while True:
            own = self.destination()  # A request's shards share `to`, and each may go to another replica.
            result = await self._call(method, work, own, NO_PREFIX, key)
            to.follow(own)
            if not isinstance(result, Fault):
                return result
            if result.code == REPLICA_LEAVING:
                continue
            if result.retry is not Retry.ON_ANOTHER_REPLICA or failovers == 0:
                raise result.error()
            failovers -= 1
            reach.this_process().avoid(own.replica)

    async def _call(
        self, method: Method[Result], work: object, to: Destination, prefix: PrefixHashes, key: str | None
    ) -> Result | Fault:
        try:
            with self.needed(key != BATCH_KEY, to):
                result = await self._send(method, work, to, prefix, key)
        except Exception as error:
            return Fault.of(self._as_gateway_error(error))

        if isinstance(result, Fault) and result.code == REPLICA_LEAVING:
            reach.this_process().avoid(to.replica, is_leaving=True)
        return result

    async def _send(
        self, method: Method[Result], work: object, to: Destination, prefix: PrefixHashes, key: str | None
    ) -> Result | Fault:
        async with self._turn(key) as priority, reach.this_process().watching(to):
            encoded = msgpack.encode(work)
            handle = able_to_carry(self._handle, len(encoded))
            call = remote(handle, method)(encoded, to, prefix, priority)
            try:
                return await call
            except asyncio.CancelledError:
                call.cancel()
                raise

    def _turn(self, key: str | None) -> AbstractAsyncContextManager[int]:
        """Wait for the call's turn, and give its priority in the engine."""
        if key is None:
            return nullcontext(0)
        if key == BATCH_KEY:
            return nullcontext(BATCH_PRIORITY)
        return self._fair_queue.turn(key)

    def _as_gateway_error(self, error: Exception) -> GatewayError:
        if isinstance(error, GatewayError):
            return error
        if isinstance(error, BackPressureError):
            return overloaded()
        if isinstance(error, DeploymentUnavailableError):
            return unavailable("The model failed to start, or was removed.", "model_unavailable")
        logger.warning("A call to model '%s' failed.", self._name, exc_info=not isinstance(error, RayActorError))
        return replica_lost()
