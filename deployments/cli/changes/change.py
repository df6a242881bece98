"""This module checks a config, prints the plan, asks if need be, and carries the plan out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deployments.cli.changes.deploy import submit, unpin_additions
from deployments.cli.changes.plan import Plan, plan_of
from deployments.cli.changes.preflight import check_cluster, check_ingress_environment, check_nodes
from deployments.cli.changes.progress import Patience, Stalled, wait_until_in_reach, wait_until_up
from deployments.cli.changes.revocation import without_revoked_keys
from deployments.cli.changes.risks import confirm, revokes_every_key, risks_of
from deployments.cli.changes.rollout import carry_out
from deployments.cli.changes.room import Room
from deployments.cli.changes.running import Running
from deployments.cli.changes.warnings import print_exposure, print_health_warnings
from deployments.cli.config.serve_file import ServeFile
from deployments.cli.models.checks import check_models
from deployments.cli.models.download import fetch
from deployments.cli.models.own_files import check_configs, check_templates
from deployments.cli.variables import is_local_cluster
from deployments.cluster.applications import BUILD_GATEWAY, BUILD_MODEL, user_config_of
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError

_REVOKING = Patience(total_s=120, hindered_s=15)


def print_dry_run(file: ServeFile) -> None:
    running = Running.find(file)
    _print_checked_plan(file, running, is_rollback=False)
    risks = risks_of(file.apps[file.name], running)
    if risks:
        print(f"It would ask first, since this change {', and '.join(risks)}.")


def change_to(file: ServeFile, is_confirmed: bool, is_rollback: bool) -> None:
    """Make the running gateway match the file. In a rollback, a model that comes back has its earlier commit."""
    running = Running.find(file)
    risks = risks_of(file.apps[file.name], running)
    must_ask = bool(risks) and not is_confirmed
    if must_ask:
        _ask(file, running, risks, is_rollback)

    # Unless there is a question, this comes first, so that it neither waits for the checks nor needs them to pass.
    has_revoked = _revoke_keys(running, user_config_of(file.apps[file.name]))
    running = Running.find(file)
    if must_ask:
        plan = _plan(file, running)  # the question came with the checks and the plan
    else:
        plan = _print_checked_plan(file, running, is_rollback)

    # Serve takes a replica on a silent node for one that serves, so it would feel free to stop the others first.
    if plan.tight and running.gateway_app and wait_until_in_reach(running.gateway_app, plan.tight.values()):
        running = _still_the_same(file, running)
        plan = _print_checked_plan(file, running, is_rollback)

    if is_local_cluster() and plan.starting:
        fetch(file)  # so that a model with no room for its successor is not down for the download
    if not is_rollback:
        unpin_additions(file, running)
    carry_out(file, plan, running, has_revoked)
    print_health_warnings(file)


def revoke_for_invalid_file(edit: Any, mistake: ConfigError, is_confirmed: bool) -> None:
    """Revoke the keys that a file lacks, since a mistake elsewhere in it must not keep a leaked key alive."""
    running = Running.find()
    if revokes_every_key(running.gateway_app, edit) and not is_confirmed:
        _, names = without_revoked_keys(running.gateway_app, edit)
        reason = "Nothing was changed. The file would also revoke every key, which needs a valid file or --yes."
        raise mistake.followed_by(f"{reason} {_not_revoked(names)}")
    _revoke_keys(running, edit)


def _ask(file: ServeFile, running: Running, risks: list[str], is_rollback: bool) -> None:
    _, names = without_revoked_keys(running.gateway_app, user_config_of(file.apps[file.name]))
    with _naming_unrevoked_keys(names):
        _print_checked_plan(file, running, is_rollback)
        confirm(risks)
        _still_the_same(file, running)


def _still_the_same(file: ServeFile, before: Running) -> Running:
    """Return what runs after a wait, unless someone has changed the config during it."""
    now = Running.find(file)
    if now.apps != before.apps:
        raise ConfigError("another config was applied meanwhile, so this change has not begun. Run this again.")
    return now


@contextmanager
def _naming_unrevoked_keys(names: list[str]) -> Iterator[None]:
    """Name the keys if the block fails, since someone who is revoking a leaked key must not think that it is done."""
    try:
        yield
    except ConfigError as error:
        if names:
            raise error.followed_by(_not_revoked(names)) from None
        raise
    except KeyboardInterrupt:
        if names:
            print(f"\n{_not_revoked(names)}")
        raise


def _not_revoked(names: list[str]) -> str:
    return f"These keys are not revoked: {', '.join(names)}."


def _revoke_keys(running: Running, edit: Any) -> bool:
    """Revoke the keys that `edit` lacks, and return whether there were any."""
    gateway, names = without_revoked_keys(running.gateway_app, edit)
    if not names:
        return False
    submit(running.schema, running.apps | {gateway["name"]: gateway}, running)
    try:
        wait_until_up(gateway, [], [], patience=_REVOKING)
    except Stalled as stall:
        print(f"Warning: an ingress that is out of reach takes the revoked keys until it is back. {stall}")
    except ConfigError:
        pass  # it is an error of the config that ran before
    print(f"Revoked these keys, whatever becomes of the rest of the file: {', '.join(names)}.")
    return True


def _plan(file: ServeFile, running: Running) -> Plan:
    room = Room(file, running, is_local_cluster())
    return plan_of(file, running, room.beside)


def _print_checked_plan(file: ServeFile, running: Running, is_rollback: bool) -> Plan:
    check_cluster(file, running)
    check_ingress_environment(file, running)
    print_exposure(file, is_rollback)
    check_nodes(file)

    plan = _plan(file, running)
    touched = [model for model in file.models if model.name in plan.touched]
    starting = [model for model in file.models if model.name in plan.starting]
    check_models(file, touched)
    check_configs(file, [model for model in starting if _runs_on_vllm(file, model)])
    check_templates(file, touched)

    if plan.lines:
        print("\n  ".join(["Plan:", *plan.lines]))
    else:
        print("No setting changes.")
    return plan


def _runs_on_vllm(file: ServeFile, model: ModelSpec) -> bool:
    """Return whether raygate builds the model's application. Another `import_path` may start another engine."""
    import_path = file.apps[file.app_of(model)]["import_path"]
    return import_path.replace("app.build", "app:build") in (BUILD_GATEWAY, BUILD_MODEL)
