"""A `Generating` is an attempt on a local model. If its replica is lost, it goes on with another."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from deployments.cluster import reach
from deployments.cluster.destination import Destination
from deployments.ingress.catalog.local import GenerativeModel
from deployments.ingress.pipeline.attempt import StreamedAttempt, demand_of
from deployments.ingress.pipeline.cache_notes import CacheNotes
from deployments.ingress.pipeline.queue_timeout import FULL_QUEUE_PAUSE_S, queue_key, queue_timeout
from deployments.ingress.pipeline.reply import Headers
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.link.messages import AdapterAddress, Fault, Job, Open, Replay, Resume, StreamStats
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.rate_limits import TokenDemand
from gateway.captures.drafts import LocalDraft
from gateway.conversation import Details
from gateway.errors import REPLICA_LOST, GatewayError, Retry
from gateway.explain.story import Failover
from gateway.preprocess.prepare import EngineRequest
from gateway.protocols.common.dropped import dropped_headers
from gateway.routing.prefix_hashes import PrefixHashes

# The tokens that earlier calls have made, for each choice. A choice that has finished has None.
Made = list[list[int] | None]


def job_for(prepared: EngineRequest, adapter: AdapterAddress, lora: str | None, grammar_token_s: float) -> Job:
    """Return the job for a replica. Each call fills in its `stream`, `attempt` and `made`."""
    conversation = prepared.conversation
    job = Job(
        adapter=adapter,
        stream=0,
        attempt=0,
        prompts=[prompt.token_ids for prompt in prepared.prompts],
        input_param=prepared.operation.input_param,
        n=conversation.n,
        sampling=conversation.sampling,
        constraint=None,
        cache_salt=conversation.cache_salt,
        lora=lora,
        images=prepared.prompts[0].images,
        thinking_budget=prepared.thinking_budget,
        returns_prompt=conversation.delivery.details != Details(),
        grammar_token_s=grammar_token_s,
    )
    if prepared.grammar:
        job.constraint = prepared.grammar.constraint
        job.lark = prepared.grammar.lark
    if prepared.parsing and prepared.parsing.grammar_waits:
        job.reasoning_switches = prepared.parsing.switches
    return job


@dataclass(slots=True, kw_only=True)
class Generating(StreamedAttempt):
    # gRPC tells a saturated event loop of a call's end seconds late, and leaks memory for each call that is cancelled.
    _GRACE_S = 30

    model: GenerativeModel
    job: Job
    prefix: PrefixHashes
    dropped: frozenset[str]
    cache_notes: CacheNotes | None

    _first_call: Destination | None = field(default=None, init=False)
    _flowing_at: float | None = field(default=None, init=False)
    _attempt: int = field(default=0, init=False)
    _has_lost_replica: bool = field(default=False, init=False)
    _queue_watch: asyncio.Task[None] | None = field(default=None, init=False)
    _journal_inputs: Sequence[bytes] = field(default=(), init=False)

    @property
    def headers(self) -> Headers:
        return dropped_headers(self.dropped)

    @property
    def journal_inputs(self) -> Sequence[bytes]:
        return self._journal_inputs

    @property
    def _replica(self) -> str | None:
        """Return the replica that got the latest call."""
        if self.result.destination is None:
            return None
        return self.result.destination.replica

    def demand(self) -> TokenDemand:
        return demand_of(sum(self.plan.prompt_lengths), self.plan.choices, self.job.sampling, self.plan.window)

    def on_first_token(self) -> None:
        if self._queue_watch:
            self._queue_watch.cancel()
        now = time.monotonic()
        self._flowing_at = self._flowing_at or now
        if self.result.pauses:
            self.result.pauses[-1].resumed_s = now - self.routed.caller.began_at
        if self.model.last_facts is None:  # it was loaded for this request
            self.model.wake()

    def on_replica_lost(self, resume: Resume) -> None:
        if not resume.is_replayed and not resume.is_planned:
            self._has_lost_replica = True
            reach.this_process().avoid(self._replica)
            logger.warning("A request to model '%s' lost its replica, and continues on another.", self.model.name)
        self._note_pause(resume)
        self._attempt = resume.attempt
        has_fallback = self._has_fallback and not _has_tokens(resume.made)
        self._call_again(self._generate(resume.stream, resume.made, has_fallback))

    def _note_pause(self, resume: Resume) -> None:
        if self._first_call is None:  # it goes on from another ingress's tokens
            return
        at_s = time.monotonic() - self.routed.caller.began_at
        pauses = self.result.pauses
        if pauses and pauses[-1].resumed_s is None:
            pauses[-1].resumed_s = at_s
        pauses.append(Failover(at_s, self._replica, resume.cause))
        if resume.is_replayed and self._flowing_at:
            self.result.started_at = self._flowing_at
            self.result.first_token_at = self._flowing_at

    def _take_stats(self, stats: StreamStats) -> None:
        if isinstance(self.draft, LocalDraft):
            self.draft.transcript = stats.transcript
        self._note_stats(stats)
        self.result.replica_ready_at = self.model.ready_at(self._first_call)
        if self.cache_notes:
            self.result.turn = self.cache_notes.ended(self.result, self.model)
        self.routed.request.release()

    def _open(self, command: Open, buffer: StreamBuffer) -> None:
        config = self.routed.config
        command.model = self.model.in_adapter.id
        command.failovers = config.max_failovers
        earlier_inputs = self.routed.continuation.journal_inputs
        if earlier_inputs:
            command.replay = Replay(list(earlier_inputs), beats=[], sent_bytes=0, attempt=0)
            command.failovers += 1  # going on from them must not use one up
        journal = self.link.open(command, buffer, config, self._take_stats, listener=self)
        self._journal_inputs = journal.inputs

    async def _call(self, stream: int) -> None:
        if self.routed.continuation.journal_inputs:  # the adapter asks for a call when it has replayed them
            return
        refusal = self.model.quarantine.refusal(self.routed.key.id, self.job.prompts, self.job.images)
        if refusal:
            self.link.call_ended(stream, Fault.of(refusal))
        else:
            await self._generate(stream, None, self._has_fallback)

    def _ended(self, error: GatewayError | None) -> None:
        has_lost_several = error and error.code == REPLICA_LOST and self._has_lost_replica
        # A prompt can kill a replica, but not its host's network.
        if has_lost_several and not reach.this_process().contact(self._replica).is_doubtful:
            self.model.quarantine.add(self.routed.key.id, self.job.prompts, self.job.images)

    async def _generate(self, stream: int, made: Made | None, has_fallback: bool) -> None:
        """Make one call to a replica. Its tokens go to the stream adapter, and only its end comes back here."""
        attempt = self._attempt
        replicas = self.model.replicas
        job = replace(self.job, adapter=self.link.address, stream=stream, attempt=attempt, made=made)
        destination = replicas.destination()
        self.result.destination = destination
        self._first_call = self._first_call or destination
        key = self._queue_key(made)

        watch = spawn(self._watch_queue(stream, attempt, has_fallback))
        self._queue_watch = watch
        try:
            fault = await replicas.generate(job, destination, self.prefix, key)
            # A reply that has begun is not refused because the queue is full.
            while attempt > 0 and fault and fault.retry is Retry.WHEN_FREE:
                await asyncio.sleep(FULL_QUEUE_PAUSE_S)
                fault = await replicas.generate(job, destination, self.prefix, key)
            self.link.call_ended(stream, fault, attempt)
        finally:
            watch.cancel()

    def _queue_key(self, made: Made | None) -> str | None:
        """Return the name under which the call waits. A live reply that has begun does not wait its turn again."""
        caller = self.routed.caller
        has_begun = self._has_lost_replica or _has_tokens(made or [])
        if has_begun and not caller.is_batch:
            return None
        return queue_key(caller)

    async def _watch_queue(self, stream: int, attempt: int, has_fallback: bool) -> None:
        """Fail the stream if its first token takes too long."""
        error = await queue_timeout(self.routed.caller, self.model, has_fallback, is_resumed=attempt > 0)
        self.link.give_up(stream, error, attempt)


def _has_tokens(made: Made) -> bool:
    return any(tokens != [] for tokens in made)
