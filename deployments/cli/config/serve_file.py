"""This module checks a Serve file with a gateway in it, whether the user wrote it or it was rendered."""

import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import (
    DeploymentSchema,
    HTTPOptionsSchema,
    RayActorOptionsSchema,
    ServeApplicationSchema,
    ServeDeploySchema,
)

from deployments.cluster.applications import (
    BUILD_GATEWAY,
    GATEWAY,
    App,
    model_app,
    most_replicas,
    options_of,
    user_config_of,
)
from deployments.cluster.store_node import split_store_error
from gateway.config.live import LiveConfig
from gateway.config.models import INGRESS, ModelSpec, read_models
from gateway.config.reading import read_live_config
from gateway.errors import NOWHERE, ConfigError, Place, at_setting
from gateway.validation import first_config_error, place_in_entry, unknown_setting

_IMPORT_PATHS = (BUILD_GATEWAY, BUILD_GATEWAY.replace(":", "."))


@dataclass(frozen=True)
class ServeFile:
    """A Serve file is the form in which every command works with a config."""

    schema: ServeDeploySchema
    name: str  # of the gateway's own application, among any others

    @cached_property
    def apps(self) -> dict[str, App]:
        """Return the applications as Serve keeps them: each has the file's `logging_config`, or else its own."""
        shared = self.schema.model_dump(include={"logging_config"}, exclude_unset=True, exclude_none=True)
        return {
            app.name: shared | {"name": app.name} | app.model_dump(exclude_unset=True)
            for app in self.schema.applications
        }

    @cached_property
    def bundled(self) -> list[ModelSpec]:
        """Return the models in the gateway's own application."""
        return read_models(self.apps[self.name].get("args"))

    @cached_property
    def live(self) -> LiveConfig:
        return read_live_config(user_config_of(self.apps[self.name]), self.bundled)

    @property
    def controller_variables(self) -> dict[str, str]:
        """Return the variables that the file gives to Serve's controller."""
        options = self.schema.controller_options
        if not options or not options.runtime_env:
            return {}
        return dict(options.runtime_env.get("env_vars", {}))

    @property
    def models(self) -> list[ModelSpec]:
        return [*self.bundled, *self.live.models]

    @property
    def served_names(self) -> list[str]:
        return [*(model.name for model in self.models), *self.live.adapters, *self.live.upstreams]

    @property
    def pools(self) -> list[ModelSpec]:
        return [pool for model in self.models for pool in model.pools]

    def app_of(self, pool: ModelSpec) -> str:
        for model in self.live.models:
            if pool in model.pools:
                return model_app(self.name, model.name)
        return self.name

    def options_of(self, model: ModelSpec) -> dict[str, Any]:
        """Return Serve's options for the model's deployment, as the file gives them."""
        return options_of(self.apps[self.app_of(model)], model.name)


def is_gateway(app: Any) -> bool:
    return isinstance(app, dict) and (app.get("import_path") in _IMPORT_PATHS or app.get("name") == GATEWAY)


def read_serve_file(raw: Any) -> ServeFile:
    schema = _read_schema(raw)
    file = ServeFile(schema, _gateway_name(schema, raw))

    deployments = [INGRESS]
    for model in file.bundled:
        deployments += [pool.name for pool in model.pools]
    _check_names(file.apps[file.name], deployments)

    for model in file.live.models:
        _check_own_app(file, model)
    for pool in file.pools:
        _check_options(pool, file.options_of(pool))
    check_shared_store(file, nodes=1)
    return file


def check_shared_store(file: ServeFile, nodes: int) -> None:
    """Refuse ingress replicas that may run on several nodes, if each node would have its own SQLite file."""
    options = options_of(file.apps[file.name], INGRESS)
    most = most_replicas(options)
    most_on_one_node = options.get("max_replicas_per_node") or most
    resources = (options.get("ray_actor_options") or {}).get("resources") or {}
    names_its_node = any(name.startswith("node:") for name in resources)
    may_spread = most > most_on_one_node or (most > 1 and nodes > 1 and not names_its_node)
    if may_spread and file.live.store is not None and file.live.store.is_local:
        raise split_store_error()


def _gateway_name(schema: ServeDeploySchema, raw: Any) -> str:
    gateways = [app for app, given in zip(schema.applications, raw["applications"], strict=True) if is_gateway(given)]
    if len(gateways) != 1:
        raise ConfigError(f"exactly one must have `import_path: {BUILD_GATEWAY}`", at_setting("applications"))
    gateway = gateways[0]
    if not _is_importable(gateway.import_path):
        problem = f"'{gateway.import_path}' cannot be imported. raygate's is {BUILD_GATEWAY}"
        raise ConfigError(problem, at_setting("import_path"))
    return gateway.name


def _is_importable(import_path: str) -> bool:
    try:
        return import_path in _IMPORT_PATHS or callable(pkgutil.resolve_name(import_path))
    except (ImportError, AttributeError, ValueError):
        return False


def _read_schema(raw: Any) -> ServeDeploySchema:
    try:
        schema = ServeDeploySchema.model_validate(raw)
    except ValidationError as complaints:
        raise _by_deployment(first_config_error(complaints), raw) from None
    except (TypeError, AttributeError, KeyError) as error:  # Serve's validators assume the shape
        raise ConfigError(f"it does not have the shape of a Serve file ({error})") from None
    _refuse_unknown_settings(raw)
    if not 0 < schema.http_options.port < 1 << 16:
        raise ConfigError("it should be from 1 to 65535", at_setting("http_options", "port"))
    return schema


def _by_deployment(error: ConfigError, raw: Any) -> ConfigError:
    """Return the error under its deployment's name, if it is in one."""
    if error.place == NOWHERE:
        return ConfigError(f"the file: {error}")
    match error.place.steps:
        case ("applications", int(app), "deployments", int(index), *rest):
            deployment = raw["applications"][app]["deployments"][index]
            if isinstance(deployment, dict):
                # Serve reports some mistakes for the whole deployment, and quotes the option in its text.
                error.about = next((name for name in deployment if f"`{name}`" in error.problem), None)
            return error.moved_to(place_in_entry("deployment", deployment, tuple(rest)) or error.place)
    return error


def _refuse_unknown_settings(raw: Any) -> None:
    """Refuse the keys that Serve does not know. It would skip them, and so skip a misspelt one."""
    _refuse_unknown(raw, ServeDeploySchema, NOWHERE)
    _refuse_unknown(raw.get("http_options"), HTTPOptionsSchema, at_setting("http_options"))
    for app in raw["applications"]:
        _refuse_unknown(app, ServeApplicationSchema, Place(kind="application", name=str(app.get("name"))))
        for deployment in app.get("deployments", ()):
            place = _at_deployment(deployment["name"])
            _refuse_unknown(deployment, DeploymentSchema, place)
            _refuse_unknown(deployment.get("ray_actor_options"), RayActorOptionsSchema, place.at("ray_actor_options"))
            _refuse_unknown(deployment.get("autoscaling_config"), AutoscalingConfig, place.at("autoscaling_config"))


def _refuse_unknown(keys: Iterable[Any] | None, schema: type[BaseModel], place: Place) -> None:
    for key in keys or ():
        if key not in schema.model_fields:
            raise unknown_setting(place.at(str(key)), schema.model_fields)


def _at_deployment(name: str, *steps: str) -> Place:
    return Place(steps, "deployment", name)


def _check_names(app: App, deployments: list[str]) -> None:
    for given in app.get("deployments", ()):
        if given["name"] not in deployments:
            raise ConfigError(f"it should be one of {', '.join(deployments)}", _at_deployment(given["name"], "name"))


def _check_own_app(file: ServeFile, model: ModelSpec) -> None:
    name = file.app_of(model)
    app = file.apps.get(name)
    if app is None:
        raise ConfigError(
            f"'{model.name}' needs an application '{name}', which `raygate render` writes. "
            "To run it in this application, move it to `args.models`",
            at_setting("user_config", "models"),
            about=model.name,
        )
    (in_own_app,) = read_models({"models": [app.get("args", {}).get("model")]})
    if in_own_app.for_replicas != model.for_replicas:
        place = Place(("args", "model"), "application", name)
        raise ConfigError("it differs from its entry in `user_config.models`", place)
    _check_names(app, [pool.name for pool in model.pools])


def _check_options(model: ModelSpec, given: dict[str, Any]) -> None:
    place = _at_deployment(model.name)
    if given.get("user_config") is not None:
        raise ConfigError(f"only the deployment '{INGRESS}' takes this setting", place.at("user_config"))
    if _drops_gpus(model, given.get("ray_actor_options")):
        problem = "it replaces all the options that raygate sets, so it needs num_gpus"
        raise ConfigError(problem, place.at("ray_actor_options"))


def _drops_gpus(model: ModelSpec, actor_options: dict[str, Any] | None) -> bool:
    if model.device != "gpu" or actor_options is None:
        return False
    # A replica with several workers may span nodes, and then has its GPUs in bundles.
    is_on_one_node = model.workers <= (model.gpus_per_node or 1)
    return is_on_one_node and not actor_options.get("num_gpus")
