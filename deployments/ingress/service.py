"""The work of every route, whether its caller came over HTTP or through a handle."""

import time
from collections.abc import Mapping
from typing import Any

from deployments.engine.settings import EnginePlan
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.accounting import Accounting
from deployments.ingress.health import health_report
from deployments.ingress.models.local import GenerativeModel, LocalModel, PoolingModel
from deployments.ingress.models.registry import Model, Registry
from deployments.ingress.models.upstream import Upstreams
from deployments.ingress.pipeline.fallback_chain import FallbackChain
from deployments.ingress.pipeline.fetch_images import with_images
from deployments.ingress.pipeline.prepare import Preparer
from deployments.ingress.pipeline.read import RawRequest, read
from deployments.ingress.pipeline.stored_responses import StoredResponses
from deployments.ingress.request import RequestState
from deployments.ingress.runtime import Runtime
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.util.log import logger
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.keys import Key
from gateway.config.live import LiveConfig, read_live_config
from gateway.conversation import Json
from gateway.errors import ConfigError
from gateway.protocols.common.protocol import ListedModel, ModelList
from gateway.protocols.common.wire import parse_body
from gateway.protocols.llama_cpp.props import props_body
from gateway.protocols.openai import tokens
from gateway.protocols.openai.protocol import MODEL_LIST


class Service:
    def __init__(self, plans: list[EnginePlan], handles: list[Any], runtime: Runtime) -> None:
        self.runtime = runtime
        self._grammars = GrammarChecker()
        self.local = {plan.model.name: self._load(plan, handle) for plan, handle in zip(plans, handles, strict=True)}
        self._grammars.start()
        self.adapter = AdapterSupervisor(
            {name: model.for_adapter() for name, model in self.local.items() if isinstance(model, GenerativeModel)},
            runtime.actors,
        )
        self.stored = StoredResponses(runtime.replicas)
        self.accounting = Accounting(runtime)
        self.upstreams = Upstreams()
        self.config = LiveConfig()
        self.config_error: str | None = None
        self._preparer = Preparer(self.adapter, self.stored, self._grammars)
        self._registry = Registry(self.local, {}, self.config)
        self._started_at = int(time.time())
        self._is_configured = False

    def _load(self, plan: EnginePlan, handle: Any) -> GenerativeModel | PoolingModel:
        kind = GenerativeModel if plan.model.task == "generate" else PoolingModel
        return kind(plan, handle, self.runtime.replicas, self._grammars)

    async def configure(self, user_config: Any) -> None:
        """A running ingress survives a bad config. A new one must not start with it."""
        try:
            config = read_live_config(user_config, [model.spec for model in self.local.values()])
            self.upstreams.configure(config.upstreams)
        except ConfigError as error:
            if not self._is_configured:
                raise
            self.config_error = str(error)
            logger.error("The new config is invalid, so the last good one stays in use: %s", error)
            return
        self.config, self._registry = config, Registry(self.local, self.upstreams.named, config)
        self._grammars.limit_s = config.limits.grammar_s
        self.stored.configure(config.store)
        self._is_configured, self.config_error = True, None
        await self.accounting.configure(config)

    async def stop(self) -> None:
        self.adapter.stop()
        self.stored.stop()
        await self.upstreams.close()
        await self.accounting.stop()

    def begin_request(self, id: str, key: Key, traceparent: Mapping[str, str] | None = None) -> RequestState:
        """Use the result in a `with` block. The request is accounted for after that."""
        return self.accounting.begin(id, key, self.config, traceparent or {})

    async def run_model(self, request: RequestState, raw: RawRequest) -> FallbackChain:
        """Raises for a request that is refused. Reading the result makes the model generate."""
        request.operation = raw.operation
        models = await self._admit_and_route(request, raw)
        return await FallbackChain.prepare(request, models, self._preparer)

    async def count_tokens(self, request: RequestState, raw: RawRequest) -> Json:
        asked, *_ = (await self._admit_and_route(request, raw)).values()
        return await self._preparer.count_tokens(request, asked)

    async def _admit_and_route(self, request: RequestState, raw: RawRequest) -> dict[str, Model]:
        """Returns the model that was asked for, and then its fallbacks."""
        await self.accounting.limits.admit(request, raw.body)
        alias = await read(request, raw, self._registry)
        models = self._registry.with_fallbacks(alias, request.key)
        request.model, request.has_fallbacks = next(iter(models)), len(models) > 1
        return models

    async def tokenize(self, request: RequestState, body: bytes) -> Json:
        fields, model = await self._for_tokenizer(request, body)
        salt = request.key.salted(None)
        (prompt,) = await compute(
            request.is_small, lambda: model.prompts.build(tokens.read_tokenize(fields), salt=salt)
        )
        return tokens.tokenize_body(await with_images(prompt, model, request.config))

    async def detokenize(self, request: RequestState, body: bytes) -> Json:
        fields, model = await self._for_tokenizer(request, body)
        text = await compute(request.is_small, lambda: model.prompts.decode(tokens.read_detokenize(fields), "tokens"))
        return tokens.detokenize_body(text)

    async def _for_tokenizer(self, request: RequestState, body: bytes) -> tuple[Json, LocalModel]:
        await self.accounting.limits.admit(request, b"")
        request.is_small = len(body) <= INLINE_BODY_BYTES
        fields = await compute(request.is_small, lambda: parse_body(body))
        request.asked = tokens.OptionalModel.read(fields).model
        model = self._registry.local(request.asked, request.key)
        request.model = model.name
        return fields, model

    async def models(self, key: Key, format: ModelList | None = None) -> Json:
        format = format or MODEL_LIST
        return format.list_body([await self.model(key, name, format) for name in self._registry.names.listed(key)])

    async def model(self, key: Key, name: str, format: ModelList | None = None) -> Json:
        listed = ListedModel(name, self._started_at)
        if local := self._registry.base_of(name, key):
            listed = listed._replace(window=local.last_facts.window if local.last_facts else None, task=local.spec.task)
        return (format or MODEL_LIST).model_body(listed)

    async def props(self, key: Key, name: str | None) -> Json:
        name = name or self._registry.first(key)
        model = self._registry.local(name, key)
        facts, replicas, template = await model.facts(), await model.replica_counts(), model.prompts.template
        return props_body(name, facts, replicas.ready, *(template.source, template.shows_images) if template else ())

    async def health(self, key: Key) -> Json:
        return await health_report(self, key)

    async def open_entries(self) -> dict[str, int]:
        """The size of every table that holds something for a request."""
        return {
            "requests": self.accounting.open_requests,
            "bodies": self.accounting.body_bytes.total(),
            "tickets": len(self.accounting.limits),
            "fair_queues": sum(len(model.fair_queue) for model in self.local.values()),
            "link": len(await self.adapter.link()),
            "adapter": await self.adapter.open_streams(),
        }
