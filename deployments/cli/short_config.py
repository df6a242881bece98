"""The short config, and the Serve file that it stands for."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from deployments.cli.environment import RECOVERY
from deployments.cluster.applications import BUILD_GATEWAY, BUILD_MODEL, GATEWAY, App, first_replicas, model_app
from gateway.config.live import LiveConfig
from gateway.config.models import INGRESS, INGRESS_ONLY, ModelSpec, is_template_file, read_chat_template
from gateway.validation import Section

Count = Annotated[int, Field(ge=1)]

FAST_PATH = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # HAProxy reloads when a model is added or removed. Its old process must outlast the longest request.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # HAProxy would send each URL, which may hold a key, to syslog. This is the discard port.
    "RAY_SERVE_HAPROXY_LOG_TARGET": "127.0.0.1:9",
}
_INGRESSES_PER_THREAD = 4  # of HAProxy, which uses more CPU a token with Serve's four threads than with one
_TARGET_SHARE, _USUAL_TARGET = 0.75, 32  # Serve's own target is two requests for each replica


class ReplicaRange(Section):
    min: int = Field(1, ge=0)
    max: Count

    @model_validator(mode="before")
    @classmethod
    def _read_number(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        if not str(given).isdecimal() or int(given) < 1:
            raise ValueError("it should be a number above 0, or a range such as {min: 0, max: 4}")
        return {"min": given, "max": given}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class ShortModel(ModelSpec):
    replicas: ReplicaRange | None = None
    deployment: dict[str, Any] = {}

    @field_validator("deployment")
    @classmethod
    def _check_deployment(cls, options: dict[str, Any]) -> dict[str, Any]:
        return _without_reserved(options)

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        scaling = self.deployment.get("autoscaling_config")
        if not isinstance(scaling, dict | None):
            raise ValueError("`deployment.autoscaling_config` should be an object")
        also = {"num_replicas", "min_replicas", "max_replicas"} & {*self.deployment, *(scaling or ())}
        if self.replicas and also:
            raise ValueError(f"it has both `replicas` and `{min(also)}`: keep one")
        return self

    @property
    def serve_options(self) -> dict[str, Any]:
        if self.replicas is None:
            return self.deployment
        if self.replicas.min == self.replicas.max and "autoscaling_config" not in self.deployment:
            return {"num_replicas": self.replicas.max} | self.deployment
        slots = self.engine.get("max_num_seqs")
        scaling = {
            "min_replicas": self.replicas.min,
            "max_replicas": self.replicas.max,
            "target_ongoing_requests": (math.ceil(_TARGET_SHARE * slots) if slots else _USUAL_TARGET) * self.ranks,
        }
        return self.deployment | {"autoscaling_config": scaling | (self.deployment.get("autoscaling_config") or {})}


class ShortConfig(LiveConfig):
    models: list[ShortModel] = []  # type: ignore[assignment]
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=1, le=65535)
    ingress: dict[str, Any] = {}

    @field_validator("ingress")
    @classmethod
    def _check_ingress(cls, options: dict[str, Any]) -> dict[str, Any]:
        return _without_reserved(options)


def _without_reserved(options: dict[str, Any]) -> dict[str, Any]:
    if "name" in options:
        raise ValueError("`name` cannot be set here")
    if "user_config" in options:
        raise ValueError("`user_config` cannot be set here: its settings belong at the top level")
    return options


def is_short(raw: Any) -> bool:
    return isinstance(raw, dict) and "applications" not in raw


def rendered(raw: dict[str, Any]) -> dict[str, Any]:
    """The Serve file. It asks no hub and no cluster, so it is the same on every machine."""
    entries = raw.get("models")
    if isinstance(entries, list):
        raw = raw | {"models": (entries := [_named(each) for each in entries])}
    config = ShortConfig.read(raw, "")
    specs = [_spec(entry, model) for entry, model in zip(entries or (), config.models, strict=True)]
    user_config = {name: value for name, value in raw.items() if name in LiveConfig.model_fields} | {"models": specs}
    ingress = {"name": INGRESS, **config.ingress, "user_config": user_config}
    return {
        "controller_options": {"runtime_env": {"env_vars": FAST_PATH | RECOVERY | _proxy_threads(config.ingress)}},
        "http_options": {"host": config.host, "port": config.port},
        "applications": [
            {"name": GATEWAY, "import_path": BUILD_GATEWAY, "deployments": [ingress]},
            *{model.name: _application(spec, model) for spec, model in zip(specs, config.models, strict=True)}.values(),
        ],
    }


def _named(entry: Any) -> Any:
    entry = {"source": entry} if isinstance(entry, str) else entry
    if isinstance(entry, dict) and entry.get("name") is None and "source" in entry:
        return {"name": entry["source"]} | {setting: value for setting, value in entry.items() if setting != "name"}
    return entry


def _spec(entry: dict[str, Any], model: ShortModel) -> dict[str, Any]:
    """In its clean form, so that `max-model-len` for `max_model_len` is no change that restarts the model."""
    given = model.model_dump(include={name for name in entry if name in ModelSpec.model_fields})
    spec = {name: value for name, value in given.items() if value not in (None, {})}
    if model.chat_template and is_template_file(model.chat_template):
        # Other nodes then need no copy of the file, and an edit to it is a change to the config.
        text = read_chat_template(model) or ""
        spec["chat_template"] = text if not is_template_file(text) else str(Path(model.chat_template).absolute())
    return spec


def _application(spec: dict[str, Any], model: ShortModel) -> App:
    app = {
        "name": model_app(GATEWAY, model.name),
        "route_prefix": None,
        "import_path": BUILD_MODEL,
        "args": {"model": {name: value for name, value in spec.items() if name not in INGRESS_ONLY}},
    }
    return app | {"deployments": [{"name": model.name, **options}]} if (options := model.serve_options) else app


def _proxy_threads(ingress: dict[str, Any]) -> dict[str, str]:
    try:
        most = (ingress.get("autoscaling_config") or {}).get("max_replicas") or first_replicas(ingress)
        threads = max(math.ceil(most / _INGRESSES_PER_THREAD), 1)
    except (AttributeError, TypeError, ValueError):
        threads = 1  # Serve's schema names the mistake
    return {"RAY_SERVE_HAPROXY_NBTHREAD": str(threads)}
