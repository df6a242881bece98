"""This module compares two configs for the plan. It gives only names, since a value may be a secret."""

from collections.abc import Iterator
from typing import Any

from deployments.cli.changes.running import by_name

_TABLES = {
    "aliases": "alias",
    "upstreams": "upstream",
    "adapters": "LoRA",
    "fallbacks": "the fallbacks of",
    "teams": "team",
    "guards": "guard",
}
_NOT_SET = object()  # for some settings, null differs from the default


def changed_names(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the settings that differ, with each engine argument by itself."""
    names = [name for name in old | new if old.get(name) != new.get(name)]
    if "engine" in names:
        names.remove("engine")
        arguments = changed_names(old.get("engine") or {}, new.get("engine") or {})
        names += [f"engine.{name}" for name in arguments]
    return names


def table_changes(kind: str, old: dict[str, Any], new: dict[str, Any], removal: str = "Remove") -> Iterator[str]:
    """Yield a line for each entry that is added, removed or changed."""
    for name in old | new:
        if old.get(name) == new.get(name):
            continue
        if name not in old:
            yield f"Add {kind} '{name}'."
        elif name not in new:
            yield f"{removal} {kind} '{name}'."
        else:
            yield f"Change {kind} '{name}'."


def user_config_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each change to the gateway's own settings. Its models are left out."""
    for setting, kind in _TABLES.items():
        yield from table_changes(kind, _as_table(old.get(setting)), _as_table(new.get(setting)))
    yield from _key_changes(old, new)
    for setting in old | new:
        is_reported = setting in _TABLES or setting in ("keys", "models")
        if not is_reported and old.get(setting, _NOT_SET) != new.get(setting, _NOT_SET):
            yield f"Change `{setting}`."


def needs_key(user_config: dict[str, Any]) -> bool:
    return "keys" in user_config or "jwt" in user_config


def _key_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    if needs_key(old) and not needs_key(new):
        setting = "keys" if "keys" in old else "jwt"
        yield f"Remove `{setting}`. Warning: anyone will be able to use the gateway, unless its store has had a key."
        return
    yield from table_changes("key", _as_table(old.get("keys")), _as_table(new.get("keys")), removal="Revoke")
    if needs_key(new) and not needs_key(old):
        yield "Require a key from every caller."


def _as_table(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return by_name(value)
    if isinstance(value, dict):
        return value
    return {}
