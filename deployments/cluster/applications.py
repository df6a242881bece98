"""In Serve, a gateway has one application for the ingress and one for each model. These functions read them."""

import hashlib
import re
from typing import Any

from gateway.config.models import INGRESS

GATEWAY = "raygate"
BUILD_GATEWAY = "deployments.app:build"
BUILD_MODEL = "deployments.app:build_model"
App = dict[str, Any]  # an entry of a Serve file's `applications`
_LONGEST_NAME = 48
_AUTO_MAX_REPLICAS = 100  # This is Serve's limit for `num_replicas: auto`.


def model_app(gateway: str, model: str) -> str:
    """Return the name of a model's application. It is short and plain, since it goes into the names of log files."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", model)
    plain = plain[-_LONGEST_NAME:].strip("-")
    if plain == model:
        return f"{gateway}-{plain}"

    # Two models may have the same plain name, so a digest of the true one tells them apart.
    digest = hashlib.sha256(model.encode()).hexdigest()[:6]
    return f"{gateway}-{plain}-{digest}"


def pool_key(app: str, deployment: str) -> str:
    """Return a name for a deployment that is unique in the cluster. No model's name has a space."""
    return f"{app} {deployment}"


def name_in_pool_key(key: str) -> str:
    return key.rpartition(" ")[2]


def deployed_apps(details: dict[str, Any]) -> dict[str, App]:
    """Return the applications that a Serve file made, as the file gave them."""
    apps = {}
    for name, app in details["applications"].items():
        # Serve still shows the config of one that is being deleted, or that Python has replaced since.
        is_current = app.get("status") != "DELETING" and app.get("source") != "imperative"
        if is_current and app.get("deployed_app_config"):
            apps[name] = app["deployed_app_config"]
    return apps


def options_of(app: App, deployment: str) -> dict[str, Any]:
    """Return the application's entry for that deployment, or an empty one."""
    entries: list[dict[str, Any]] = app.get("deployments", [])
    for entry in entries:
        if entry["name"] == deployment:
            return entry
    return {}


def user_config_of(gateway: App) -> Any:
    return options_of(gateway, INGRESS).get("user_config") or {}


def with_options(app: App, deployment: str, **options: Any) -> App:
    """Return a copy of the application in which the deployment also has these options."""
    changed = {"name": deployment} | options_of(app, deployment) | options
    others = [entry for entry in app.get("deployments", ()) if entry["name"] != deployment]
    return app | {"deployments": [changed, *others]}


def models_run_by(app: App) -> list[Any]:
    """Return the settings of the models whose replicas are in this application."""
    args = app.get("args") or {}
    if "model" in args:
        return [args["model"]]
    return args.get("models") or []


def first_replicas(options: dict[str, Any]) -> int:
    """Return how many replicas Serve starts a deployment with."""
    fixed = options.get("num_replicas")
    if isinstance(fixed, int):
        return fixed

    scaling = options.get("autoscaling_config") or {}
    for setting in ("initial_replicas", "min_replicas"):
        if scaling.get(setting) is not None:
            return int(scaling[setting])
    return 1


def most_replicas(options: dict[str, Any]) -> int:
    """Return how many replicas a deployment can scale up to."""
    scaling = options.get("autoscaling_config") or {}
    if scaling.get("max_replicas"):
        return int(scaling["max_replicas"])
    if options.get("num_replicas") == "auto":
        return _AUTO_MAX_REPLICAS
    return first_replicas(options)
