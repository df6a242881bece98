"""`serve run` of a file, and the wait for its outcome, which `serve run` itself never reports."""

import re
import time

from ray import serve
from ray.serve.schema import ApplicationStatusOverview, ServeDeploySchema

from deployments.cli.check import ServeFile
from deployments.cluster.ray_internals import serve_details, submit_config
from deployments.masked import Masked
from gateway.config.models import INGRESS
from gateway.errors import ConfigError

_POLL_S = 1
_REMINDER_S = 30
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RAISED = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)): ", re.MULTILINE)


def check_same_address(file: ServeFile) -> None:
    """A running Serve ignores a change of address."""
    if (details := serve_details()) is None:
        return
    running, wanted = details["http_options"], file.schema.http_options
    for setting in {"host", "port"} & wanted.model_fields_set:
        if (now := running.get(setting, getattr(wanted, setting))) != getattr(wanted, setting):
            raise ConfigError(
                f"http_options.{setting}: Serve is running with {now}. "
                "To change it, stop the gateway and run `make serve` again"
            )


def warn_of_losses(file: ServeFile) -> None:
    """A file replaces all that runs, and `make apply` with no CONFIG sends serve.yaml."""
    if (details := serve_details()) is None:
        return
    running = details["applications"].get(file.app.name, {}).get("deployments", {})
    for name in sorted(running.keys() - {INGRESS, *(model.name for model in file.models)}):
        print(f"Warning: model '{name}' is not in {file.path}, and is being removed.")
    live = running.get(INGRESS, {}).get("deployment_config", {}).get("user_config") or {}
    if live.get("keys") is not None and file.live.keys is None:
        print(f"Warning: {file.path} has no `keys`, so anyone will be able to use the gateway.")


def _with_tokens_masked(file: ServeFile) -> ServeDeploySchema:
    """Serve logs the repr of an application's `args`, and so would log a model's `hf_token`."""
    schema = file.schema.model_copy(deep=True)
    (app,) = [each for each in schema.applications if each.name == file.app.name]
    for given, model in zip(app.args.get("models") or (), file.models, strict=True):
        if isinstance(token := model.engine.get("hf_token"), str):
            given["engine"] = {name: Masked(each) if each == token else each for name, each in given["engine"].items()}
    return schema


def deploy(file: ServeFile) -> None:
    submit_config(_with_tokens_masked(file))
    started = reminded = time.monotonic()
    waiting_for: set[str] = set()
    while True:
        apps = serve.status().applications
        for app in apps.values():
            _raise_failure(app)
        pending = {
            name: deployment.message
            for app in apps.values()
            for name, deployment in app.deployments.items()
            if deployment.status != "HEALTHY"
        }
        now = time.monotonic()
        for name in sorted(pending.keys() - waiting_for):
            print(f"Starting {_describe(file, name)}")
        for name in sorted(waiting_for - pending.keys()):
            print(f"  {name} is up after {now - started:.0f} s")
        if all(app.status == "RUNNING" for app in apps.values()):
            return
        if now - reminded > _REMINDER_S:
            reminded = now
            for name, message in pending.items():
                # Of Serve's notes on a slow start, only the one about resources calls for action.
                note = f": {message}" if "to be scheduled" in message else ""
                print(f"  {name} is still starting after {now - started:.0f} s{note}")
        waiting_for = set(pending)
        time.sleep(_POLL_S)


def _describe(file: ServeFile, deployment: str) -> str:
    sources = {model.name: model.source for model in file.models}
    return f"{deployment} ({sources[deployment]})" if deployment in sources else deployment


def _raise_failure(app: ApplicationStatusOverview) -> None:
    # Serve would try a replica twice more, for a minute each, and the cause rarely changes.
    for deployment in app.deployments.values():
        if "failed to start" in deployment.message:
            raise ConfigError(cause_in(deployment.message))
    if app.status == "DEPLOY_FAILED":
        messages = [each.message for each in app.deployments.values() if each.status == "DEPLOY_FAILED"]
        raise ConfigError(cause_in(messages[0] if messages else app.message))


def cause_in(report: str) -> str:
    """The last exception's message, out of Serve's nested tracebacks."""
    report = _COLOUR.sub("", report)
    if not (raised := list(_RAISED.finditer(report))):
        return report.strip()
    last = raised[-1]
    return report[last.end() if last[1] == "ConfigError" else last.start() :].strip()
