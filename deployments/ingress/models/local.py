"""A model as the ingress knows it: its tokenizer, its deployment, and what its engine has said."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import msgpack
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from deployments.adapter.actor import AdapterModel
from deployments.cluster.replica_status import Replicas, ReplicaStatus
from deployments.engine.settings import EnginePlan
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.models.batcher import Batcher
from deployments.ingress.models.fair_queue import FairQueue, overloaded
from deployments.ingress.models.quarantine import Quarantine
from deployments.link.messages import Fault
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.keys import Key
from gateway.errors import ConfigError, GatewayError, unavailable
from gateway.formats.families import jinja_template
from gateway.loading import load_model, uses_xgrammar
from gateway.pooling.inputs import InputBuilder, PoolingInput
from gateway.preprocess.limits import ModelFacts
from gateway.preprocess.prompts import PromptBuilder
from gateway.routing.prefix_hashes import NO_PREFIX, PrefixHashes
from gateway.tokenizer import Tokenizer, fingerprint, tokenizer_of

# Serve's gRPC calls take 4 MiB. Larger jobs go as actor calls, through the object store.
_MAX_GRPC_BYTES = 3 << 20
_FACTS_WAIT_S = 10


class LocalModel(ABC):
    prompts: PromptBuilder

    def __init__(self, plan: EnginePlan, handle: Any, replicas: ReplicaStatus, grammars: GrammarChecker) -> None:
        self.name = plan.model.name
        self.spec = plan.model
        self._plan = plan
        self._handle = handle
        self._replicas = replicas
        self.fair_queue = FairQueue(self.name, plan.slots, replicas)
        try:
            self._load(tokenizer_of(self.spec), grammars)
        except (OSError, ValueError) as error:
            raise ConfigError(f"model '{self.name}': {error}") from None
        self.last_facts: ModelFacts | None = None
        self._asking: asyncio.Task[None] | None = None

    @abstractmethod
    def _load(self, tokenizer: Tokenizer, grammars: GrammarChecker) -> None: ...

    def known_facts(self) -> ModelFacts | None:
        """Asks in the background on first use, so that a model scaled to zero is not woken sooner."""
        if self.last_facts is None:
            self.wake()
        return self.last_facts

    def wake(self) -> None:
        """A call that waits is what makes Serve scale a model up from zero."""
        if self._asking is None or self._asking.done():
            self._asking = spawn(self._ask_facts(), detached=True)

    async def facts(self, wait_s: float | None = _FACTS_WAIT_S) -> ModelFacts:
        if self.known_facts() is None and self._asking:
            await asyncio.wait([self._asking], timeout=wait_s)
        if self.last_facts is None:
            raise unavailable("The model has no replica free to describe it.", "model_unavailable")
        return self.last_facts

    def shortfall(self, replicas: Replicas) -> str | None:
        return replicas.cluster.shortfall(self._plan) if replicas.cluster else None

    def absence(self, replicas: Replicas, key: Key) -> str:
        if not key.may_use(self.name):  # such as a key that has only a LoRA adapter of it
            return "A model is down."
        cause = f": {shortfall}" if (shortfall := self.shortfall(replicas)) else ""
        return f"The model '{self.name}' has no ready replica{cause}."

    async def call(self, method: str, work: Any, prefix: PrefixHashes = NO_PREFIX, key: str | None = None) -> Any:
        """What the replica's method returns, or a Fault. With a `key`, it waits its turn among those of others."""
        try:
            async with self.fair_queue.turn(key) if key else nullcontext(0) as priority:
                return await self._call(method, work, prefix, priority)
        except GatewayError as error:
            return Fault.of(error)

    async def _call(self, method: str, work: Any, prefix: PrefixHashes, priority: int) -> Any:
        encoded = msgpack.encode(work)
        handle = self._handle.options(_by_reference=True) if len(encoded) > _MAX_GRPC_BYTES else self._handle
        response = None
        try:
            response = getattr(handle, method).remote(encoded, prefix=prefix, priority=priority)
            return await response
        except asyncio.CancelledError:
            if response is not None:
                response.cancel()
            raise
        except Exception as error:
            return Fault.of(self._blame(error))

    async def ask(self, method: str, work: Any, failovers: int, key: str | None = None) -> Any:
        """For a call that may be repeated whole."""
        for _ in range(failovers + 1):
            if not isinstance(result := await self.call(method, work, key=key), Fault):
                return result
            if result.code != "replica_lost":
                break
        raise result.error()

    async def _ask_facts(self) -> None:
        try:
            spec, facts = await self._handle.describe.remote()
        except Exception as error:
            logger.warning("Model '%s' did not describe itself: %s", self.name, type(error).__name__)
            return
        if spec == self.spec:  # during an update, a replica of the last config may answer
            self.last_facts, self.fair_queue.slots = facts, facts.slots

    def _blame(self, error: Exception) -> GatewayError:
        if isinstance(error, BackPressureError):
            return overloaded()
        if isinstance(error, DeploymentUnavailableError):
            return unavailable("The model failed to start.", "model_unavailable")
        logger.warning("A call to model '%s' failed.", self.name, exc_info=not isinstance(error, RayActorError))
        return unavailable("The model's replica was lost.", "replica_lost")


class GenerativeModel(LocalModel):
    def _load(self, tokenizer: Tokenizer, grammars: GrammarChecker) -> None:
        self.quarantine = Quarantine()
        # With another backend, the replica's own check of a grammar must do.
        check = grammars.for_model(self.spec) if uses_xgrammar(self.spec) else None
        self.chat = load_model(self.spec, self._plan.chat_template, check)
        self.prompts, self.output = self.chat.prompts, self.chat.output
        logger.info("Model '%s' has %s.", self.name, self.chat.format)
        for warning in self.chat.warnings:
            logger.warning("Model '%s': %s", self.name, warning)

    def for_adapter(self) -> AdapterModel:
        tokenizer = self.prompts.tokenizer
        return AdapterModel(tokenizer.backend_tokenizer.to_str(), fingerprint(tokenizer), self.spec, self.chat.format)


class PoolingModel(LocalModel):
    def _load(self, tokenizer: Tokenizer, grammars: GrammarChecker) -> None:
        self.prompts = PromptBuilder(tokenizer, jinja_template(tokenizer, None))
        self.inputs = InputBuilder(tokenizer, takes_pairs=self.spec.task == "rerank")
        self._batchers: dict[tuple[int, str | None], Batcher] = {}

    async def pool(self, shard: list[PoolingInput], failovers: int, key: str | None) -> list[bytes]:
        if (failovers, key) not in self._batchers:
            send = partial(self.ask, "pool", failovers=failovers, key=key)
            self._batchers[failovers, key] = Batcher(send, lambda: self._replicas.recent()[self.name].ready)
        return await self._batchers[failovers, key].pool(shard)


@dataclass(frozen=True)
class LoraModel:
    base: GenerativeModel
    source: str
