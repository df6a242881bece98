"""The ingress adds, replaces and removes local models while it serves the others.

A changed model stays in use as it is until a replica of its new version is ready, or until it has no replica left.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from deployments.cluster.pins import pinned
from deployments.cluster.placement import place
from deployments.engine.settings import EnginePlan
from deployments.grammar.checker import GrammarChecker
from deployments.ingress.catalog.local import KINDS, GenerativeModel, Loaded, LocalModel, UnloadedModel
from deployments.ingress.runtime import Runtime
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.util.gc_tuning import paused_garbage_collector
from deployments.util.log import logger
from deployments.util.tasks import spawn, supervise
from gateway.config.models import ModelSpec, read_chat_template
from gateway.config.tasks import with_task
from gateway.errors import ConfigError, GatewayError
from gateway.tokenizer import forget_tokenizers

_POLL_S = 0.5
_RETRY_S = 30
_FACTS_WAIT_S = 1


@dataclass
class _Version:
    """This is the version of a model that the config asks for."""

    spec: ModelSpec
    tried: asyncio.Event = field(default_factory=asyncio.Event)  # to load it
    loaded: Loaded | None = None
    problem: str | None = None
    task: asyncio.Task[None] | None = None


class LocalModels:
    def __init__(
        self, runtime: Runtime, adapter: AdapterSupervisor, grammars: GrammarChecker, on_change: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._adapter = adapter
        self._grammars = grammars
        self._on_change = on_change
        self._loader = ThreadPoolExecutor(1)  # one, since transformers' lazy imports are not safe in two
        self._wanted: dict[str, _Version] = {}
        self._following: dict[str, asyncio.Task[None]] = {}
        self._has_started = False
        self.bundled: list[ModelSpec] = []  # those in the ingress's own application, which never change
        self.in_use: dict[str, Loaded | UnloadedModel] = {}
        self.being_added: set[str] = set()  # since this ingress started, and not yet seen ready

    @property
    def loaded(self) -> dict[str, Loaded]:
        return {name: model for name, model in self.in_use.items() if isinstance(model, LocalModel)}

    def problem_of(self, name: str) -> str | None:
        if name not in self._wanted:
            return None
        return self._wanted[name].problem

    def is_changing(self, name: str) -> bool:
        return name in self._wanted and self.in_use[name] is not self._wanted[name].loaded

    async def learn_facts(self) -> None:
        """Ask the running models that no request has used yet for their facts. This wakes none, and waits little."""
        counts = self._runtime.replicas.last
        unknown = [model for name, model in self.loaded.items() if model.last_facts is None and counts[name].ready]
        await asyncio.gather(*(model.facts(_FACTS_WAIT_S) for model in unknown), return_exceptions=True)

    async def load_bundled(self, plans: list[EnginePlan], handles: list[Any]) -> None:
        self.bundled = [plan.model for plan in plans]
        for plan, handle in zip(plans, handles, strict=True):
            self.in_use[plan.model.name] = await self._load(plan, handle)

    def configure(self, specs: list[ModelSpec]) -> None:
        """Start loading the models that are new or have changed, and drop those that are gone."""
        wanted = {spec.name: spec for spec in specs}
        for name in self._wanted.keys() - wanted.keys():
            self._stop(self._wanted.pop(name))
            self.being_added.discard(name)
            del self.in_use[name]
        for name, spec in wanted.items():
            last = self._wanted.get(name)
            if last and last.spec == spec:
                continue
            version = _Version(spec)
            self._wanted[name] = version
            if last:
                self._stop(last)
            elif self._has_started:
                self.being_added.add(name)
                self._runtime.replicas.forget(name)
            if not isinstance(self.in_use.get(name), LocalModel):
                self.in_use[name] = UnloadedModel(spec, version.tried)
            version.task = supervise(self._bring_in(version), "the loader of a model")
        names = [*(spec.name for spec in self.bundled), *wanted]  # the first model is the default on some routes
        self.in_use = {name: self.in_use[name] for name in names}

    async def finish_starting(self) -> None:
        """Keep a new ingress from serving before it has its models. One that cannot load does not stop the rest."""
        if not self._has_started:
            for version in self._wanted.values():
                await version.tried.wait()
            self._has_started = True

    async def switch_now(self, name: str) -> None:
        """Switch to the model's newest version, since a replica has refused a request for the one in use."""
        version = self._wanted.get(name)
        if version:
            await version.tried.wait()
            if self.in_use.get(name) is not version.loaded:
                self._use(version)
                return
        if name not in self._following or self._following[name].done():
            self._following[name] = spawn(self._follow_weights(name), detached=True)
        await asyncio.wait([self._following[name]])

    async def _follow_weights(self, name: str) -> None:
        """Load the model again if its replicas started from an overwritten folder, so that its fingerprint follows."""
        model = self.loaded.get(name)
        if model is None:
            return
        plan = await model.plan_for_other_weights()
        if plan is None:
            return
        logger.warning("The replicas of model '%s' have other weights than before, so it is loaded again.", name)
        forget_tokenizers()
        successor = await self._load_pinned(plan, model.handle)
        if self.in_use.get(name) is model:
            version = self._wanted.get(name)
            if version and version.loaded is model:
                version.loaded = successor
            self.in_use[name] = successor
            self._on_change()

    def stop(self) -> None:
        for version in self._wanted.values():
            self._stop(version)

    def _stop(self, version: _Version) -> None:
        version.tried.set()
        if version.task:
            version.task.cancel()

    def _use(self, version: _Version) -> None:
        if version.loaded and self._wanted.get(version.spec.name) is version:
            self.in_use[version.spec.name] = version.loaded
            self._on_change()

    async def _bring_in(self, version: _Version) -> None:
        name = version.spec.name
        model = await self._load_until_it_works(version)
        if isinstance(self.in_use[name], UnloadedModel):
            self._use(version)
        version.tried.set()
        while await self._old_version_serves(model):
            model.wake()  # any replica may answer, and only one of this version gives it its facts
            await asyncio.sleep(_POLL_S)
        self._use(version)
        await self._when_ready(model)

    async def _old_version_serves(self, new: Loaded) -> bool:
        if self.in_use[new.name] is new or new.last_facts is not None:
            return False
        try:
            replicas = await new.replica_counts()
        except GatewayError:  # the controller does not answer, so nothing is known to have changed
            return True
        return replicas.ready > 0

    async def _load_until_it_works(self, version: _Version) -> Loaded:
        while version.loaded is None:
            try:
                plan, handle = await asyncio.to_thread(self._plan_and_handle, version.spec)
                version.loaded = await self._load(plan, handle)
                version.problem = None
            except Exception as error:
                version.problem = _problem_of(version.spec, error)
                logger.error("A model did not load, and will be tried again: %s", version.problem)
                version.tried.set()
                await asyncio.sleep(_RETRY_S)
        return version.loaded

    def _plan_and_handle(self, spec: ModelSpec) -> tuple[EnginePlan, Any]:
        if self._has_started:
            forget_tokenizers()
        (plan,) = place([spec], [read_chat_template(spec)], self._runtime.nodes())
        return plan, self._runtime.handle_of(spec.name)

    async def _load(self, plan: EnginePlan, handle: Any) -> Loaded:
        model = await asyncio.get_running_loop().run_in_executor(self._loader, pinned, plan.model, handle.app_name)
        return await self._load_pinned(replace(plan, model=model), handle)

    async def _load_pinned(self, plan: EnginePlan, handle: Any) -> Loaded:
        def load() -> Loaded:
            resolved = replace(plan, model=with_task(plan.model))
            kind = KINDS[resolved.model.task]
            with paused_garbage_collector():
                return kind(resolved, handle, self._runtime.replicas, self._grammars)

        model = await asyncio.get_running_loop().run_in_executor(self._loader, load)
        if isinstance(model, GenerativeModel):
            await self._adapter.add(model.in_adapter)
        return model

    async def _when_ready(self, model: Loaded) -> None:
        while True:
            with suppress(GatewayError):
                replicas = await model.replica_counts()
                if replicas.ready or not replicas.wanted:
                    break
            await asyncio.sleep(_POLL_S)
        self.being_added.discard(model.name)


def _problem_of(spec: ModelSpec, error: Exception) -> str:
    cause = getattr(error, "cause", error)  # Ray wraps an error that the stream adapter has raised
    if isinstance(cause, ConfigError):
        return str(cause)
    return f"model '{spec.name}': {cause}"
