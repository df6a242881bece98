"""The gateway that a cluster runs, as a command sees it."""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

from ray.serve.schema import ServeApplicationSchema

from deployments.cli.serve_file import is_gateway
from deployments.cluster.applications import App, deployed_apps, user_config_of
from deployments.cluster.ingresses import ask_ingresses
from deployments.cluster.ray_internals import serve_details
from deployments.cluster.replica_status import Replicas, ReplicaStatus
from deployments.status import gateway_status
from gateway.config.models import INGRESS
from gateway.conversation import Json
from gateway.errors import ConfigError


@dataclass(frozen=True)
class Running:
    """Its config is not read as a ServeFile, since plain `serve deploy` may have sent one that is invalid."""

    details: dict[str, Any]
    apps: dict[str, App]

    @classmethod
    def find(cls) -> Self:
        details = serve_details() or {"applications": {}, "http_options": {}}  # if Serve has not started
        given = deployed_apps(details).items()
        return cls(details, {name: ServeApplicationSchema(**app).model_dump(exclude_unset=True) for name, app in given})

    @property
    def gateway(self) -> str | None:
        """Its application's name. Python's `serve.run` leaves no config, so the deployments count too."""
        built = (name for name, app in self.details["applications"].items() if INGRESS in app["deployments"])
        return next((name for name, app in self.apps.items() if is_gateway(app)), None) or next(built, None)

    def needed_gateway(self) -> str:
        if self.gateway is None:
            raise ConfigError("Ray is running, but no gateway is: start one with `raygate apply`")
        return self.gateway

    def replicas_of(self, app: str, deployment: str) -> int:
        deployments = self.details["applications"].get(app, {}).get("deployments", {})
        return sum(each["state"] == "RUNNING" for each in deployments.get(deployment, {}).get("replicas", ()))


def models_of(gateway: App) -> dict[str, dict[str, Any]]:
    """The settings of each, whichever application runs it."""
    lists = [(gateway.get("args") or {}).get("models"), user_config_of(gateway).get("models")]
    entries = [entry for each in lists if isinstance(each, list) for entry in each if isinstance(entry, dict)]
    return {str(entry.get("name")): entry for entry in entries}


class GatewayView:
    def __init__(self, app: str) -> None:
        self._app = app
        self._replicas = ReplicaStatus(app)

    @property
    def replicas(self) -> dict[str, Replicas]:
        """As of the last call."""
        return self._replicas.last

    def status(self, config: App) -> Json:
        async def read() -> Json:
            sources = {name: str(model.get("source")) for name, model in models_of(config).items()}
            return await gateway_status(self._replicas, await self._ask("_report"), sources)

        return self._run(read())  # type: ignore[no-any-return]

    def has_ingress(self) -> bool:
        return bool(self._run(self._replicas.read())[INGRESS].ready)

    def ask(self, method: str) -> list[Any]:
        """Every ingress replica that is up."""
        return self._run(self._ask(method))  # type: ignore[no-any-return]

    async def _ask(self, method: str) -> list[Any]:
        return await ask_ingresses(self._app, method) if (await self._replicas.read())[INGRESS].ready else []

    def _run(self, work: Any) -> Any:
        self._replicas.expire()
        return asyncio.run(work)
