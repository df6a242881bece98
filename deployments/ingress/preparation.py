"""Makes one request ready for each model that is to try it."""

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from msgspec import structs

from deployments.ingress.adapter_keeper import AdapterKeeper
from deployments.ingress.attempt import Attempt
from deployments.ingress.generation import Generation
from deployments.ingress.local_model import LocalModel, LoraModel
from deployments.ingress.relaying import Relaying
from deployments.ingress.replicas import ReplicaCounts
from deployments.ingress.stored_responses import StoredResponses
from deployments.ingress.upstream import Upstream
from gateway.config import LiveConfig
from gateway.conversation import Conversation, Opened, ReplyPlan, plan_reply
from gateway.errors import GatewayError
from gateway.preprocess.limits import check_fit
from gateway.protocols import PROTOCOLS
from gateway.relay.outgoing import Incoming
from gateway.routing.trail import trail_of
from gateway.sse.payloads import Json, load

Model = LocalModel | LoraModel | Upstream
Result = TypeVar("Result")

# Below this, the work is shorter than a hand-off to a thread.
INLINE_BODY_BYTES = 2 << 10


async def compute(is_small: bool, work: Callable[[], Result]) -> Result:
    return work() if is_small else await asyncio.to_thread(work)


@dataclass(slots=True)
class Preparation:
    incoming: Incoming
    alias: str
    is_small: bool
    is_mixed: bool  # more than one model answers to the name
    config: LiveConfig
    adapter: AdapterKeeper
    stored: StoredResponses
    replicas: ReplicaCounts

    async def attempt(self, model: Model, opened: Opened | None) -> Attempt:
        if isinstance(model, LoraModel):
            return await self._generation(model.base, model.source, opened)
        if isinstance(model, LocalModel):
            return await self._generation(model, None, opened)
        return await self._relaying(model, opened)

    async def count_tokens(self, asked: Model) -> Any:
        model = asked.base if isinstance(asked, LoraModel) else asked
        request, is_small = await self._request(model)
        if isinstance(model, LocalModel):
            conversation = await compute(is_small, lambda: self._read(model, request))
            (prompt,) = await compute(is_small, lambda: model.prompts.build(conversation.input))
            return PROTOCOLS[self.incoming.kind].count_body(len(prompt.token_ids))
        outgoing, relay = model.endpoint.prepare_count(self._as_relayed(model, request), self._bare_plan(None))
        attempt = Relaying(relay.reply, await self.adapter.link(), self.config, None, model, outgoing, relay)
        async with attempt.running(heartbeats=False, quiet_s=0, has_fallback=False) as inbox:
            data = await inbox.take()
        if inbox.error:
            raise inbox.error
        return load(data)

    async def _generation(self, model: LocalModel, lora: str | None, opened: Opened | None) -> Generation:
        if (protocol := self.incoming.kind) not in PROTOCOLS:
            message = f"The model '{self.alias}' is local, and this route serves only relayed models."
            raise GatewayError(message, 400, "unsupported_route", "model")
        request, is_small = await self._request(model)
        save = await self.stored.saving(request) if protocol == "responses" else None
        conversation = await compute(is_small, lambda: self._read(model, request))
        # The replica checks again. Checking here too refuses a request before it queues.
        facts, param = model.known_facts(), PROTOCOLS[protocol].input_param
        if facts:
            model.prompts.check_length(conversation.input, facts.window, param)
        prompts = await compute(is_small, lambda: model.prompts.build(conversation.input))
        token_ids = [prompt.token_ids for prompt in prompts]
        if facts:
            check_fit(token_ids, conversation.sampling, facts, param)
        parsing = await compute(is_small, lambda: model.output.parsing(conversation, token_ids[0]))
        constraint = None
        if model.output.may_constrain(conversation):
            constraint = await asyncio.to_thread(model.output.constraint, conversation)
        plan = plan_reply(protocol, conversation, prompts, parsing, uuid.uuid4().hex, time.time())
        plan = structs.replace(plan, opened=opened)
        trail = await compute(is_small, lambda: trail_of(conversation, token_ids[0], lora))
        link = await self.adapter.link()
        return Generation(
            plan, link, self.config, save, model, lora, conversation, token_ids, constraint, trail, self.replicas
        )

    async def _relaying(self, upstream: Upstream, opened: Opened | None) -> Relaying:
        request, is_small = await self._request(upstream)
        save, is_stored_here = None, self._is_stored_here(upstream)
        if is_stored_here:
            # An upstream of the same protocol is told what the client said.
            save = await self.stored.saving(dict(request) if upstream.endpoint.keeps("responses") else request)
        incoming = self._as_relayed(upstream, request)
        outgoing, relay = await compute(
            is_small, lambda: upstream.endpoint.prepare(incoming, self._bare_plan(opened), self.is_mixed)
        )
        if is_stored_here:
            relay = relay.following(request.get("previous_response_id"))
        return Relaying(relay.reply, await self.adapter.link(), self.config, save, upstream, outgoing, relay)

    def _is_stored_here(self, model: Model) -> bool:
        """With the gateway's store off, an upstream that speaks Responses may have one."""
        has_own = isinstance(model, Upstream) and model.endpoint.keeps("responses") and self.config.store is None
        return self.incoming.kind == "responses" and not has_own

    async def _request(self, model: Model) -> tuple[Json, bool]:
        """A copy of the whole request, and whether it is small."""
        sent = dict(self.incoming.fields)
        request = await self.stored.filled_in(sent) if self._is_stored_here(model) else sent
        return request, request is sent and self.is_small

    def _as_relayed(self, upstream: Upstream, request: Json) -> Incoming:
        if self._is_stored_here(upstream) and upstream.endpoint.keeps("responses"):
            request = {name: value for name, value in request.items() if name != "previous_response_id"}
        return replace(self.incoming, fields=request)

    def _read(self, model: LocalModel, request: Json) -> Conversation:
        conversation = PROTOCOLS[self.incoming.kind].read(request)
        model.output.check_tools(conversation)
        return conversation

    def _bare_plan(self, opened: Opened | None) -> ReplyPlan:
        # The routes that only upstreams serve have Chat's errors and heartbeat.
        protocol = self.incoming.kind if self.incoming.kind in PROTOCOLS else "chat"
        return ReplyPlan(protocol, uuid.uuid4().hex, int(time.time()), self.alias, [0], opened=opened)
