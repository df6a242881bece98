"""A decoder's side of its prefill pool. Whatever goes wrong there, the decoder reads the prompt itself."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import msgpack

from deployments.cluster.destination import Destination, SameReplica
from deployments.cluster.ray_internals import able_to_carry
from deployments.link.messages import Fault, Job, PrefillJob
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.config.models import ModelSpec
from gateway.conversation import Json
from gateway.routing.prefix_hashes import PrefixHashes

if TYPE_CHECKING:
    from deployments.engine.vllm_engine import Engine

_ASSIGNMENT_S = 3  # a pool that has a replica takes a call at once, and lets it wait in the engine
_RELEASE_S = 1  # a call that waits for a full replica holds up the routing of others
LEASE_S = 30  # after this, vLLM frees the blocks of a prompt that no decoder has fetched


class CacheUse(NamedTuple):
    """Of a prompt's tokens."""

    cached: int
    added: int  # by reading it


class Transfer(NamedTuple):
    """A prompt that a prefiller has read."""

    source: Json
    use: CacheUse  # as it would have been with no prefiller, which is what the client is told
    release: Callable[[], None]  # frees the prefiller's blocks, if they will not be fetched


@asynccontextmanager
async def _assigned_in_time(to: Destination) -> AsyncIterator[None]:
    """Raises TimeoutError if the router finds no replica. Once it has one, the call may take any time."""

    def check() -> None:
        if to.replica is None:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        timer = asyncio.get_running_loop().call_later(_ASSIGNMENT_S, check)
        try:
            yield
        finally:
            timer.cancel()


class PrefillPool:
    def __init__(self, model: ModelSpec, handle: Any, decoder: "Engine") -> None:
        assert model.prefill and model.prefiller
        self._min_tokens, self._checkpoint = model.prefill.min_tokens, model.prefiller.checkpoint
        self._handle, self._decoder = handle, decoder
        self._probe: asyncio.Task[None] | None = None

    @property
    def _is_up(self) -> bool:
        return self._probe is None or self._probe.done()

    async def transfer(
        self, job: PrefillJob, prefix: PrefixHashes, priority: int, lora: Any, rank: int | None
    ) -> Transfer | None:
        """None if the decoder is to read the prompt itself."""
        if not self._is_up or len(job.prompt) < self._min_tokens:
            return None
        use = await self._decoder.cache_use(job, lora, rank)
        if len(job.prompt) - use.cached < self._min_tokens:
            return None
        source = await self._read(job, to := Destination(self._checkpoint), prefix, priority)
        return Transfer(source, use, partial(self._release, job.id, to)) if source else None

    async def _read(self, job: PrefillJob, to: Destination, prefix: PrefixHashes, priority: int) -> Json | None:
        """Where the decoder's engine can fetch the prompt's cache."""
        encoded, call = msgpack.encode(job), None
        try:
            async with _assigned_in_time(to):
                call = able_to_carry(self._handle, len(encoded)).prefill.remote(encoded, to, prefix, priority)
                result: Json | Fault | None = await call
        except (Exception, asyncio.CancelledError) as error:
            if call is not None:
                call.cancel()
                self._release(job.id, to)  # the prefiller may have finished, with its answer on the way
            if not isinstance(error, Exception):
                raise
            if self._is_up:
                logger.warning("The prefill pool does not answer (%s), so prompts are read here.", type(error).__name__)
                self._probe = spawn(self._wait_for_replica(), detached=True)
            return None
        if isinstance(result, Fault):
            logger.warning("The prefill pool refused a prompt (%s), so it is read here.", result.code)
            return None
        return result

    def _release(self, id: str, to: Destination) -> None:
        async def ask(replica: str) -> None:
            call = self._handle.release.remote(id, SameReplica(replica))
            try:
                async with asyncio.timeout(_RELEASE_S):
                    await call
            except Exception:
                call.cancel()

        if to.replica:
            spawn(ask(to.replica), detached=True)

    async def _wait_for_replica(self) -> None:
        """A call that waits is also what makes Serve scale the pool up from zero."""
        with suppress(Exception):
            await self._handle.describe.remote(Destination(self._checkpoint))


class Fetches:
    """Of one request. While a prompt's cache is fetched, its other choices wait, and then find it cached."""

    def __init__(self, pool: PrefillPool | None, job: Job, lora: Any) -> None:
        # An engine needs a prompt's images, and must read all of it to give its logprobs.
        self._pool = None if job.images or job.sampling.prompt_logprobs is not None else pool
        self._job, self._lora = job, lora
        self._locks = [asyncio.Lock() for _ in job.prompts] if self._pool else []

    async def begin(
        self, choice: int, made: list[int], prefix: PrefixHashes, rank: int | None, fetching: ExitStack
    ) -> Transfer | None:
        """The caller closes `fetching` once the engine has the cache, which lets the other choices go on."""
        if self._pool is None:
            return None
        job, index = self._job, choice // self._job.n
        await self._locks[index].acquire()
        fetching.callback(self._locks[index].release)
        prompt = PrefillJob(uuid.uuid4().hex, job.prompts[index] + made, job.cache_salt, job.lora)
        if (transfer := await self._pool.transfer(prompt, prefix, job.priority, self._lora, rank)) is None:
            fetching.close()
        return transfer
