"""The `Catalog` has the live config, and the keys, guards, local models and upstreams that it names."""

from collections import defaultdict

from deployments.grammar.checker import GrammarChecker
from deployments.ingress.catalog.access import Access
from deployments.ingress.catalog.activity import Activity
from deployments.ingress.catalog.guards import Guards
from deployments.ingress.catalog.local import UnloadedModel
from deployments.ingress.catalog.local_models import LocalModels
from deployments.ingress.catalog.registry import Model, Registry
from deployments.ingress.catalog.upstream import Upstreams
from deployments.ingress.catalog.waiting import waiting_for_model
from deployments.ingress.runtime import Runtime
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.util.log import logger
from gateway.access.caller import Caller
from gateway.access.keys import Key, not_revoked_by
from gateway.config.live import LiveConfig
from gateway.config.reading import read_live_config
from gateway.config.variables import guard_with_variables
from gateway.errors import ConfigError, GatewayError


class Catalog:
    def __init__(self, runtime: Runtime, adapter: AdapterSupervisor, grammars: GrammarChecker) -> None:
        self.replicas = runtime.replicas
        self.config = LiveConfig()
        self.config_error: str | None = None  # of the last edit, if it was refused
        self.access = Access(runtime.replicas)
        self.local = LocalModels(runtime, adapter, grammars, self._rebuild_registry)
        self.upstreams = Upstreams()
        self.guards = Guards(runtime.app_handle, self.access)
        self.activities: defaultdict[str, Activity] = defaultdict(Activity)  # by the name of a model
        self._rebuild_registry()

    def configure(self, user_config: object) -> None:
        """Take a new config, or raise `ConfigError` and change nothing. Its local models load in the background."""
        config = read_live_config(user_config, self.local.bundled)
        self.access.check_change(config)
        guards = [guard_with_variables(guard) for guard in config.guards]
        self.upstreams.configure(config.upstreams)
        self.guards.configure(guards)
        self._use(config)
        self.config_error = None
        self.local.configure(config.models)
        self._rebuild_registry()

    def refuse(self, user_config: object, error: ConfigError) -> None:
        """Keep the last good config, but revoke the keys that the refused one has left out."""
        logger.error("The new config is invalid, so the last good one stays in use: %s", error)
        self.config_error = str(error)
        kept = []
        revoked = []
        for key in self.config.keys or ():
            hashes = not_revoked_by(user_config, key.sha256)
            if hashes:
                kept.append(key.model_copy(update={"sha256": hashes}))
            if len(hashes) < len(key.sha256):
                revoked.append(key.name)
        if revoked:
            logger.warning("These keys, or hashes of theirs, are revoked all the same: %s.", ", ".join(revoked))
            self._use(self.config.model_copy(update={"keys": kept}))

    def valid_key(self, id: str) -> Key:
        """Return the key that stored work belongs to, or raise a 401 if it has been revoked."""
        key = self.access.with_id(id)
        if key is None:
            raise GatewayError("The API key that asked for this is no longer valid.", 401, "invalid_api_key")
        return key

    def lacks(self, key_id: str, model: str | None) -> bool:
        """Tell whether stored work must wait for another gateway or config, since its key or model is not here."""
        key = self.access.with_id(key_id)
        if key is None:
            return True
        return model is not None and not self.registry.names.has(model, key)

    async def with_fallbacks(self, name: str, caller: Caller) -> dict[str, Model]:
        """Return the model of this name and then its fallbacks. If it is still being loaded, wait for that."""
        model = self.registry.named(name, caller.key)
        if isinstance(model, UnloadedModel) and model.tried:
            async with waiting_for_model(caller.config):
                await model.tried.wait()
        return self.registry.with_fallbacks(name, caller.key)

    async def newest(self, name: str, key: Key) -> Model:
        """Return a local model's latest version, after a replica has refused a request for the one in use."""
        base = self.registry.base_of(name, key)
        if base:
            async with waiting_for_model(self.config):
                await self.local.switch_now(base.name)
        return self.registry.named(name, key)

    async def stop(self) -> None:
        self.local.stop()
        await self.upstreams.close()
        await self.guards.close()
        await self.access.stop()

    def _use(self, config: LiveConfig) -> None:
        self.config = config
        self.access.configure(config)

    def _rebuild_registry(self) -> None:
        self.registry = Registry(self.local.in_use, self.upstreams.named, self.config)
