"""A `Registry` has the models of one config, as each key sees them. Each change makes a new one."""

from collections.abc import Mapping

from deployments.ingress.catalog.local import (
    GenerativeModel,
    Loaded,
    LocalModel,
    LoraModel,
    UnloadedModel,
)
from deployments.ingress.catalog.upstream import Upstream
from gateway.access.keys import Key
from gateway.config.live import LiveConfig
from gateway.conversation import Task
from gateway.errors import GatewayError
from gateway.routing.aliases import ModelNames

Model = Loaded | LoraModel | UnloadedModel | Upstream


class Registry:
    def __init__(
        self,
        local: Mapping[str, Loaded | UnloadedModel],
        upstreams: Mapping[str, Upstream],
        config: LiveConfig,
    ) -> None:
        loras = {name: _lora_of(local[lora.model], lora.source) for name, lora in config.adapters.items()}
        self._loaded = [model for model in local.values() if isinstance(model, LocalModel)]
        self._served: dict[str, Model] = {**local, **loras, **upstreams}
        self._fallbacks = config.fallbacks
        self.names = ModelNames(self._served, config.aliases)

    def named(self, alias: str, key: Key) -> Model:
        return self._served[self.names.resolve(alias, key)]

    def with_fallbacks(self, alias: str, key: Key) -> dict[str, Model]:
        asked = self.names.resolve(alias, key)
        names = [asked, *self._fallbacks.get(asked, ())]
        return {name: self._served[name] for name in names if key.may_use(name)}

    def default_for(self, task: Task | None, key: Key, fills_code: bool) -> str | None:
        """Pick a model for a request that names none, as vLLM's and llama.cpp's clients may send."""
        fitting = self._loaded_for(task, key)
        if fills_code:
            fitting = [model for model in fitting if model.prompts.infill] or fitting
        if not fitting:
            return None
        return fitting[0].name

    def first(self, key: Key) -> str:
        """Return the key's first model. One that generates comes first, since an editor wants that one's window."""
        generating = self._loaded_for("generate", key)
        if generating:
            return generating[0].name
        return self.names.first(key)

    def base_of(self, alias: str, key: Key) -> LocalModel | None:
        """Return the local model whose replicas serve this name, if there is one."""
        model = self.named(alias, key)
        if isinstance(model, LoraModel):
            return model.base
        if isinstance(model, LocalModel):
            return model
        return None

    def local(self, alias: str | None, key: Key) -> LocalModel:
        """Return the model for a route that serves only local ones, or raise."""
        alias = alias or self.first(key)
        named = self.named(alias, key)
        if isinstance(named, UnloadedModel):
            raise named.refusal()
        model = self.base_of(alias, key)
        if model is None:
            message = f"The model '{alias}' is relayed, and this route serves only local models."
            raise GatewayError(message, 400, "unsupported_route", "model")
        return model

    def _loaded_for(self, task: Task | None, key: Key) -> list[LocalModel]:
        return [model for model in self._loaded if model.spec.task == task and key.may_use(model.name)]


def _lora_of(base: Loaded | UnloadedModel, source: str) -> Model:
    if isinstance(base, GenerativeModel):
        return LoraModel(base, source)
    if isinstance(base, LocalModel):  # the version in use, whose successor takes LoRAs
        return UnloadedModel(base.spec)
    return base
