"""This module finds the changes that `raygate apply` and `raygate rollback` ask about, and asks."""

import sys
from collections.abc import Collection
from typing import Any, TypeVar

from deployments.cli.changes.differences import needs_key
from deployments.cli.changes.revocation import without_revoked_keys
from deployments.cli.changes.running import Running, models_of
from deployments.cluster.applications import App, user_config_of
from gateway.config.live import CapturesConfig, RequestLogConfig, StoreConfig, UsageConfig
from gateway.errors import ConfigError
from gateway.validation import Section

Settings = TypeVar("Settings", bound=Section)


def risks_of(gateway: App, running: Running) -> list[str]:
    """Return what the new config would lose. Each risk completes a sentence that begins with "This change"."""
    if running.gateway not in running.apps:
        if gateway["name"] == running.gateway:
            return ["replaces a gateway that was started from Python, whose models and keys are not known"]
        return []

    old_gateway = running.gateway_app
    old = user_config_of(old_gateway)
    new = user_config_of(gateway)
    risks = _removals("model", models_of(old_gateway), models_of(gateway))
    risks += _removals("upstream", old.get("upstreams") or (), new.get("upstreams") or ())
    if needs_key(old) and not needs_key(new):
        risks.append("opens the gateway to callers with no key")
    if revokes_every_key(old_gateway, new):
        risks.append("revokes every key")
    if _store_of(old) != _store_of(new):
        risks.append("changes the store")
        if not needs_key(old) and not needs_key(new):
            risks.append("opens the gateway if only the old store's keys have closed it (`keys: []` keeps it closed)")
    if _settings(UsageConfig, new.get("usage")).ttl_s < _settings(UsageConfig, old.get("usage")).ttl_s:
        risks.append("deletes older usage records, by lowering `usage.ttl_s`")
    old_log = _settings(RequestLogConfig, old.get("request_log"))
    if _settings(RequestLogConfig, new.get("request_log")).ttl_s < old_log.ttl_s:
        risks.append("deletes older request logs, by lowering `request_log.ttl_s`")
    old_captures = _settings(CapturesConfig, old.get("captures"))
    new_captures = _settings(CapturesConfig, new.get("captures"))
    if new_captures.ttl_s < old_captures.ttl_s or new_captures.max_bytes < old_captures.max_bytes:
        risks.append("deletes older captures, by lowering a limit under `captures`")
    return risks


def _removals(kind: str, old_names: Collection[str], new_names: Collection[str]) -> list[str]:
    """Return one risk for all the names that go, or none."""
    removed = [f"'{name}'" for name in old_names if name not in new_names]
    if not removed:
        return []
    if len(removed) == 1:
        return [f"removes {kind} {removed[0]}"]
    return [f"removes {len(removed)} {kind}s ({', '.join(removed)})"]


def _settings(section: type[Settings], given: Any) -> Settings:
    try:
        return section.read(given, "")
    except ConfigError:  # plain `serve deploy` checks nothing
        return section()


def revokes_every_key(gateway: App, edit: Any) -> bool:
    """Return whether the edited `user_config`, which may be invalid, lacks all of the gateway's keys."""
    after, revoked = without_revoked_keys(gateway, edit)
    return bool(revoked) and not user_config_of(after)["keys"]


def _store_of(user_config: dict[str, Any]) -> Any:
    """Return the store's settings, such that two ways to write the same store compare as equal."""
    given = user_config.get("store", {})
    if given is None:
        return None
    try:
        return StoreConfig.read(given, "")
    except ConfigError:  # plain `serve deploy` checks nothing
        return given


def confirm(risks: list[str]) -> None:
    """Raise a ConfigError unless the user says yes."""
    summary = f"This change {', and '.join(risks)}."
    if not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError(f"nothing was changed.\n{summary} There is no terminal to ask in: add --yes to go ahead.")
    # It goes to stderr, so that the question is seen when the output goes to a file.
    print(f"{summary}\nGo ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ConfigError("nothing was changed, since the answer was not yes.")
