"""An attempt on a local model, on as many replicas as it takes."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from deployments.ingress.models.local import GenerativeModel
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.queue_timeout import QueueTimeout
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.link.messages import Fault, Job, Resume
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.config.live import LiveConfig
from gateway.conversation import Constraint, Conversation, Image
from gateway.errors import GatewayError
from gateway.protocols import PROTOCOLS
from gateway.routing.prefix_hashes import PrefixHashes

_FULL_QUEUE_PAUSE_S = 0.5


@dataclass(slots=True)
class Generation(Attempt):
    # gRPC tells a saturated event loop of a call's end seconds late, and leaks memory for each call that is cancelled.
    _GRACE_S = 30

    model: GenerativeModel
    lora: str | None
    conversation: Conversation
    prompts: list[list[int]]
    constraint: Constraint | None
    prefix: PrefixHashes
    images: list[Image]
    queue_timeout: QueueTimeout
    _failovers: int = field(default=0, init=False)
    _watch: asyncio.Task[None] | None = field(default=None, init=False)

    def flowing(self) -> None:
        if self._watch:
            self._watch.cancel()

    def lost(self, resume: Resume) -> None:
        logger.warning("A request to model '%s' lost its replica, and goes on elsewhere.", self.model.name)
        self._failovers = resume.attempt
        has_fallback = self._has_fallback and resume.made == [[]] * len(resume.made)
        self._call_again(self._generate(resume.stream, resume.made, has_fallback))

    def _open(self, config: LiveConfig, buffer: StreamBuffer, **terms: Any) -> int:
        return self.link.open(self.model.name, self.plan, config, buffer, self, failovers=config.max_failovers, **terms)

    async def _call(self, stream: int) -> None:
        if refusal := self.model.quarantine.refusal(self.visit.key.name, self.prompts, self.images):
            self.link.call_ended(stream, Fault.of(refusal))
        else:
            await self._generate(stream, None, self._has_fallback)

    def _ended(self, error: GatewayError | None) -> None:
        if error and error.code == "replica_lost" and self._failovers:
            self.model.quarantine.add(self.visit.key.name, self.prompts, self.images)

    async def _generate(self, stream: int, made: list[list[int] | None] | None, has_fallback: bool) -> None:
        job, attempt = self._job(stream, made), self._failovers
        watch = self._watch = spawn(self._watch_queue(stream, attempt, has_fallback))
        try:
            # A reply that has begun neither waits its turn again, nor is refused for want of room.
            fault = await self.model.call(
                "generate", job, self.prefix, None if attempt else self.queue_timeout.contender
            )
            while fault and fault.code == "overloaded" and attempt:
                await asyncio.sleep(_FULL_QUEUE_PAUSE_S)
                fault = await self.model.call("generate", job, self.prefix)
            self.link.call_ended(stream, fault, attempt)
        finally:
            watch.cancel()

    def _job(self, stream: int, made: list[list[int] | None] | None) -> Job:
        asked, parsing = self.conversation, self.plan.parsing
        return Job(
            adapter=self.link.address,
            stream=stream,
            attempt=self._failovers,
            prompts=self.prompts,
            input_param=PROTOCOLS[self.plan.protocol].input_param,
            n=asked.n,
            sampling=asked.sampling,
            constraint=self.constraint,
            cache_salt=asked.cache_salt,
            reasoning_switches=parsing.switches if parsing and parsing.grammar_waits else None,
            made=made,
            lora=self.lora,
            images=self.images,
        )

    async def _watch_queue(self, stream: int, attempt: int, has_fallback: bool) -> None:
        """Until the first token."""
        self.link.give_up(stream, await self.queue_timeout.runs_out(has_fallback, is_resumed=bool(attempt)), attempt)
