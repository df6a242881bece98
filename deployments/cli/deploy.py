"""`serve run` of a config, and the wait for its outcome, which `serve run` itself never reports."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeDeploySchema

from deployments.cli.running import GatewayView
from deployments.cluster.applications import App
from deployments.cluster.ray_internals import submit_config
from deployments.cluster.replica_status import cause_in
from deployments.masked import Masked
from gateway.config.models import INGRESS
from gateway.conversation import Json
from gateway.errors import ConfigError

_POLL_S = 0.5
_REMINDER_S = 30


def submit(schema: ServeDeploySchema, apps: Collection[App]) -> None:
    """`apps` replace all that runs. The rest of `schema` counts only when Serve starts."""
    given = schema.model_dump(exclude_unset=True) | {"applications": _with_tokens_masked(list(apps))}
    try:
        submit_config(ServeDeploySchema.model_validate(given))
    except (RayError, RayServeException) as error:
        raise ConfigError(f"Serve did not take the config: {cause_in(str(error))}") from None


def _with_tokens_masked(value: Any, name: str = "") -> Any:
    """Serve logs the repr of an application's `args`, and so would log a model's `hf_token`."""
    if isinstance(value, dict):
        return {key: _with_tokens_masked(each, str(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_tokens_masked(each) for each in value]
    return Masked(value) if isinstance(value, str) and name.lstrip("-").replace("-", "_") == "hf_token" else value


def wait_until_up(
    gateway: App, apps: Collection[str], models: Collection[str], check: Callable[[], None] = lambda: None
) -> Json:
    """Prints the progress of `apps` and `models`, and raises the cause if one fails. Returns the last status."""
    view, progress = GatewayView(gateway.get("name", "default")), _Progress()
    while True:
        time.sleep(_POLL_S)  # first, since Serve's status lags behind a new config
        check()
        overviews = [app for name, app in serve.status().applications.items() if name in apps]
        status = view.status(gateway)
        parts = [status["ingress"] | {"name": INGRESS}, *(each for each in status["models"] if each["name"] in models)]
        for part in parts:
            if part["state"] == "failed":
                raise ConfigError(part["detail"])
            progress.show(part, view.replicas[part["name"]].progress)
        for app in overviews:
            if app.status == "DEPLOY_FAILED":
                messages = [each.message for each in app.deployments.values() if each.status == "DEPLOY_FAILED"]
                raise ConfigError(cause_in(messages[0] if messages else app.message))
        has_answered = status["ingress"]["answering"] >= status["ingress"]["replicas"]
        if has_answered and all(app.status == "RUNNING" for app in overviews):
            if status["config_error"]:  # such as a key's variable that is not set where the ingress runs
                raise ConfigError(status["config_error"])
            if all(_is_up(part) for part in parts):
                return status


def _is_up(part: Json) -> bool:
    return part["state"] in ("ready", "idle")


class _Progress:
    def __init__(self) -> None:
        self._began_at = time.monotonic()
        self._shown: defaultdict[str, list[str]] = defaultdict(list)
        self._spoke_at: dict[str, float] = {}  # of each part that is not up

    def show(self, part: Json, stages: list[str]) -> None:
        name, now = part["name"], time.monotonic()
        elapsed = f"{now - self._began_at:.0f} s"
        if _is_up(part):
            if self._spoke_at.pop(name, None):
                print(f"  {name} is {'up' if part['replicas'] else 'idle, with no replica,'} after {elapsed}")
            return
        if name not in self._spoke_at:
            source = f" ({part['source']})" if part.get("source", name) != name else ""
            print(f"{'Updating' if part['replicas'] else 'Starting'} {name}{source}")
            self._spoke_at[name] = now
        for stage in stages:
            if stage not in self._shown[name]:
                self._shown[name].append(stage)
                self._spoke_at[name] = now
                print(f"  {name}: {stage} ({elapsed})")
        if now - self._spoke_at[name] > _REMINDER_S:
            self._spoke_at[name] = now
            print(f"  {name}: still {part['detail'] or 'starting'} ({elapsed})")
