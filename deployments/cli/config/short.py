"""This module defines the short config, and renders the Serve file that it stands for."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from deployments.cli.config.serve_variables import FAST_PATH, RECOVERY
from deployments.cluster.applications import BUILD_GATEWAY, BUILD_MODEL, GATEWAY, App, model_app, most_replicas
from deployments.cluster.autoscaler import autoscaling_options
from gateway.config.live import LiveConfig
from gateway.config.models import INGRESS, INGRESS_ONLY, ModelSpec, PrefillSpec, is_template_file, read_chat_template
from gateway.errors import ConfigError
from gateway.routing.subsets import FEW_INGRESSES
from gateway.validation import Section

Count = Annotated[int, Field(ge=1)]

_INGRESSES_PER_THREAD = 4  # of HAProxy, which uses more CPU a token with Serve's four threads than with one
# HAProxy hashes any header whose name ends in `session-id` or `session_id`. Requests with none take turns.
_BY_SESSION = r"hash req.hdrs,regsub(session[-_]id:,\x01,i),field(2,\x01),field(1,\x0d)"
_TARGET_SHARE = 0.75  # of an engine's slots
_USUAL_TARGET = 32  # Serve's own target is two requests for each replica


class ReplicaRange(Section):
    """A pool scales with its load between these numbers of replicas."""

    min: int = Field(1, ge=0)
    """The pool keeps at least this many replicas. At 0, a request starts one, and it gives way to other models."""
    max: Count = 1
    """The pool grows to at most this many."""
    target_first_token_s: float | None = Field(None, gt=0, le=3600)
    """With this target for the time to a first token, the pool scales on what its engines report. Without it, Serve
    counts open requests."""
    idle_s: float | None = Field(None, gt=0, le=10**9)
    """With `min: 0`, a pool that has had no request for this long stops, though no other model needs its room. The
    default is 600."""

    @model_validator(mode="before")
    @classmethod
    def _read_number(cls, given: Any) -> Any:
        if isinstance(given, dict):
            if "max" not in given and given.get("min") != 0:
                raise ConfigError("a range needs `max`, unless it has `min: 0`")
            return given
        if not str(given).isdecimal() or int(given) < 1:
            raise ValueError("it should be a number above 0, or a range such as {min: 0, max: 4}")
        return {"min": given, "max": given}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ConfigError("`min` is above `max`", about="min")
        if self.target_first_token_s and self.min == self.max:
            problem = "`target_first_token_s` needs room to scale, so `max` must be above `min`"
            raise ConfigError(problem, about="target_first_token_s")
        if self.idle_s and self.min:
            raise ConfigError("`idle_s` says when the last replica stops, so it needs `min: 0`", about="idle_s")
        return self


class _Pool(Section):
    """A pool is one deployment's replicas. These settings say how many it has, and give its other options."""

    replicas: ReplicaRange | None = None
    """The pool has this many replicas, or scales within a range."""
    deployment: dict[str, Any] = {}
    """These are any other of Ray Serve's options for the pool's deployment."""

    @field_validator("deployment")
    @classmethod
    def _check_deployment(cls, options: dict[str, Any]) -> dict[str, Any]:
        return _without_reserved(options)

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        scaling = self.deployment.get("autoscaling_config")
        if not isinstance(scaling, dict | None):
            raise ValueError("`deployment.autoscaling_config` should be an object")
        given = {*self.deployment, *(scaling or ())}
        counts = given & {"num_replicas", "min_replicas", "max_replicas"}
        if self.replicas and counts:
            raise ConfigError(f"it has both `replicas` and `{min(counts)}`: keep one", about="replicas")
        return self

    def serve_options(self, pool: ModelSpec) -> dict[str, Any]:
        if self.replicas is None:
            return self.deployment
        if self.replicas.min == self.replicas.max and "autoscaling_config" not in self.deployment:
            return {"num_replicas": self.replicas.max} | self.deployment

        scaling: dict[str, Any] = {
            "min_replicas": self.replicas.min,
            "max_replicas": self.replicas.max,
            "target_ongoing_requests": _target_requests(pool),
        }
        given = self.deployment.get("autoscaling_config") or {}
        if self.replicas.target_first_token_s:
            scaling |= autoscaling_options(self.replicas.target_first_token_s, given)
        if self.replicas.idle_s:
            scaling["downscale_to_zero_delay_s"] = self.replicas.idle_s
        return self.deployment | {"autoscaling_config": scaling | given}


def _target_requests(pool: ModelSpec) -> int:
    """Return how many open requests a replica should have before Serve adds another."""
    slots = pool.engine.get("max_num_seqs")
    if not slots:
        return _USUAL_TARGET * pool.ranks
    return math.ceil(_TARGET_SHARE * int(slots)) * pool.ranks


class ShortPrefill(PrefillSpec, _Pool):
    """A prefill pool reads long prompts for its model's replicas. It scales on its own load."""


class ShortModel(ModelSpec, _Pool):
    """A local model runs on vLLM, in replicas of its own. An entry that is only text is taken as the `source`."""

    prefill: ShortPrefill | None = None
    """This adds a second pool, which only reads long prompts. A number stands for its `replicas`."""

    @field_validator("prefill", mode="before")
    @classmethod
    def _read_short_forms(cls, given: Any) -> Any:
        if given is True:
            return {}
        if given is False:
            return None
        if given is None or given == 0:
            raise ValueError("it should be `true`, `false`, a number of replicas above 0, or the pool's settings")
        if isinstance(given, int):
            return {"replicas": given}
        return given


class ShortConfig(LiveConfig):
    """These settings stand at the top level of the file."""

    models: list[ShortModel] = []  # type: ignore[assignment]
    """The gateway runs these local models."""
    host: str = Field("127.0.0.1", min_length=1)
    """The gateway listens on this address. Changing it takes a restart."""
    port: int = Field(8000, ge=1, le=65535)
    """The gateway listens on this port. Changing it takes a restart."""
    ingress: dict[str, Any] = {}
    """These are Ray Serve's options for the ingress's deployment, such as `num_replicas`."""

    @field_validator("ingress")
    @classmethod
    def _check_ingress(cls, options: dict[str, Any]) -> dict[str, Any]:
        return _without_reserved(options)


def _without_reserved(options: dict[str, Any]) -> dict[str, Any]:
    if "name" in options:
        raise ConfigError("`name` cannot be set here", about="name")
    if "user_config" in options:
        raise ConfigError("`user_config` cannot be set here: its settings belong at the top level", about="user_config")
    return options


def is_short(raw: Any) -> bool:
    return isinstance(raw, dict) and "applications" not in raw


def rendered(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the Serve file. This asks no hub and no cluster, so the result is the same on every machine."""
    if isinstance(raw.get("models"), list):
        raw = raw | {"models": [_named(entry) for entry in raw["models"]]}
    config = ShortConfig.read(raw, "")

    specs = []
    model_apps = {}  # by name, so that a repeated name is reported as a model's and not as an application's
    for entry, model in zip(raw.get("models") or (), config.models, strict=True):
        spec = _spec(entry, model)
        specs.append(spec)
        model_apps[model.name] = _application(spec, model)

    user_config = {name: value for name, value in raw.items() if name in LiveConfig.model_fields}
    user_config["models"] = specs
    ingress = {"name": INGRESS, **config.ingress, "user_config": user_config}
    gateway_app = {"name": GATEWAY, "import_path": BUILD_GATEWAY, "deployments": [ingress]}
    return {
        "controller_options": {"runtime_env": {"env_vars": FAST_PATH | RECOVERY | _proxy_variables(config.ingress)}},
        "http_options": {"host": config.host, "port": config.port},
        "applications": [gateway_app, *model_apps.values()],
    }


def _named(entry: Any) -> Any:
    """Return the entry with a name, which by default is its source."""
    if isinstance(entry, str):
        entry = {"source": entry}
    if isinstance(entry, dict) and entry.get("name") is None and "source" in entry:
        others = {setting: value for setting, value in entry.items() if setting != "name"}
        return {"name": entry["source"]} | others
    return entry


def _spec(entry: dict[str, Any], model: ShortModel) -> dict[str, Any]:
    """Return the model's settings in their clean form, so that another spelling is no change that restarts it."""
    given = model.model_dump(include={name for name in entry if name in ModelSpec.model_fields})
    spec = {name: value for name, value in given.items() if value not in (None, {})}
    if model.prefill:
        own = model.prefill.model_dump(include=set(PrefillSpec.model_fields), exclude_defaults=True)
        spec["prefill"] = {"min_tokens": model.prefill.min_tokens} | own

    if model.chat_template and is_template_file(model.chat_template):
        # With the text in the config, other nodes need no copy of the file, and an edit to it is a change.
        text = read_chat_template(model) or ""
        if is_template_file(text):  # it has no Jinja in it, and would be taken for a path
            spec["chat_template"] = str(Path(model.chat_template).absolute())
        else:
            spec["chat_template"] = text
    return spec


def _application(spec: dict[str, Any], model: ShortModel) -> App:
    app: App = {
        "name": model_app(GATEWAY, model.name),
        "route_prefix": None,
        "import_path": BUILD_MODEL,
        "args": {"model": {name: value for name, value in spec.items() if name not in INGRESS_ONLY}},
    }
    given_pools: list[_Pool] = [model]
    if model.prefill:
        given_pools.append(model.prefill)
    for given, pool in zip(given_pools, model.pools, strict=True):
        options = given.serve_options(pool)
        if options:
            app.setdefault("deployments", []).append({"name": pool.name, **options})
    return app


def _proxy_variables(ingress: dict[str, Any]) -> dict[str, str]:
    try:
        most = most_replicas(ingress)
    except (AttributeError, TypeError, ValueError):
        most = 1  # Serve's schema names the mistake
    threads = max(math.ceil(most / _INGRESSES_PER_THREAD), 1)
    variables = {"RAY_SERVE_HAPROXY_NBTHREAD": str(threads)}
    if most > FEW_INGRESSES:
        variables["RAY_SERVE_HAPROXY_BALANCE_ALGORITHM"] = _BY_SESSION
    return variables
