"""A decoder has its long prompts read by its prefill pool. If anything goes wrong there, it reads the prompt itself."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import msgpack

from deployments.cluster import reach
from deployments.cluster.destination import Destination, SameReplica
from deployments.cluster.ray_internals import able_to_carry
from deployments.link.messages import Fault, Job, PrefillJob
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.config.models import ModelSpec
from gateway.conversation import Json
from gateway.routing.prefix_hashes import PrefixHashes

# A pool that has a replica takes a call at once, and lets it wait in the engine.
_ASSIGNMENT_S = 3
# This is short, since a call that waits for a full replica holds up the routing of others.
_RELEASE_S = 1


class CacheUse(NamedTuple):
    """This counts the tokens of a prompt that an engine has cached, and those that reading it would add."""

    cached: int
    added: int


class Transfer(NamedTuple):
    """A transfer is a prompt that a prefiller has read, and whose cache a decoder can fetch."""

    source: Json
    use: CacheUse  # as it would have been with no prefiller, which is what the client is told
    release: Callable[[], None]  # frees the prefiller's blocks, if they will not be fetched
    prefiller: str | None = None


# This takes a prompt, its LoRA and a rank, and asks the decoder's own engine.
LookUpCache = Callable[[PrefillJob, Any, int | None], Awaitable[CacheUse]]


class PrefillPool:
    """A decoder calls its model's prefillers through this."""

    def __init__(self, model: ModelSpec, handle: Any, look_up_cache: LookUpCache) -> None:
        assert model.prefill and model.prefiller
        self._min_tokens = model.prefill.min_tokens
        self._checkpoint = model.prefiller.checkpoint
        self._handle = handle
        self._look_up_cache = look_up_cache
        self._probe: asyncio.Task[None] | None = None

    @property
    def _is_up(self) -> bool:
        return self._probe is None or self._probe.done()

    async def transfer(
        self, job: PrefillJob, prefix: PrefixHashes, priority: int, lora: Any, rank: int | None
    ) -> Transfer | None:
        """Have a prefiller read the prompt. Return None if the decoder is to read it itself."""
        if not self._is_up or len(job.prompt) < self._min_tokens:
            return None

        use = await self._look_up_cache(job, lora, rank)
        if len(job.prompt) - use.cached < self._min_tokens:
            return None

        to = Destination(self._checkpoint)
        source = await self._read(job, to, prefix, priority)
        if not source:
            return None
        return Transfer(source, use, partial(self._release, job.id, to), to.replica)

    async def _read(self, job: PrefillJob, to: Destination, prefix: PrefixHashes, priority: int) -> Json | None:
        """Return where the decoder's engine can fetch the prompt's cache, or None if the pool has failed."""
        try:
            result = await self._call_prefiller(job, to, prefix, priority)
        except Exception as error:
            if self._is_up:
                logger.warning("The prefill pool does not answer (%s), so prompts are read here.", type(error).__name__)
                self._probe = spawn(self._wait_for_replica(), detached=True)
            return None

        if isinstance(result, Fault):
            logger.warning("The prefill pool refused a prompt (%s), so it is read here.", result.code)
            return None
        return result

    async def _call_prefiller(
        self, job: PrefillJob, to: Destination, prefix: PrefixHashes, priority: int
    ) -> Json | Fault | None:
        encoded = msgpack.encode(job)
        call = able_to_carry(self._handle, len(encoded)).prefill.remote(encoded, to, prefix, priority)
        try:
            async with _assigned_in_time(to), reach.this_process().watching(to):
                result: Json | Fault | None = await call
        except (Exception, asyncio.CancelledError):
            call.cancel()
            # The prefiller may have finished, with its answer on the way.
            self._release(job.id, to)
            raise
        return result

    def _release(self, id: str, to: Destination) -> None:
        if to.replica:
            spawn(self._ask_to_release(id, to.replica), detached=True)

    async def _ask_to_release(self, id: str, replica: str) -> None:
        call = self._handle.release.remote(id, SameReplica(replica))
        try:
            async with asyncio.timeout(_RELEASE_S):
                await call
        except Exception:
            call.cancel()

    async def _wait_for_replica(self) -> None:
        """Return once the pool answers. A call that waits is also what makes Serve scale the pool up from zero."""
        to = Destination(self._checkpoint)
        with suppress(Exception):
            async with reach.this_process().watching(to):
                await self._handle.describe.remote(to)


@asynccontextmanager
async def _assigned_in_time(to: Destination) -> AsyncIterator[None]:
    """Raise TimeoutError if the router finds no replica. Once it has found one, the call may take any time."""

    def expire_if_unassigned() -> None:
        if to.replica is None:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        timer = asyncio.get_running_loop().call_later(_ASSIGNMENT_S, expire_if_unassigned)
        try:
            yield
        finally:
            timer.cancel()


def watching_source(transfer: Transfer | None, fetching: ExitStack) -> AbstractAsyncContextManager[None]:
    """Fail the block if the prefiller's host goes silent before `fetching` is closed. The engine would wait on."""
    if transfer is None:
        return nullcontext()
    source = Destination("", transfer.prefiller)
    fetching.callback(setattr, source, "replica", None)
    return reach.this_process().watching(source)


class Fetches:
    """This orders the transfers of one job. While one choice fetches a prompt, the others wait, and find it cached."""

    def __init__(self, pool: PrefillPool | None, job: Job, lora: Any) -> None:
        self._job = job
        self._lora = lora
        self._pool: PrefillPool | None = None
        self._locks: list[asyncio.Lock] = []

        # An engine needs a prompt's images, and must read all of a prompt to give its logprobs.
        must_read_here = job.images or job.sampling.prompt_logprobs is not None
        if pool and not must_read_here:
            self._pool = pool
            self._locks = [asyncio.Lock() for _ in job.prompts]

    async def begin(
        self, choice: int, made: list[int], prefix: PrefixHashes, rank: int | None, fetching: ExitStack
    ) -> Transfer | None:
        """Return the choice's transfer, or None if the decoder is to read the prompt itself.

        The caller closes `fetching` once the engine has the cache, which lets the other choices go on.
        """
        if self._pool is None:
            return None

        job = self._job
        prompt_index = choice // job.n
        lock = self._locks[prompt_index]
        await lock.acquire()
        fetching.callback(lock.release)

        prefill_job = PrefillJob(uuid.uuid4().hex, job.prompts[prompt_index] + made, job.cache_salt, job.lora)
        transfer = await self._pool.transfer(prefill_job, prefix, job.priority, self._lora, rank)
        if transfer is None:
            fetching.close()
        return transfer
