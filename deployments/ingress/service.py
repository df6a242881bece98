"""The work of every route, apart from how its caller reached it."""

import time
from collections.abc import Mapping
from typing import Any

from deployments.cluster.replica_status import ReplicaStatus
from deployments.engine.settings import EnginePlan
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.accounting import Accounting
from deployments.ingress.models.local import GenerativeModel, LocalModel, PoolingModel
from deployments.ingress.models.registry import Model, Registry
from deployments.ingress.models.upstream import Upstreams
from deployments.ingress.pipeline.fallback_chain import Answer
from deployments.ingress.pipeline.fetch_images import with_images
from deployments.ingress.pipeline.prepare import Preparation
from deployments.ingress.pipeline.stored_responses import StoredResponses
from deployments.ingress.request import RequestState
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.util.log import logger
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.keys import Key
from gateway.config.live import LiveConfig, read_live_config
from gateway.conversation import Json
from gateway.errors import ConfigError
from gateway.protocols import catalog
from gateway.protocols.common.fields import ModelName
from gateway.protocols.common.wire import WireModel, parse_body
from gateway.protocols.openai import tokens
from gateway.relay.endpoint import Incoming
from gateway.relay.multipart import Form, is_form

Headers = Mapping[str, str]


class _Named(WireModel):
    model: ModelName


class Service:
    def __init__(self, plans: list[EnginePlan], handles: list[Any], app_name: str, fast_path: bool) -> None:
        self._replicas = ReplicaStatus(app_name)
        self._grammars = GrammarChecker()
        self._models = {plan.model.name: self._load(plan, handle) for plan, handle in zip(plans, handles, strict=True)}
        self._grammars.start()
        self.adapter = AdapterSupervisor(
            {name: model.for_adapter() for name, model in self._models.items() if isinstance(model, GenerativeModel)}
        )
        self.stored = StoredResponses(self._replicas)
        self.accounting = Accounting(app_name, self._replicas)
        self._upstreams = Upstreams()
        self._fast_path = fast_path
        self._started_at = int(time.time())
        self.config = LiveConfig()
        self._registry = Registry(self._models, {}, self.config)
        self._is_configured = False
        self._config_error: str | None = None

    def _load(self, plan: EnginePlan, handle: Any) -> GenerativeModel | PoolingModel:
        kind = GenerativeModel if plan.model.task == "generate" else PoolingModel
        return kind(plan, handle, self._replicas, self._grammars)

    async def configure(self, user_config: Any) -> None:
        """A running ingress outlives a bad config. A new one must not start with it."""
        try:
            config = read_live_config(user_config, [model.spec for model in self._models.values()])
            self._upstreams.configure(config.upstreams)
        except ConfigError as error:
            if not self._is_configured:
                raise
            self._config_error = str(error)
            logger.error("Keeping the last good config, since the new one is bad: %s", error)
            return
        self.config, self._registry = config, Registry(self._models, self._upstreams.named, config)
        self._grammars.limit_s = config.limits.grammar_s
        self.stored.configure(config.store)
        self._is_configured, self._config_error = True, None
        await self.accounting.configure(config)

    async def stop(self) -> None:
        self.adapter.stop()
        self.stored.stop()
        await self._upstreams.close()
        await self.accounting.stop()

    async def answer(self, visit: RequestState, kind: str, body: bytes, implied: Json, headers: Headers) -> Answer:
        """`implied` holds the request's fields that its route stands for."""
        visit.kind = kind
        return await Answer.begin(*await self._preparation(visit, kind, body, implied, headers))

    async def count_tokens(self, visit: RequestState, kind: str, body: bytes, implied: Json, headers: Headers) -> Any:
        preparation, models = await self._preparation(visit, kind, body, implied, headers)
        return await preparation.count_tokens(next(iter(models.values())))

    async def tokenize(self, visit: RequestState, body: bytes) -> Json:
        request, model = await self._for_tokenizer(visit, body)
        salt = visit.key.salted(None)
        (prompt,) = await compute(
            _is_small(body), lambda: model.prompts.build(tokens.read_tokenize(request), salt=salt)
        )
        return tokens.tokenize_body(await with_images(prompt, model, self.config))

    async def detokenize(self, visit: RequestState, body: bytes) -> Json:
        request, model = await self._for_tokenizer(visit, body)
        text = await compute(_is_small(body), lambda: model.prompts.decode(tokens.read_detokenize(request), "tokens"))
        return tokens.detokenize_body(text)

    def models(self, key: Key, style: catalog.Style = "openai") -> Json:
        bodies = [self.model(key, name, style) for name in self._registry.names.listed(key)]
        return catalog.model_list_body(style, bodies)

    def model(self, key: Key, name: str, style: catalog.Style = "openai") -> Json:
        local = self._registry.base_of(name, key)
        return catalog.model_body(style, name, self._started_at, *(local.last_facts, local.spec.task) if local else ())

    async def props(self, key: Key, name: str | None) -> Json:
        name = name or self._registry.first(key)
        model = self._registry.local(name, key)
        facts = await model.facts()
        replicas = (await self._replicas.read())[model.name]
        template = model.prompts.template
        return catalog.props_body(
            name, facts, replicas.ready, *(template.source, template.shows_images) if template else ()
        )

    async def health(self, key: Key) -> Json:
        """The status is the whole gateway's. The rest names only the key's own models."""
        counts = await self._replicas.read()
        down = [model for name, model in self._models.items() if counts[name].wanted and not counts[name].ready]
        problems = [each.absence(counts[each.name], key) for each in down]
        if not self.adapter.is_up:
            problems.append("The stream adapter is starting again.")
        upstreams = {name: each for name, each in self._upstreams.named.items() if key.may_use(name)}
        warnings = [
            f"Model '{name}': {warning}"
            for name, model in self._models.items()
            if isinstance(model, GenerativeModel) and key.may_use(name)
            for warning in model.chat.warnings
        ]
        return {
            "status": "unavailable" if problems else "ok",
            "problems": problems,
            "ready_replicas": {name: counts[name].ready for name in self._models if key.may_use(name)},
            "fast_path": self._fast_path,
            "config_error": self._config_error if key.models is None else self._config_error and "The log has it.",
            "store": self.stored.state,
            "upstreams": {name: "resting" if each.is_cooling_down else "ok" for name, each in upstreams.items()},
        } | ({"warnings": warnings} if warnings else {})

    async def open_entries(self) -> dict[str, int]:
        """The size of every table that holds something for a request."""
        return {
            "visits": self.accounting.open_requests,
            "bodies": self.accounting.body_bytes.total(),
            "tickets": len(self.accounting.limits),
            "gates": sum(len(model.fair_queue) for model in self._models.values()),
            "link": len(await self.adapter.link()),
            "adapter": (await self.adapter.actor.inspect.remote())["streams"],
        }

    async def _preparation(
        self, visit: RequestState, kind: str, body: bytes, implied: Json, headers: Headers
    ) -> tuple[Preparation, dict[str, Model]]:
        """The models are the one asked for and its fallbacks."""
        await self.accounting.limits.admit(visit, body)
        content_type = headers.get("content-type", "") if kind == "image_edits" else ""
        form = await compute(_is_small(body), lambda: Form(body, content_type)) if is_form(content_type) else None
        fields = (form.fields if form else await compute(_is_small(body), lambda: parse_body(body))) | implied
        if kind in ("infill", "rerank") and not str(fields.get("model") or "").strip():
            fields["model"] = self._registry.default_for(kind, visit.key)
        alias = visit.asked = _Named.read({"model": fields.get("model")}).model
        models = self._registry.with_fallbacks(alias, visit.key)
        visit.model = next(iter(models))
        preparation = Preparation(
            visit=visit,
            incoming=Incoming(kind, fields, headers, form),
            alias=alias,
            is_small=_is_small(body),
            is_mixed=len(models) > 1,
            config=self.config,
            adapter=self.adapter,
            stored=self.stored,
            replicas=self._replicas,
            grammars=self._grammars,
        )
        return preparation, models

    async def _for_tokenizer(self, visit: RequestState, body: bytes) -> tuple[Json, LocalModel]:
        await self.accounting.limits.admit(visit, b"")
        request = await compute(_is_small(body), lambda: parse_body(body))
        visit.asked = tokens.OptionalModel.read(request).model
        model = self._registry.local(visit.asked, visit.key)
        visit.model = model.name
        return request, model


def _is_small(body: bytes) -> bool:
    return len(body) <= INLINE_BODY_BYTES
