"""This module works out what `raygate apply` will change, and in which order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray.serve.schema import ServeApplicationSchema

from deployments.cli.changes.differences import changed_names, table_changes, user_config_changes
from deployments.cli.changes.revocation import without_revoked_keys
from deployments.cli.changes.running import Running, models_of, plain_options
from deployments.cli.config.serve_file import ServeFile
from deployments.cluster.applications import App, model_app, models_run_by, user_config_of, with_options
from deployments.cluster.ray_internals import code_version
from gateway.config.models import INGRESS, PREFILL, ModelSpec
from gateway.config.reading import read_live_config
from gateway.errors import ConfigError

# It says whether the file's models fit beside the running replicas of some changed models and some removed ones.
HasRoom = Callable[[list[str], list[str]], bool]

_OPTIONS_THAT_RESTART = ("ray_actor_options", "placement_group_", "max_replicas_per_node", "gang_scheduling_config")


@dataclass
class Plan:
    """A plan has the lines that the user sees, and the configs that a rollout sends."""

    lines: list[str] = field(default_factory=list)
    # Each replaces all that runs. While models start, the first keeps the old aliases and the models that will go.
    stages: list[dict[str, App]] = field(default_factory=list)
    starting: list[str] = field(default_factory=list)  # models that get replicas with new settings
    touched: list[str] = field(default_factory=list)  # those, and models with any other change
    # These models may have no room for two versions when the change is undone. Each stands under its application.
    tight: dict[str, str] = field(default_factory=dict)


def plan_of(file: ServeFile, running: Running, has_room: HasRoom) -> Plan:
    return _Planner(file, running, has_room).plan()


def without_surge(app: App, model: str) -> App:
    """Return the application with options that make Serve stop a replica of the model before it starts another."""
    has_prefill = any(entry.get("name") == model and entry.get("prefill") for entry in models_run_by(app))
    if has_prefill:
        app = with_options(app, model + PREFILL, max_surge_percent=0)
    return with_options(app, model, max_surge_percent=0)


class _Planner:
    """A planner makes one plan. It takes the models in the file's order, so the earlier ones get the spare room."""

    def __init__(self, file: ServeFile, running: Running, has_room: HasRoom) -> None:
        self._file = file
        self._running = running
        self._has_room = has_room
        self._old_gateway = running.gateway_app
        self._new_gateway = file.apps[file.name]
        self._old_models = models_of(self._old_gateway)
        self._new_models = models_of(self._new_gateway)
        self._restarts_all = file.name not in running.apps or not _is_same_code(self._old_gateway, self._new_gateway)

        self._plan = Plan()
        self._first_apps = dict(file.apps)  # the file's, but with no surge for a model that has no room
        self._surging: list[str] = []  # models that serve until their successors are ready
        self._lingering: list[str] = []  # removed models that serve until the others have started

    def plan(self) -> Plan:
        self._plan_ingress()
        for model in self._file.models:
            if model.name in self._old_models:
                self._plan_change(model)
            else:
                self._plan_addition(model)
        self._plan.touched += self._plan.starting
        self._plan_removals()
        self._plan_other_apps()
        self._plan.lines += user_config_changes(user_config_of(self._old_gateway), user_config_of(self._new_gateway))
        self._plan.stages = self._stages()
        return self._plan

    def _plan_ingress(self) -> None:
        if not self._old_gateway:
            return
        if self._restarts_all:
            line = f"Restart the ingress and every model in the application '{self._file.name}', which has changed."
            self._plan.lines.append(line)
            return

        changed = _changed_options(self._old_gateway, self._new_gateway, INGRESS)
        if not changed:
            return
        if _need_restart(changed):
            effect = "Each replica serves until its successor is ready."
        else:
            effect = "Nothing restarts."
        self._plan.lines.append(f"Change the ingress: {', '.join(changed)}. {effect}")

    def _plan_addition(self, model: ModelSpec) -> None:
        self._plan.starting.append(model.name)
        if model.source == model.name:
            self._plan.lines.append(f"Add model '{model.name}'.")
        else:
            self._plan.lines.append(f"Add model '{model.name}' ({model.source}).")

    def _plan_change(self, model: ModelSpec) -> None:
        name = model.name
        app_name = self._file.app_of(model)
        old_app = self._running.apps.get(app_name, {})
        new_app = self._file.apps[app_name]

        options = _changed_options(old_app, new_app, name)
        prefill_options = _changed_options(old_app, new_app, name + PREFILL)
        changed = changed_names(self._old_models[name], self._new_models[name]) + options
        changed += [f"prefill.{option}" for option in prefill_options]
        if changed:
            action = f"Change model '{name}': {', '.join(changed)}."
        else:
            action = f"Restart model '{name}'."

        restarts = not old_app or not _is_same_code(old_app, new_app) or _need_restart(options + prefill_options)
        if restarts:
            self._plan.starting.append(name)
            self._plan.lines.append(f"{action} {self._plan_restart(name, app_name)}")
        elif changed:
            self._plan.touched.append(name)
            self._plan.lines.append(f"{action} No replica restarts.")

    def _plan_restart(self, name: str, app_name: str) -> str:
        """Decide whether the model serves until its successor is ready, and return a sentence that says so."""
        if self._moves(name, app_name):
            return "It moves to another application, so it is down until it has started there."
        replicas = self._running.replicas_of(app_name, name)
        if not replicas:
            return "It has no replica now."

        surge = self._chosen_surge(name, app_name)
        if surge or (surge is None and self._has_room([*self._surging, name], [])):
            self._surging.append(name)
            return "It serves until its successor is ready."

        if surge is None:
            reason = "There is no room for its successor beside it, so"
            self._first_apps[app_name] = without_surge(self._first_apps[app_name], name)
            self._plan.tight[app_name] = name
        else:
            reason = "With no surge,"
        if replicas == 1:
            return f"{reason} it is down until that is ready."
        return f"{reason} its replicas restart a few at a time."

    def _moves(self, name: str, app_name: str) -> bool:
        if not models_run_by(self._running.apps.get(app_name, {})):
            return True
        had_own_app = model_app(self._file.name, name) in self._running.apps
        return app_name == self._file.name and had_own_app

    def _chosen_surge(self, name: str, app_name: str) -> float | None:
        """Return the model's `max_surge_percent`, or None if the file leaves that to the plan."""
        default = None
        if app_name == self._file.name:  # a model in the gateway's own application has Serve's default
            default = 0
        surge: float | None = plain_options(self._file.apps[app_name], name).get("max_surge_percent", default)
        return surge

    def _plan_removals(self) -> None:
        removed = [name for name in self._old_models if name not in self._new_models]
        if not removed:
            return
        # A model that goes serves on only if the others, with their successors, do not need its room.
        if self._has_room(self._surging, removed):
            self._lingering = removed
            effect = "Its open streams finish."
        else:
            effect = "It stops first, to make room."
            for model in self._file.live.models:
                if model.name in self._surging:
                    self._plan.tight[self._file.app_of(model)] = model.name
        self._plan.lines += [f"Remove model '{name}'. {effect}" for name in removed]

    def _plan_other_apps(self) -> None:
        """Add a line for each application that a Serve file brings besides the ingress's and the models'."""
        reported = set()
        for gateway in (self._file.name, self._old_gateway.get("name", self._file.name)):
            reported.add(gateway)
            reported.update(model_app(gateway, name) for name in self._old_models | self._new_models)
        old = {name: app for name, app in self._running.apps.items() if name not in reported}
        new = {name: app for name, app in self._file.apps.items() if name not in reported}
        self._plan.lines += table_changes("application", old, new)

    def _stages(self) -> list[dict[str, App]]:
        if self._plan.starting and not self._restarts_all and not self._file.bundled:
            return [self._while_starting(), self._file.apps]
        if self._first_apps != self._file.apps:
            return [self._first_apps, self._file.apps]
        return [self._file.apps]

    def _while_starting(self) -> dict[str, App]:
        """Return a stage with the new models and the lingering ones, under the gateway's old settings."""
        name = self._file.name
        wanted = user_config_of(self._new_gateway)
        gateway, _ = without_revoked_keys(self._running.apps[name], wanted)
        old_models = models_of(gateway)
        models = wanted["models"] + [old_models[model] for model in self._lingering]
        config = user_config_of(gateway) | {"models": models}
        if wanted.get("guards"):
            config["guards"] = self._guards_while_starting(config.get("guards") or [], wanted["guards"])
        try:
            staged = read_live_config(config, [])
        except ConfigError:  # the old settings do not fit the new models
            return self._first_apps
        added_keys = {key.name for key in self._file.live.keys or ()} - {key.name for key in staged.keys or ()}
        if any(added_keys.intersection(guard.keys or ()) for guard in staged.guards):  # an ingress would refuse that
            return self._first_apps

        stage = dict(self._first_apps)
        for model in self._lingering:
            app_name = model_app(name, model)
            if app_name in self._running.apps:
                stage[app_name] = self._running.apps[app_name]
        stage[name] = with_options(gateway, INGRESS, user_config=config)
        return stage

    def _guards_while_starting(self, old: list[Any], wanted: list[Any]) -> list[Any]:
        """Return the old guards, and the new ones for the models that are added, so that those never serve without."""
        added = [name for name in self._new_models if name not in self._old_models]
        guards = list(old)
        for given, guard in zip(wanted, self._file.live.guards, strict=True):
            models = [name for name in added if guard.models is None or name in guard.models]
            if models and given not in old:
                guards.append(given | {"name": f"{guard.name[:58]} (new)", "models": models})
        return guards


def _is_same_code(old: App, new: App) -> bool:
    """Return whether Serve takes the two for one version, and so restarts nothing for the difference."""
    return code_version(ServeApplicationSchema(**old)) == code_version(ServeApplicationSchema(**new))


def _changed_options(old: App, new: App, deployment: str) -> list[str]:
    return changed_names(plain_options(old, deployment), plain_options(new, deployment))


def _need_restart(changed_options: list[str]) -> bool:
    return any(name.startswith(_OPTIONS_THAT_RESTART) for name in changed_options)
