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
from deployments.log import logger
from gateway.config import LiveConfig, read_live_config
from gateway.conversation import Conversation, Prompt, plan_reply
from gateway.errors import ConfigError, unsupported
from gateway.names import ModelNames
from gateway.preprocess.limits import check_fit
from gateway.protocols import PROTOCOLS, catalog, tokens
from gateway.protocols.wire import parse_body

Result = TypeVar("Result")

# Below this, the work is shorter than a hand-off to a thread.
_INLINE_BODY_BYTES = 2 << 10


async def _compute(body: bytes, work: Callable[[], Result]) -> Result:
    return work() if len(body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(work)


class Service:
    def __init__(self, models: list[LocalModel], app_name: str, fast_path: bool) -> None:
        self._models = {model.name: model for model in models}
        self.adapter = AdapterKeeper({model.name: model.for_adapter() for model in models})
        self._replicas = ReplicaCounts(app_name)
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
        self._is_configured, self._config_error = True, None

    async def generation(self, protocol: str, body: bytes) -> Generation:
        model, conversation, prompts = await _compute(body, lambda: self._preprocess(protocol, body))
        token_ids = [prompt.token_ids for prompt in prompts]
        # The replica checks again. Checking here too refuses a request before it queues.
        if facts := model.known_facts():
            check_fit(token_ids, conversation.sampling, facts, PROTOCOLS[protocol].input_param)
        plan = plan_reply(protocol, conversation, prompts, uuid.uuid4().hex, time.time())
        return Generation(model, conversation, token_ids, plan, await self.adapter.link(), self._config)

    async def tokenize(self, body: bytes) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            request = parse_body(body)
            (prompt,) = self._model_of(request).prompts.build(tokens.read_tokenize(request))
            return tokens.tokenize_body(prompt.token_ids)

        return await _compute(body, work)

    async def detokenize(self, body: bytes) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            request = parse_body(body)
            text = self._model_of(request).prompts.decode(tokens.read_detokenize(request), "tokens")
            return tokens.detokenize_body(text)

        return await _compute(body, work)

    def models(self) -> dict[str, Any]:
        return catalog.model_list_body(self._names.listed, self._started_at)

    def model(self, name: str) -> dict[str, Any]:
        self._names.resolve(name)
        return catalog.model_body(name, self._started_at)

    async def props(self, name: str | None) -> dict[str, Any]:
        name = name or self._names.first()
        model = self._resolve(name)
        facts = await model.facts()
        replicas = (await self._replicas.read())[model.name]
        template = model.prompts.template
        return catalog.props_body(name, facts, replicas.ready, template.source if template else "")

    async def health(self) -> dict[str, Any]:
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
        }

    def _preprocess(self, protocol: str, body: bytes) -> tuple[LocalModel, Conversation, list[Prompt]]:
        conversation = PROTOCOLS[protocol].read(parse_body(body))
        model = self._resolve(conversation.model)
        if conversation.may_call_tools:
            raise unsupported(
                "tools", "Tool calls are not parsed. With tool_choice 'none', tools only inform the prompt."
            )
        return model, conversation, model.prompts.build(conversation.input)

    def _resolve(self, name: str) -> LocalModel:
        return self._models[self._names.resolve(name)]

    def _model_of(self, request: dict[str, Any]) -> LocalModel:
        return self._resolve(tokens.OptionalModel.read(request).model or self._names.first())
