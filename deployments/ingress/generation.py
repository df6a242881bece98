"""An attempt on a local model."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec import msgpack

from deployments.ingress.attempt import Attempt
from deployments.ingress.inbox import Inbox
from deployments.ingress.local_model import LocalModel
from deployments.ingress.replicas import ReplicaCounts
from deployments.link.messages import Job
from deployments.tasks import spawn
from gateway.config import LiveConfig
from gateway.conversation import Constraint, Conversation
from gateway.errors import GatewayError, unavailable
from gateway.protocols import PROTOCOLS

_WATCH_PERIOD_S = 1.0


@dataclass(slots=True)
class Generation(Attempt):
    model: LocalModel
    conversation: Conversation
    prompts: list[list[int]]
    constraint: Constraint | None
    replicas: ReplicaCounts

    def _open(self, config: LiveConfig, inbox: Inbox, **terms: Any) -> int:
        return self.link.open(self.model.name, self.plan, config, inbox, **terms)

    async def _call(self, stream: int, has_fallback: bool) -> None:
        asked, parsing = self.conversation, self.plan.parsing
        job = Job(
            adapter=self.link.address,
            stream=stream,
            attempt=0,
            prompts=self.prompts,
            input_param=PROTOCOLS[self.plan.protocol].input_param,
            n=asked.n,
            sampling=asked.sampling,
            constraint=self.constraint,
            cache_salt=asked.cache_salt,
            reasoning_switches=parsing.switches if parsing and parsing.reasons else None,
        )
        watch = spawn(self._watch(stream)) if has_fallback else None
        try:
            self.link.call_ended(stream, await self.model.generate(msgpack.encode(job)))
        finally:
            if watch:
                watch.cancel()

    async def _watch(self, stream: int) -> None:
        """Serve would keep the call waiting for as long as the model has no replica free."""
        deadline = time.monotonic() + self.config.first_token_s
        while (left := deadline - time.monotonic()) > 0:
            with suppress(GatewayError):
                if not (await self.replicas.read())[self.model.name].ready:
                    self.model.wake()
                    self.link.give_up(stream, unavailable("The model has no ready replica.", "model_unavailable"))
                    return
            await asyncio.sleep(min(left, _WATCH_PERIOD_S))
        self.link.give_up(stream, GatewayError("The model made no token in time.", 504, "timeout"))
