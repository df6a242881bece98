"""This module shows a command the gateway that a cluster runs."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from ray.exceptions import RayError
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from deployments.cli.changes.ownership import owned_by
from deployments.cli.config.serve_file import ServeFile, is_gateway
from deployments.cli.start_note import start_in_progress
from deployments.cluster.applications import GATEWAY, App, deployed_apps, options_of, user_config_of
from deployments.cluster.ingresses import ask_ingresses
from deployments.cluster.ray_internals import serve_details
from deployments.cluster.replica_status import Replicas, ReplicaStatus, controller_unavailable
from deployments.cluster.survey import Surveyor
from deployments.ingress.status.gateway import gateway_status
from gateway.config.models import INGRESS
from gateway.conversation import Json
from gateway.errors import ConfigError

Result = TypeVar("Result")

_CONTROLLER_WAIT_S = 15


@dataclass(frozen=True)
class Running:
    """This is what Serve runs at one moment.

    Its config is not read as a ServeFile, since plain `serve deploy` may have sent one that is invalid.
    """

    details: dict[str, Any]
    apps: dict[str, App]  # the gateway's own, and any other that the file names
    others: dict[str, App] = field(default_factory=dict)  # someone else's that came from a Serve file

    @classmethod
    def find(cls, file: ServeFile | None = None) -> Self:
        """Ask Serve's controller. With a file, the gateway is the one that the file would replace."""
        details = current_details()
        declared = {}
        for name, app in deployed_apps(details).items():
            # A file's only application needs no name, so its config may lack one.
            declared[name] = {"name": name} | ServeApplicationSchema(**app).model_dump(exclude_unset=True)

        owned = owned_by(_gateway_among(declared, file), declared)
        named = set(owned)
        if file:
            named.update(file.apps)
        apps = {name: app for name, app in declared.items() if name in named}
        others = {name: app for name, app in declared.items() if name not in owned}
        return cls(details, apps, others)

    @property
    def own_names(self) -> set[str]:
        return self.apps.keys() - self.others.keys()

    @property
    def gateway_app(self) -> App:
        """Return the gateway's application, which is empty if no gateway runs from a config."""
        return self.apps.get(self.gateway or "", {})

    @property
    def address(self) -> dict[str, Any]:
        options = self.details["http_options"]
        return {name: options[name] for name in ("host", "port") if name in options}

    @property
    def target_capacity(self) -> float | None:
        return self.details.get("target_capacity")

    @property
    def schema(self) -> ServeDeploySchema:
        """Return Serve's own settings as they are, with no application."""
        settings = {}
        for name in ("target_capacity", "http_options", "proxy_location"):
            if self.details.get(name) is not None:
                settings[name] = self.details[name]
        return ServeDeploySchema(applications=[], **settings)

    @property
    def gateway(self) -> str | None:
        """Return the name of the gateway's application, if there is one."""
        for name, app in self.apps.items():
            if is_gateway(app):
                return name
        # Python's `serve.run` leaves no config, so such a gateway is known by its deployments.
        for name, state in self.details["applications"].items():
            if INGRESS in state["deployments"] and name not in self.others:
                return str(name)
        return None

    def needed_gateway(self) -> str:
        """Return the name of the gateway's application, or raise a ConfigError that says why there is none."""
        if self.gateway is None:
            absence = "Ray is running, but no gateway is: start one with `raygate apply`"
            raise ConfigError(start_in_progress() or absence)
        return self.gateway

    def replicas_of(self, app: str, deployment: str) -> int:
        deployments = self.details["applications"].get(app, {}).get("deployments", {})
        replicas = deployments.get(deployment, {}).get("replicas", ())
        return len([replica for replica in replicas if replica["state"] == "RUNNING"])


def current_details() -> dict[str, Any]:
    """Return what Serve's controller knows, or raise a GatewayError if it does not answer."""
    try:
        details = serve_details(_CONTROLLER_WAIT_S)
    except (TimeoutError, RayError):
        raise controller_unavailable() from None
    return details or {"applications": {}, "http_options": {}}  # if Serve has not started


def _gateway_among(declared: dict[str, App], file: ServeFile | None) -> str:
    """Return the gateway's name, or the one that it would have. A gateway at another route is someone else's."""
    expected_name = GATEWAY
    if file:
        expected_name = file.name
    gateways = [app for app in declared.values() if is_gateway(app)]
    if any(app["name"] == expected_name for app in gateways):
        return expected_name

    if file:
        route = file.apps[file.name].get("route_prefix", "/")
        gateways = [app for app in gateways if app.get("route_prefix", "/") == route]
    if gateways:
        return str(gateways[0]["name"])
    return expected_name


def models_of(gateway: App) -> dict[str, dict[str, Any]]:
    """Return the settings of each of the gateway's models, whichever application runs it."""
    models: dict[str, dict[str, Any]] = {}
    for settings in (gateway.get("args") or {}, user_config_of(gateway)):
        entries = settings.get("models")
        if isinstance(entries, list):
            models |= by_name(entries)
    return models


def by_name(entries: list[Any]) -> dict[str, dict[str, Any]]:
    return {str(entry.get("name")): entry for entry in entries if isinstance(entry, dict)}


def plain_options(app: App, deployment: str) -> dict[str, Any]:
    """Return a deployment's options, without its name and its `user_config`."""
    return {name: value for name, value in options_of(app, deployment).items() if name not in ("name", "user_config")}


class GatewayView:
    """A view asks Serve's controller and a gateway's ingress replicas, for code that has no event loop."""

    def __init__(self, app: str) -> None:
        self._app = app
        self._replicas = ReplicaStatus(app)
        self._surveyor = Surveyor(app, self._replicas)

    @property
    def replicas(self) -> dict[str, Replicas]:
        """Return the replicas as of the last call."""
        return self._replicas.last

    def status(self, config: App) -> Json:
        return self._run(self._status(config))

    def has_ingress(self) -> bool:
        return self._run(self._has_ingress())

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call every ingress replica that is up, and return their results."""
        return self._run(self._ask(method, *arguments))

    async def _status(self, config: App) -> Json:
        sources = {name: str(model.get("source")) for name, model in models_of(config).items()}
        return await gateway_status(self._replicas, self._surveyor, self._ask("_report"), sources)

    async def _has_ingress(self) -> bool:
        replicas = await self._replicas.read()
        return replicas[INGRESS].ready > 0

    async def _ask(self, method: str, *arguments: Any) -> list[Any]:
        if not await self._has_ingress():
            return []
        return await ask_ingresses(self._app, method, *arguments)

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        self._replicas.expire()
        return asyncio.run(work)
