"""This module carries a plan out, and undoes it if it fails."""

from contextlib import suppress
from dataclasses import replace

from ray.serve.schema import ServeDeploySchema

from deployments.cli.changes.deploy import submit
from deployments.cli.changes.history import History
from deployments.cli.changes.plan import Plan, without_surge
from deployments.cli.changes.progress import ENDLESS, Patience, Stalled, is_up, wait_until_up
from deployments.cli.changes.revocation import without_revoked_keys
from deployments.cli.changes.running import Running, models_of
from deployments.cli.config.serve_file import ServeFile
from deployments.cluster.applications import App, model_app, user_config_of
from deployments.cluster.change_note import ChangeNote, clear_note, mark_of, write_note
from gateway.access.keys import digests_in
from gateway.conversation import Json
from gateway.errors import ConfigError, GatewayError

# An undo waits for a large model to load again, but not for a node that is away.
_UNDOING = Patience(total_s=1200, hindered_s=15)


class _Superseded(ConfigError):
    """Someone else has applied a config meanwhile, and theirs must not be undone."""


class _Rollout:
    """A rollout sends one config after another. Meanwhile someone else may revoke a key, or apply their own file."""

    def __init__(self, file: ServeFile, running: Running, stages: list[dict[str, App]]) -> None:
        self._file = file
        self.sent = running.apps
        self._revoked: set[str] = set()
        marks = [mark_of(apps.get(file.name, {})) for apps in (running.apps, *stages)]
        self._note = ChangeNote(marks, sent=0, steps=len(stages))
        self._patience = ENDLESS

    def begin_undo(self, cause: str, steps: int) -> None:
        self._note = replace(self._note, sent=0, steps=steps, undone_since=cause)
        self._patience = _UNDOING

    def send(self, apps: dict[str, App], schema: ServeDeploySchema, watched: list[str], models: list[str]) -> Json:
        self._notice_others()
        write_note(self._file.name, self._note)
        self.sent = self._without_revoked(apps)
        submit(schema, self.sent, Running.find(self._file))
        self._note = replace(self._note, sent=self._note.sent + 1)
        write_note(self._file.name, self._note)
        return wait_until_up(self.sent[self._file.name], watched, models, self._notice_others, self._patience)

    def _notice_others(self) -> None:
        now = Running.find(self._file).apps
        self._revoked |= self._digests_in(self.sent) - self._digests_in(now)
        self.sent = self._without_revoked(self.sent)
        if now != self.sent:
            raise _Superseded("another config was applied meanwhile, so this change stops where it is")

    def _digests_in(self, apps: dict[str, App]) -> set[str]:
        keys = user_config_of(apps.get(self._file.name, {})).get("keys") or ()
        digests = set()
        for key in keys:
            digests.update(digests_in(key.get("sha256")))
        return digests

    def _without_revoked(self, apps: dict[str, App]) -> dict[str, App]:
        digests = self._digests_in(apps)
        if not digests & self._revoked:
            return apps
        edit = {"keys": list(digests - self._revoked)}
        gateway, _ = without_revoked_keys(apps[self._file.name], edit)
        return apps | {self._file.name: gateway}


def carry_out(file: ServeFile, plan: Plan, running: Running, has_revoked: bool) -> None:
    """Send the plan's stages, and restore the running config if one fails.

    `running` was read after the keys were revoked, so they stay revoked in an undo and in a rollback.
    """
    history = History(file.name)
    has_config = running.gateway in running.apps
    is_change = has_config and (has_revoked or file.apps != running.apps)
    if is_change:
        history.record(running.apps, plan.stages)
    elif not has_config:
        history.clear()

    rollout = _Rollout(file, running, plan.stages)
    try:
        for apps in plan.stages:
            status = rollout.send(apps, file.schema, _changed(rollout.sent, apps), plan.touched)
    except (ConfigError, KeyboardInterrupt) as error:
        if isinstance(error, _Superseded):
            raise
        if file.name not in running.apps:
            clear_note(file.name)
            raise
        if isinstance(error, KeyboardInterrupt):
            print("Interrupted. Restoring the last config.")
            print(_undo(file.name, running, plan, rollout, history, is_change, "it was interrupted."))
            raise
        print("The change failed. Restoring the last config.")
        outcome = _undo(file.name, running, plan, rollout, history, is_change, str(error))
        raise error.followed_by(outcome) from None

    clear_note(file.name)
    for model in status["models"]:
        if not is_up(model):
            print(f"Warning: this file does not change model '{model['name']}', whose state is `{model['state']}`.")


def _undo(
    gateway: str, running: Running, plan: Plan, rollout: _Rollout, history: History, is_recorded: bool, cause: str
) -> str:
    """Go back to the running config, and return a sentence on how that went."""
    try:
        _restore(gateway, running, plan, rollout, cause)
    except Stalled as stall:
        outcome = f"Serve has the last config again, but cannot run all of it yet. {stall} It goes on by itself."
    except (ConfigError, GatewayError) as failure:
        return f"The last config was not restored: {failure}"
    else:
        outcome = "The last good config is running again."
        clear_note(gateway)
    if is_recorded:
        history.take_back()
    return outcome


def _restore(gateway: str, running: Running, plan: Plan, rollout: _Rollout, cause: str) -> None:
    apps = running.apps
    tight = {name: without_surge(apps[name], model) for name, model in plan.tight.items() if name in apps}
    changed = _changed(rollout.sent, apps)
    models = [name for name in models_of(apps[gateway]) if name in plan.touched or model_app(gateway, name) in changed]
    if not tight:
        rollout.begin_undo(cause, steps=1)
    else:
        rollout.begin_undo(cause, steps=2)
        with suppress(Stalled):  # the last step must still be sent
            rollout.send(apps | tight, running.schema, changed, models)
    rollout.send(apps, running.schema, changed, models)


def _changed(old: dict[str, App], new: dict[str, App]) -> list[str]:
    """Return the applications to wait for. One that has not changed may have been down before."""
    return [name for name, app in new.items() if app != old.get(name)]
