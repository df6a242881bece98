"""`raygate apply`: checks a file, prints the plan, carries it out, and undoes it if it fails."""

import os
from contextlib import suppress
from typing import Any

from ray.serve.schema import ServeDeploySchema

from deployments.cli.capacity import check_gpus
from deployments.cli.check import check_models
from deployments.cli.cluster import running_cluster
from deployments.cli.config_file import ConfigFile
from deployments.cli.deploy import submit, wait_until_up
from deployments.cli.download import fetch
from deployments.cli.model_files import check_configs
from deployments.cli.plan import Plan, plan_of, without_revoked_keys, without_surge
from deployments.cli.room import Room
from deployments.cli.running import Running, models_of
from deployments.cli.serve import print_exposure, print_warnings
from deployments.cli.serve_file import ServeFile, check_shared_store
from deployments.cli.signals import StopSignals
from deployments.cluster.applications import BUILD_GATEWAY, BUILD_MODEL, App, model_app, user_config_of
from deployments.cluster.placement import Nodes
from gateway.access.keys import digests_in
from gateway.conversation import Json
from gateway.errors import ConfigError


def apply(config: ConfigFile, signals: StopSignals, is_dry_run: bool) -> None:
    try:
        file = config.read()
    except ConfigError:
        if not is_dry_run and config.keys_edit:
            with suppress(ConfigError), running_cluster(signals):
                _revoke_keys(config.keys_edit)
        raise
    with running_cluster(signals):
        if not is_dry_run:
            _revoke_keys(config.keys_edit)  # first, so that it neither waits for the checks nor depends on them
        running = Running.find()
        plan = _checked_plan(file, running)
        print("\n  ".join(["Plan:", *plan.lines]) if plan.lines else "No setting changes.")
        if not is_dry_run:
            if "RAY_ADDRESS" not in os.environ and plan.starting:
                fetch(file)  # so that a model with no room for its successor is not down for the download
            _carry_out(file, plan, running)
            print_warnings(file)


def _revoke_keys(edit: Any) -> None:
    if (running := Running.find()).gateway in running.apps:
        gateway, names = without_revoked_keys(running.apps[running.gateway], edit)
        if names:
            submit(_as_it_runs(running), (running.apps | {running.gateway: gateway}).values())
            with suppress(ConfigError):  # of the config that ran before
                wait_until_up(gateway, [], [])
            print(f"Revoked these keys, whatever becomes of the rest of the file: {', '.join(names)}.")


def _checked_plan(file: ServeFile, running: Running) -> Plan:
    is_local = "RAY_ADDRESS" not in os.environ
    _check_same_address(file, running)
    print_exposure(file)
    check_gpus(file, nodes := Nodes.live(), is_local)
    check_shared_store(file, len(nodes.resources))
    plan = plan_of(file, running, Room(file, running, is_local).beside)
    check_models(file, [model for model in file.models if model.name in plan.touched])
    # Another `import_path` may start another kind of engine.
    paths = {
        each.name: file.apps[file.app_of(each)]["import_path"].replace("app.build", "app:build") for each in file.models
    }
    ours = [each for each in file.models if paths[each.name] in (BUILD_GATEWAY, BUILD_MODEL)]
    check_configs(file, [model for model in ours if model.name in plan.starting])
    return plan


def _check_same_address(file: ServeFile, running: Running) -> None:
    """A running Serve ignores a change of address."""
    address, wanted = running.details["http_options"], file.schema.http_options
    for setting in {"host", "port"} & wanted.model_fields_set:
        if (now := address.get(setting, getattr(wanted, setting))) != getattr(wanted, setting):
            raise ConfigError(f"http_options.{setting}: Serve is running with {now}. To change it, restart the gateway")


class _Superseded(ConfigError):
    pass


class _Rollout:
    """Sends one config after another. Someone else may revoke a key meanwhile, or apply a file of their own."""

    def __init__(self, file: ServeFile, running: Running) -> None:
        self._file = file
        self.sent = running.apps
        self._revoked: set[str] = set()

    def send(self, apps: dict[str, App], schema: ServeDeploySchema, watched: list[str], models: list[str]) -> Json:
        self._notice_others()
        self.sent = self._without_revoked(apps)
        submit(schema, self.sent.values())
        return wait_until_up(self.sent[self._file.name], watched, models, self._notice_others)

    def _notice_others(self) -> None:
        now = Running.find().apps
        self._revoked |= self._digests_in(self.sent) - self._digests_in(now)
        self.sent = self._without_revoked(self.sent)
        if now != self.sent:
            raise _Superseded("another config was applied meanwhile, so this change stops where it is")

    def _digests_in(self, apps: dict[str, App]) -> set[str]:
        keys = user_config_of(apps.get(self._file.name, {})).get("keys") or ()
        return {digest for key in keys for digest in digests_in(key.get("sha256"))}

    def _without_revoked(self, apps: dict[str, App]) -> dict[str, App]:
        if not (digests := self._digests_in(apps)) & self._revoked:
            return apps
        edit = {"keys": list(digests - self._revoked)}
        return apps | {self._file.name: without_revoked_keys(apps[self._file.name], edit)[0]}


def _carry_out(file: ServeFile, plan: Plan, running: Running) -> None:
    rollout = _Rollout(file, running)
    try:
        for apps in plan.stages:
            status = rollout.send(apps, file.schema, _changed(rollout.sent, apps), plan.touched)
    except (ConfigError, KeyboardInterrupt) as error:
        if file.name not in running.apps or isinstance(error, _Superseded):
            raise
        print("The change failed." if isinstance(error, ConfigError) else "Interrupted.", "Restoring the last config.")
        outcome = _restore(file.name, running, plan, rollout)
        if isinstance(error, KeyboardInterrupt):
            print(outcome)
            raise
        raise ConfigError(f"{error}\n{outcome}") from None
    for model in status["models"]:
        if model["state"] not in ("ready", "idle"):
            print(f"Warning: this file does not change model '{model['name']}', whose state is `{model['state']}`.")


def _restore(gateway: str, running: Running, plan: Plan, rollout: _Rollout) -> str:
    """`running` was read after the keys were revoked, so they stay revoked."""
    apps = running.apps
    # A model that had no room for its successor has none for its old version either.
    tight = {name: apps[name] for name in apps.keys() & plan.in_place.keys()}
    first = apps | {name: without_surge(app, plan.in_place[name]) for name, app in tight.items()}
    changed = _changed(rollout.sent, apps)
    models = [name for name in models_of(apps[gateway]) if name in plan.touched or model_app(gateway, name) in changed]
    try:
        for stage in [first, apps] if tight else [apps]:
            rollout.send(stage, _as_it_runs(running), changed, models)
    except ConfigError as error:
        return f"The last config was not restored: {error}"
    return "The last good config is running again."


def _as_it_runs(running: Running) -> ServeDeploySchema:
    kept = {name: running.details.get(name) for name in ("target_capacity", "http_options", "proxy_location")}
    return ServeDeploySchema(applications=[], **{name: value for name, value in kept.items() if value is not None})


def _changed(old: dict[str, App], new: dict[str, App]) -> list[str]:
    """An application that has not changed is not waited for: it may have been down before."""
    return [name for name, app in new.items() if app != old.get(name)]
