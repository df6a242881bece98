"""One generation, from the moment the adapter is told of it until its client has the reply or has left."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec import msgpack

from deployments.ingress.adapter_link import AdapterLink
from deployments.ingress.inbox import BeforeEnd, Inbox
from deployments.ingress.local_model import LocalModel
from deployments.link.messages import Job
from deployments.tasks import spawn
from gateway.config import LiveConfig
from gateway.conversation import Constraint, Conversation, ReplyPlan
from gateway.protocols import PROTOCOLS


@dataclass(slots=True)
class Generation:
    model: LocalModel
    conversation: Conversation
    prompts: list[list[int]]
    constraint: Constraint | None
    plan: ReplyPlan
    link: AdapterLink
    config: LiveConfig
    before_end: BeforeEnd | None

    @asynccontextmanager
    async def running(self, heartbeats: bool = True) -> AsyncIterator[Inbox]:
        """Leaving before the reply is whole aborts the generation."""
        inbox = Inbox(self.before_end)
        config = self.config if heartbeats else self.config.model_copy(update={"heartbeat_s": None})
        stream = self.link.open(self.model.name, self.plan, config, inbox)
        call: asyncio.Task[None] | None = None
        try:
            await inbox.until_open()
            if not inbox.has_ended:
                call = spawn(self._call(stream))
            yield inbox
        finally:
            self.link.close(stream)
            # After a whole reply the call is about to return, and Serve should count it as a success.
            if call and (inbox.error or not inbox.has_ended):
                call.cancel()

    async def whole(self) -> bytes:
        pieces: list[bytes] = []
        async with self.running() as inbox:
            while not pieces or not inbox.has_ended:
                pieces.append(await inbox.take())
        if inbox.error:
            raise inbox.error
        return b"".join(pieces)

    async def _call(self, stream: int) -> None:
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
        self.link.call_ended(stream, await self.model.generate(msgpack.encode(job)))
