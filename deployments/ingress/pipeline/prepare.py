"""Makes one request ready for each model that is to try it."""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from msgspec import structs

from deployments.cluster.replica_status import ReplicaStatus
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.models.local import GenerativeModel, LocalModel, LoraModel, PoolingModel
from deployments.ingress.models.registry import Model
from deployments.ingress.models.upstream import Upstream
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.fetch_images import load_images, with_images
from deployments.ingress.pipeline.generate import Generation
from deployments.ingress.pipeline.pool import Pooling
from deployments.ingress.pipeline.queue_timeout import QueueTimeout
from deployments.ingress.pipeline.relay import Relaying
from deployments.ingress.pipeline.stored_responses import StoredResponses
from deployments.ingress.request import RequestState
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.util.threads import compute
from gateway.config.live import LiveConfig
from gateway.conversation import Conversation, Infill, Json, Opened, Prompt, ReplyPlan, plan_reply
from gateway.errors import GatewayError
from gateway.pooling.routes import POOLING_ROUTES
from gateway.preprocess.limits import check_fit, check_image_count
from gateway.preprocess.prompts import Bound
from gateway.protocols import PROTOCOLS
from gateway.relay.endpoint import Incoming
from gateway.routes import TASKS, protocol_of, wrong_route
from gateway.routing.prefix_hashes import prefix_hashes_of
from gateway.sse.payloads import load

_OTHER_MODELS = ("models", "fallbacks")  # by these, OpenRouter and LiteLLM let a request pick them


@dataclass(slots=True)
class Preparation:
    visit: RequestState
    incoming: Incoming
    alias: str
    is_small: bool
    is_mixed: bool  # more than one model answers to the name
    config: LiveConfig
    adapter: AdapterSupervisor
    stored: StoredResponses
    replicas: ReplicaStatus
    grammars: GrammarChecker

    async def attempt(self, asked: Model, opened: Opened | None) -> Attempt | Pooling:
        model = self._fitting(asked)
        if isinstance(model, Upstream):
            return await self._relaying(model, opened)
        if isinstance(model, PoolingModel):
            read = POOLING_ROUTES[self.incoming.kind].read
            batch = await compute(self.is_small, lambda: read(self.incoming.fields))
            return Pooling(self._bare_plan(None), model, batch, self.is_small, self._patience(model), self.visit)
        return await self._generation(model, asked.source if isinstance(asked, LoraModel) else None, opened)

    async def count_tokens(self, asked: Model) -> Any:
        model = self._fitting(asked)
        request, is_small = await self._request(model)
        if not isinstance(model, Upstream):
            assert isinstance(model, GenerativeModel), "only their routes count"
            conversation = await compute(is_small, lambda: self._read(model, request))
            (prompt,) = await compute(
                is_small, lambda: model.prompts.build(conversation.input, salt=conversation.cache_salt)
            )
            return PROTOCOLS[self.incoming.kind].count_body(len(await with_images(prompt, model, self.config)))
        outgoing, relay = model.endpoint.prepare_count(self._as_relayed(model, request), self._bare_plan(None))
        attempt = Relaying(
            relay.reply, await self.adapter.link(), self.config, self.visit, None, model, outgoing, relay
        )
        async with attempt.running(heartbeats=False, quiet_s=0, has_fallback=False) as buffer:
            data = await buffer.take()
        if buffer.error:
            raise buffer.error
        return load(data)

    def _fitting(self, asked: Model) -> GenerativeModel | PoolingModel | Upstream:
        model = asked.base if isinstance(asked, LoraModel) else asked
        if not isinstance(model, Upstream) and model.spec.task != TASKS.get(self.incoming.kind):
            raise wrong_route(self.alias, model.spec.task)
        return model

    async def _generation(self, model: GenerativeModel, lora: str | None, opened: Opened | None) -> Generation:
        protocol = self.incoming.kind
        request, is_small = await self._request(model)
        save = await self.stored.saving(request, self.visit.key) if protocol == "responses" else None
        conversation = await compute(is_small, lambda: self._read(model, request))
        prompts = await self._prompts(model, conversation, is_small)
        token_ids = [prompt.token_ids for prompt in prompts]
        images = await load_images(prompts[0].images, self.config.images)
        plan_output = partial(model.output.plan, conversation, token_ids[0])
        if model.output.may_constrain(conversation):
            parsing, constraint = await self.grammars.run(plan_output, self.visit.key.name)
        else:
            parsing, constraint = await compute(is_small, plan_output)
        plan = plan_reply(protocol, conversation, prompts, parsing, uuid.uuid4().hex, time.time())
        plan = structs.replace(plan, opened=opened, window=model.last_facts.window if model.last_facts else None)
        prefix = await compute(is_small, lambda: prefix_hashes_of(conversation, token_ids[0], lora))
        link, queue_timeout = await self.adapter.link(), self._patience(model)
        return Generation(
            plan,
            link,
            self.config,
            self.visit,
            save,
            model,
            lora,
            conversation,
            token_ids,
            constraint,
            prefix,
            images,
            queue_timeout,
        )

    async def _prompts(self, model: GenerativeModel, conversation: Conversation, is_small: bool) -> list[Prompt]:
        """The replica checks their fit again. Checking here too refuses a request before it queues."""
        source, param = conversation.input, PROTOCOLS[self.incoming.kind].input_param
        if isinstance(source, Infill) and source.may_cut:
            with suppress(GatewayError):
                await model.facts()
        if (facts := model.known_facts()) is None:
            return await compute(is_small, lambda: model.prompts.build(source, salt=conversation.cache_salt))
        room = facts.window - min(conversation.sampling.max_tokens or facts.window, facts.window // 4)
        bound = Bound(facts.window, param)
        prompts = await compute(is_small, lambda: model.prompts.build(source, room, bound, conversation.cache_salt))
        check_fit([prompt.token_ids for prompt in prompts], conversation.sampling, facts, param)
        if images := prompts[0].images:
            check_image_count(len(images), facts, images[-1].param)
        return prompts

    def _patience(self, model: LocalModel) -> QueueTimeout:
        return QueueTimeout(model, self.replicas, self.config, self.visit.key)

    async def _relaying(self, upstream: Upstream, opened: Opened | None) -> Relaying:
        request, is_small = await self._request(upstream)
        save, is_stored_here = None, self._is_stored_here(upstream)
        if is_stored_here:
            # An upstream of the same protocol is told what the client said.
            save = await self.stored.saving(
                dict(request) if upstream.endpoint.keeps("responses") else request, self.visit.key
            )
        incoming = self._as_relayed(upstream, request)
        outgoing, relay = await compute(
            is_small, lambda: upstream.endpoint.prepare(incoming, self._bare_plan(opened), self.is_mixed)
        )
        if is_stored_here:
            relay = relay.following(request.get("previous_response_id"))
        return Relaying(
            relay.reply, await self.adapter.link(), self.config, self.visit, save, upstream, outgoing, relay
        )

    def _is_stored_here(self, model: Model) -> bool:
        """With the gateway's store off, an upstream that speaks Responses may have one."""
        has_own = isinstance(model, Upstream) and model.endpoint.keeps("responses") and self.config.store is None
        return self.incoming.kind == "responses" and not has_own

    async def _request(self, model: Model) -> tuple[Json, bool]:
        """A copy of the whole request, and whether it is small."""
        sent = dict(self.incoming.fields)
        request = await self.stored.filled_in(sent, self.visit.key) if self._is_stored_here(model) else sent
        return request, request is sent and self.is_small

    def _as_relayed(self, upstream: Upstream, request: Json) -> Incoming:
        if self._is_stored_here(upstream) and upstream.endpoint.keeps("responses"):
            request = {name: value for name, value in request.items() if name != "previous_response_id"}
        if self.visit.key.models is not None:
            request = {name: value for name, value in request.items() if name not in _OTHER_MODELS}
        return replace(self.incoming, fields=request)

    def _read(self, model: GenerativeModel, request: Json) -> Conversation:
        conversation = PROTOCOLS[self.incoming.kind].read(request)
        conversation = structs.replace(conversation, cache_salt=self.visit.key.salted(conversation.cache_salt))
        return model.chat.accept(conversation)

    def _bare_plan(self, opened: Opened | None) -> ReplyPlan:
        protocol = protocol_of(self.incoming.kind)
        return ReplyPlan(protocol, uuid.uuid4().hex, int(time.time()), self.alias, [0], opened=opened)
