"""The work of every route, apart from how its caller reached it."""

import time
from collections.abc import Mapping
from typing import Any

from deployments.ingress.adapter_keeper import AdapterKeeper
from deployments.ingress.answer import Answer
from deployments.ingress.images import with_images
from deployments.ingress.local_model import GenerativeModel, LocalModel, LoraModel, PoolingModel
from deployments.ingress.preparation import Model, Preparation
from deployments.ingress.replicas import ReplicaCounts
from deployments.ingress.stored_responses import StoredResponses
from deployments.ingress.threads import INLINE_BODY_BYTES, compute
from deployments.ingress.upstream import Upstreams
from deployments.log import logger
from gateway.config import LiveConfig, read_live_config
from gateway.conversation import Prompt
from gateway.errors import ConfigError, GatewayError
from gateway.names import ModelNames
from gateway.protocols import catalog, tokens
from gateway.protocols.fields import ModelName
from gateway.protocols.wire import WireModel, parse_body
from gateway.relay.form import Form, is_form
from gateway.relay.outgoing import Incoming
from gateway.routes import TASKS

Json = dict[str, Any]


class _Named(WireModel):
    model: ModelName


class Service:
    def __init__(self, models: list[GenerativeModel | PoolingModel], app_name: str, fast_path: bool) -> None:
        self._models = {model.name: model for model in models}
        self._generative = {model.name: model for model in models if isinstance(model, GenerativeModel)}
        self.adapter = AdapterKeeper({name: model.for_adapter() for name, model in self._generative.items()})
        self._replicas = ReplicaCounts(app_name)
        self.stored = StoredResponses(self._replicas)
        self._upstreams = Upstreams()
        self._fast_path = fast_path
        self._started_at = int(time.time())
        self._config = LiveConfig()
        self._served: dict[str, Model] = dict(self._models)
        self._names = ModelNames(self._served, {})
        self._is_configured = False
        self._config_error: str | None = None

    def configure(self, user_config: Any) -> None:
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
        self._config = config
        loras = {name: LoraModel(self._generative[each.model], each.source) for name, each in config.adapters.items()}
        self._served = {**self._models, **loras, **self._upstreams.named}
        self._names = ModelNames(self._served, config.aliases)
        self.stored.configure(config.store)
        self._is_configured, self._config_error = True, None

    async def stop(self) -> None:
        self.adapter.stop()
        self.stored.stop()
        await self._upstreams.close()

    async def answer(self, kind: str, body: bytes, implied: Json, headers: Mapping[str, str] | None = None) -> Answer:
        """`implied` holds the request's fields that its route stands for."""
        preparation, models = self._preparation(kind, body, implied, headers or {})
        return await Answer.begin(preparation, models)

    async def count_tokens(
        self, kind: str, body: bytes, implied: Json, headers: Mapping[str, str] | None = None
    ) -> Any:
        preparation, models = self._preparation(kind, body, implied, headers or {})
        return await preparation.count_tokens(models[0])

    async def tokenize(self, body: bytes) -> Json:
        def work() -> tuple[Prompt, LocalModel]:
            model = self._model_of(request := parse_body(body))
            return model.prompts.build(tokens.read_tokenize(request))[0], model

        prompt, model = await compute(len(body) <= INLINE_BODY_BYTES, work)
        return tokens.tokenize_body(await with_images(prompt, model, self._config))

    async def detokenize(self, body: bytes) -> Json:
        def work() -> Json:
            request = parse_body(body)
            text = self._model_of(request).prompts.decode(tokens.read_detokenize(request), "tokens")
            return tokens.detokenize_body(text)

        return await compute(len(body) <= INLINE_BODY_BYTES, work)

    def models(self, style: catalog.Style = "openai") -> Json:
        return catalog.model_list_body(style, [self.model(name, style) for name in self._names.listed])

    def model(self, name: str, style: catalog.Style = "openai") -> Json:
        local = self._base_of(name)
        return catalog.model_body(style, name, self._started_at, *(local.last_facts, local.spec.task) if local else ())

    async def props(self, name: str | None) -> Json:
        name = name or self._names.first()
        model = self._local(name)
        facts = await model.facts()
        replicas = (await self._replicas.read())[model.name]
        template = model.prompts.template
        return catalog.props_body(
            name, facts, replicas.ready, *(template.source, template.shows_images) if template else ()
        )

    async def health(self) -> Json:
        counts = await self._replicas.read()
        down = [model for name, model in self._models.items() if counts[name].wanted and not counts[name].ready]
        problems = [model.absence(counts[model.name]) for model in down]
        if not self.adapter.is_up:
            problems.append("The stream adapter is starting again.")
        return {
            "status": "unavailable" if problems else "ok",
            "problems": problems,
            "ready_replicas": {name: counts[name].ready for name in self._models},
            "fast_path": self._fast_path,
            "config_error": self._config_error,
            "store": self.stored.state,
            "upstreams": {name: "resting" if each.is_resting else "ok" for name, each in self._upstreams.named.items()},
        }

    def _preparation(
        self, kind: str, body: bytes, implied: Json, headers: Mapping[str, str]
    ) -> tuple[Preparation, list[Model]]:
        """The models are the one asked for and its fallbacks."""
        content_type = headers.get("content-type", "") if kind == "image_edits" else ""
        form = Form(body, content_type) if is_form(content_type) else None
        fields = (form.fields if form else parse_body(body)) | implied
        if kind in ("infill", "rerank") and not str(fields.get("model") or "").strip():
            fields["model"] = self._default_for(kind)
        alias = _Named.read(fields).model
        name = self._names.resolve(alias)
        models = [self._served[each] for each in [name, *self._config.fallbacks.get(name, ())]]
        preparation = Preparation(
            incoming=Incoming(kind, fields, headers, form),
            alias=alias,
            is_small=len(body) <= INLINE_BODY_BYTES,
            is_mixed=len(models) > 1,
            config=self._config,
            adapter=self.adapter,
            stored=self.stored,
            replicas=self._replicas,
        )
        return preparation, models

    def _default_for(self, kind: str) -> str | None:
        """llama.cpp's clients, and Cohere's first, name no model."""
        fitting = [model for model in self._models.values() if model.spec.task == TASKS[kind]]
        return max(fitting, key=lambda model: bool(model.prompts.infill)).name if fitting else None

    def _base_of(self, name: str) -> LocalModel | None:
        model = self._served[self._names.resolve(name)]
        return model.base if isinstance(model, LoraModel) else model if isinstance(model, LocalModel) else None

    def _local(self, name: str) -> LocalModel:
        if (model := self._base_of(name)) is None:
            message = f"The model '{name}' is relayed, and this route serves only local models."
            raise GatewayError(message, 400, "unsupported_route", "model")
        return model

    def _model_of(self, request: Json) -> LocalModel:
        return self._local(tokens.OptionalModel.read(request).model or self._names.first())
