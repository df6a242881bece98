"""The ingress knows a local model by its tokenizer, its deployment, and what its engine has said."""

import asyncio
import hashlib
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from deployments.adapter.actor import AdapterModel
from deployments.cluster.destination import Destination
from deployments.cluster.replica_status import Replicas, ReplicaStatus
from deployments.engine.settings import EnginePlan
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.catalog.batcher import Batcher
from deployments.ingress.catalog.fair_queue import FairQueue
from deployments.ingress.catalog.lora_versions import LoraVersions
from deployments.ingress.catalog.quarantine import Quarantine
from deployments.ingress.catalog.replica_client import ReplicaClient
from deployments.speech.recordings import check_can_transcribe
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.keys import Key
from gateway.config.models import ModelSpec
from gateway.config.window import window_of
from gateway.conversation import Task
from gateway.errors import ConfigError, GatewayError, unavailable
from gateway.formats.families import jinja_template
from gateway.loading import load_model, uses_xgrammar
from gateway.pooling.inputs import InputBuilder, PoolingInput
from gateway.preprocess.limits import ModelFacts
from gateway.preprocess.prompts import PromptBuilder
from gateway.speech.whisper import Whisper
from gateway.tokenizer import Tokenizer, fingerprint, tokenizer_of

_FACTS_WAIT_S = 10
_LISTING_WAIT_S = 3


class LocalModel(ABC):
    prompts: PromptBuilder

    def __init__(self, plan: EnginePlan, handle: Any, status: ReplicaStatus, grammars: GrammarChecker) -> None:
        self.name = plan.model.name
        self.spec = plan.model
        self._plan = plan
        self._status = status
        self.handle = handle
        self._app = handle.app_name
        self.fair_queue = FairQueue(self.name, plan.slots, status)
        self.replicas = ReplicaClient(self.spec, handle, self.fair_queue)
        try:
            self._load(tokenizer_of(self.spec), grammars)
        except (OSError, ValueError) as error:
            raise ConfigError(f"model '{self.name}': {error}") from None
        self.last_facts: ModelFacts | None = None
        self._declared_window = window_of(self.spec, plan.settings, plan.device)
        self._asking: asyncio.Task[None] | None = None

    @abstractmethod
    def _load(self, tokenizer: Tokenizer, grammars: GrammarChecker) -> None: ...

    def known_facts(self) -> ModelFacts | None:
        """Return what the engine has said, and ask it at the first use. A model that has given way is not woken."""
        if self.last_facts:
            return self.last_facts
        replicas = self._status.last[self.name]
        if replicas.gives_way and not replicas.ready and self._declared_window:
            return ModelFacts.before_start(self._declared_window, self._plan.slots)
        self.wake()
        return None

    def wake(self) -> None:
        """Ask a replica for its facts. A model with no replica gets one, unless others are busy in its room."""
        if self._asking is None or self._asking.done():
            self._asking = spawn(self._ask_facts(), detached=True)

    async def facts(self, wait_s: float = _FACTS_WAIT_S) -> ModelFacts:
        """Return the known facts, or else wait for the engine's."""
        return self.known_facts() or await self._engines_facts(wait_s)

    async def facts_of_engine(self, is_live: bool) -> ModelFacts:
        """Return what the engine says, and have the model loaded for that if need be."""
        if self.last_facts:
            return self.last_facts
        with self.replicas.needed(is_live):
            return await self._engines_facts(wait_s=None)

    async def _engines_facts(self, wait_s: float | None) -> ModelFacts:
        self.wake()
        if self._asking:
            await asyncio.wait([self._asking], timeout=wait_s)
        if self.last_facts is None:
            raise unavailable(
                "The model has no free replica, so its context length is not known yet.", "model_unavailable"
            )
        return self.last_facts

    @property
    def vllm_warning(self) -> str | None:
        if self.last_facts is None:
            return None
        return self.last_facts.vllm_warning

    def ready_at(self, first_call: Destination | None) -> float | None:
        """Return until when a request has waited for a replica to start. Ask this when its first call has ended."""
        if first_call and first_call.replica:
            return first_call.replica_since
        if self._status.last[self.name].ready:
            return None
        return time.monotonic()

    async def window(self) -> int | None:
        """Return the context length, and wake no model for it. With no replica, its files tell, if they can."""
        with suppress(GatewayError):
            if self.last_facts or (await self.replica_counts()).ready:
                facts = await self.facts(_LISTING_WAIT_S)
                return facts.window
        return self._declared_window

    async def plan_for_other_weights(self) -> EnginePlan | None:
        """Return this model with a replica's weights, if no replica has its own, as after a folder is overwritten."""
        try:
            async with asyncio.timeout(_FACTS_WAIT_S):
                theirs, _ = await self.replicas.describe()
        except Exception:
            return None  # the request that was refused comes back, and asks again
        if theirs.for_replicas != self.spec.for_replicas or theirs.checkpoint == self.spec.checkpoint:
            return None
        return replace(self._plan, model=self.spec.with_weights_of(theirs))

    async def replica_counts(self) -> Replicas:
        """Ask the controller. While that is away, its last word stands, less the replicas that are out of reach."""
        try:
            return (await self._status.read())[self.name]
        except GatewayError:
            last = self._status.last[self.name]
            if last.app is None:  # it has never spoken of this model
                raise
            return last

    def is_removed(self, replicas: Replicas) -> bool:
        """Tell whether it is gone or has moved to another application. Serve would keep its calls waiting for ever."""
        return replicas.app not in (None, self._app)

    def shortfall(self, replicas: Replicas) -> str | None:
        """Say what the cluster lacks for a replica, if that is known."""
        if not replicas.cluster:
            return None
        return replicas.cluster.shortfall(self._plan)

    def why_down(self, replicas: Replicas, key: Key) -> str:
        if not key.may_use(self.name):  # such as a key that has only a LoRA of it
            return "A model is down."
        if replicas.swap and replicas.swap.failure:
            return f"The model '{self.name}' failed to start. The gateway's status has the cause."
        shortfall = self.shortfall(replicas)
        if replicas.swap and replicas.swap.lacks_room:
            shortfall = shortfall or "there is no room for it beside the models that do not give way"
        elif replicas.swap and replicas.swap.waits_for:
            shortfall = "it waits for other models to give way"
        if shortfall:
            return f"The model '{self.name}' has no ready replica: {shortfall}."
        return f"The model '{self.name}' has no ready replica."

    async def _ask_facts(self) -> None:
        try:
            spec, facts = await self.replicas.describe()
        except Exception as error:
            logger.warning(
                "Could not read the limits of model '%s' from a replica: %s", self.name, type(error).__name__
            )
            return
        if spec.for_replicas == self.spec.for_replicas:  # during an update, a replica of the last config may answer
            self.last_facts = facts
            self.fair_queue.slots = facts.slots


class GenerativeModel(LocalModel):
    def _load(self, tokenizer: Tokenizer, grammars: GrammarChecker) -> None:
        self.quarantine = Quarantine()
        vocabulary = fingerprint(tokenizer)
        self.vocabulary = vocabulary
        check = None
        if uses_xgrammar(self.spec):  # with another backend, the replica's own check of a grammar must do
            check = grammars.for_model(tokenizer)
        self.chat = load_model(self.spec, self._plan.chat_template, check)
        self.prompts = self.chat.prompts
        version = f"{self.spec.for_replicas!r}{self._plan.chat_template}{vocabulary}{self.spec.weights}"
        self.fingerprint = _fingerprint_of(version)
        self.loras = LoraVersions(self.spec, self._app)
        self.in_adapter = AdapterModel(tokenizer.backend_tokenizer.to_str(), vocabulary, self.spec, self.chat.format)
        logger.info("Model '%s' has %s.", self.name, self.chat.format)
        for warning in self.chat.warnings:
            logger.warning("Model '%s': %s", self.name, warning)

    def fingerprint_with(self, lora: str | None) -> str | None:
        """Return the `system_fingerprint` of a reply. `lora` is what `self.loras` has pinned."""
        if lora is None:
            return self.fingerprint
        if lora.endswith("@"):  # its version is not known
            return None
        return _fingerprint_of(self.fingerprint + lora)


def _fingerprint_of(version: str) -> str:
    return f"fp_{hashlib.sha256(version.encode()).hexdigest()[:10]}"


class PoolingModel(LocalModel):
    def _load(self, tokenizer: Tokenizer, grammars: GrammarChecker) -> None:
        self.prompts = PromptBuilder(tokenizer, jinja_template(tokenizer, None))
        self.inputs = InputBuilder(tokenizer, self.spec.task == "rerank", self.spec.token_input)
        self._batchers: dict[tuple[int, str | None], Batcher] = {}

    async def pool(self, shard: list[PoolingInput], to: Destination, failovers: int, key: str | None) -> list[bytes]:
        if (failovers, key) not in self._batchers:
            send = partial(self.replicas.pool, failovers=failovers, key=key)
            self._batchers[failovers, key] = Batcher(send, lambda: self._status.recent()[self.name].ready)
        return await self._batchers[failovers, key].pool(shard, to)


class SpeechModel(LocalModel):
    def _load(self, tokenizer: Tokenizer, grammars: GrammarChecker) -> None:
        check_can_transcribe()
        self.prompts = PromptBuilder(tokenizer, None)
        self.whisper = Whisper(self.spec, tokenizer)


Loaded = GenerativeModel | PoolingModel | SpeechModel
KINDS: dict[Task, type[Loaded]] = {
    "generate": GenerativeModel,
    "embed": PoolingModel,
    "rerank": PoolingModel,
    "transcribe": SpeechModel,
}


@dataclass(frozen=True)
class LoraModel:
    base: GenerativeModel
    source: str


@dataclass
class UnloadedModel:
    """This is a model whose tokenizer and template this ingress is still loading, or could not load."""

    spec: ModelSpec
    tried: asyncio.Event | None = None  # is set when there is no more to wait for

    def refusal(self) -> GatewayError:
        return unavailable(f"The model '{self.spec.name}' is not loaded.", "model_unavailable")
