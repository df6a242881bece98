"""The work of every route, apart from how its caller reached it."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from deployments.ingress.adapter_keeper import AdapterKeeper
from deployments.ingress.generation import Generation
from deployments.ingress.local_model import LocalModel
from deployments.ingress.replicas import ReplicaCounts
from deployments.ingress.stored_responses import StoredResponses
from deployments.log import logger
from gateway.config import LiveConfig, read_live_config
from gateway.conversation import Conversation, plan_reply
from gateway.errors import ConfigError
from gateway.names import ModelNames
from gateway.preprocess.limits import check_fit
from gateway.protocols import PROTOCOLS, catalog, tokens
from gateway.protocols.wire import parse_body

Json = dict[str, Any]
Result = TypeVar("Result")

# Below this, the work is shorter than a hand-off to a thread.
_INLINE_BODY_BYTES = 2 << 10


async def _compute(is_small: bool, work: Callable[[], Result]) -> Result:
    return work() if is_small else await asyncio.to_thread(work)


class Service:
    def __init__(self, models: list[LocalModel], app_name: str, fast_path: bool) -> None:
        self._models = {model.name: model for model in models}
        self.adapter = AdapterKeeper({model.name: model.for_adapter() for model in models})
        self._replicas = ReplicaCounts(app_name)
        self.stored = StoredResponses(self._replicas)
        self._fast_path = fast_path
        self._started_at = int(time.time())
        self._config = LiveConfig()
        self._names = ModelNames(self._models, {})
        self._is_configured = False
        self._config_error: str | None = None

    def configure(self, user_config: Any) -> None:
        """A running ingress outlives a bad config. A new one must not start with it."""
        try:
            self._config = read_live_config(user_config, self._models)
        except ConfigError as error:
            if not self._is_configured:
                raise
            self._config_error = str(error)
            logger.error("Keeping the last good config, since the new one is bad: %s", error)
            return
        self._names = ModelNames(self._models, self._config.aliases)
        self.stored.configure(self._config.store)
        self._is_configured, self._config_error = True, None

    def stop(self) -> None:
        self.adapter.stop()
        self.stored.stop()

    async def generation(self, protocol: str, body: bytes, implied: Json) -> Generation:
        """`implied` holds the request's fields that its route stands for."""
        request, is_small = await self._request(protocol, body, implied)
        save = await self.stored.saving(request) if protocol == "responses" else None
        model, conversation = await _compute(is_small, lambda: self._read(protocol, request))
        # The replica checks again. Checking here too refuses a request before it queues.
        facts, param = model.known_facts(), PROTOCOLS[protocol].input_param
        if facts:
            model.prompts.check_length(conversation.input, facts.window, param)
        prompts = await _compute(is_small, lambda: model.prompts.build(conversation.input))
        token_ids = [prompt.token_ids for prompt in prompts]
        if facts:
            check_fit(token_ids, conversation.sampling, facts, param)
        parsing = await _compute(is_small, lambda: model.output.parsing(conversation, token_ids[0]))
        constraint = None
        if model.output.may_constrain(conversation):
            constraint = await asyncio.to_thread(model.output.constraint, conversation)
        plan = plan_reply(protocol, conversation, prompts, parsing, uuid.uuid4().hex, time.time())
        link = await self.adapter.link()
        return Generation(model, conversation, token_ids, constraint, plan, link, self._config, save)

    async def count_tokens(self, protocol: str, body: bytes, implied: Json) -> Any:
        request, is_small = await self._request(protocol, body, implied)
        model, conversation = await _compute(is_small, lambda: self._read(protocol, request))
        (prompt,) = await _compute(is_small, lambda: model.prompts.build(conversation.input))
        return PROTOCOLS[protocol].count_body(len(prompt.token_ids))

    async def tokenize(self, body: bytes) -> Json:
        def work() -> Json:
            request = parse_body(body)
            (prompt,) = self._model_of(request).prompts.build(tokens.read_tokenize(request))
            return tokens.tokenize_body(prompt.token_ids)

        return await _compute(len(body) <= _INLINE_BODY_BYTES, work)

    async def detokenize(self, body: bytes) -> Json:
        def work() -> Json:
            request = parse_body(body)
            text = self._model_of(request).prompts.decode(tokens.read_detokenize(request), "tokens")
            return tokens.detokenize_body(text)

        return await _compute(len(body) <= _INLINE_BODY_BYTES, work)

    def models(self, style: catalog.Style = "openai") -> Json:
        return catalog.model_list_body(style, [self.model(name, style) for name in self._names.listed])

    def model(self, name: str, style: catalog.Style = "openai") -> Json:
        return catalog.model_body(style, name, self._started_at, self._resolve(name).last_facts)

    async def props(self, name: str | None) -> Json:
        name = name or self._names.first()
        model = self._resolve(name)
        facts = await model.facts()
        replicas = (await self._replicas.read())[model.name]
        template = model.prompts.template
        return catalog.props_body(name, facts, replicas.ready, template.source if template else "")

    async def health(self) -> Json:
        counts = await self._replicas.read()
        down = [name for name in self._models if counts[name].wanted and not counts[name].ready]
        problems = [f"The model '{name}' has no ready replica." for name in down]
        if not self.adapter.is_up:
            problems.append("The stream adapter is starting again.")
        return {
            "status": "unavailable" if problems else "ok",
            "problems": problems,
            "ready_replicas": {name: counts[name].ready for name in self._models},
            "fast_path": self._fast_path,
            "config_error": self._config_error,
            "store": self.stored.state,
        }

    async def _request(self, protocol: str, body: bytes, implied: Json) -> tuple[Json, bool]:
        """The whole request, and whether it is small."""
        sent = parse_body(body) | implied
        request = await self.stored.filled_in(sent) if protocol == "responses" else sent
        return request, request is sent and len(body) <= _INLINE_BODY_BYTES

    def _read(self, protocol: str, request: Json) -> tuple[LocalModel, Conversation]:
        conversation = PROTOCOLS[protocol].read(request)
        model = self._resolve(conversation.model)
        model.output.check_tools(conversation)
        return model, conversation

    def _resolve(self, name: str) -> LocalModel:
        return self._models[self._names.resolve(name)]

    def _model_of(self, request: Json) -> LocalModel:
        return self._resolve(tokens.OptionalModel.read(request).model or self._names.first())
