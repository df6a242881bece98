"""`raygate keys` manages the keys in the running gateway's store."""

import getpass
import socket
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson
import yaml

from deployments.cli.gateway_calls import GatewayCalls, gateway_calls
from deployments.cli.signals import StopSignals
from deployments.cluster.applications import user_config_of
from gateway.conversation import Json
from gateway.errors import ConfigError
from gateway.usage.days import as_text
from gateway.usage.formats import aligned
from gateway.usage.records import printable

_RATES = ("requests_per_minute", "tokens_per_minute", "concurrent_requests")
_SETTINGS = ("team", "models", "expires", "admin", "private_cache", "capture", "budget", *_RATES)
_OPTIONS_OF = {"create": _SETTINGS, "rotate": ("grace",)}
_PAGE = 10_000
_STAYS_CLOSED = (
    "Every caller now needs a key. Add `keys: []` to the config, so that this holds even if the store is lost."
)


class _Keys:
    def __init__(self, gateway: GatewayCalls) -> None:
        self._gateway = gateway

    def ask(self, action: str, *arguments: Any) -> Json:
        result: Json = self._gateway.ask("keys", action, *arguments)
        return result

    def all_pages(self, action: str, query: Json, next_query: Callable[[Json], Json]) -> list[Json]:
        page = self.ask(action, query | {"limit": _PAGE})
        rows: list[Json] = page["data"]
        while page["has_more"]:
            page = self.ask(action, query | {"limit": _PAGE} | next_query(rows[-1]))
            rows += page["data"]
        return rows


def run(arguments: Namespace, signals: StopSignals) -> None:
    fields = _fields_of(arguments)  # finding a mistake needs no cluster
    with gateway_calls(signals) as gateway:
        result = _perform(_Keys(gateway), arguments.action, arguments.name, fields)

    if arguments.json:
        print(orjson.dumps(result, option=orjson.OPT_INDENT_2).decode())
    else:
        print(_as_text(arguments.action, result), end="")
    if arguments.action == "create" and user_config_of(gateway.running.gateway_app).keys().isdisjoint({"keys", "jwt"}):
        print(_STAYS_CLOSED, file=sys.stderr)


def _fields_of(arguments: Namespace) -> Json:
    action = arguments.action
    if action in ("create", "rotate", "revoke") and not arguments.name:
        raise ConfigError(f"name the key, as in: raygate keys {action} ada")
    if action == "list" and arguments.name:
        raise ConfigError("`raygate keys list` takes no name")

    fields = {}
    for name in (*_SETTINGS, "grace"):
        value = getattr(arguments, name)
        if value is None or value is False:
            continue
        if name not in _OPTIONS_OF.get(action, ()):
            raise ConfigError(f"`raygate keys {action}` does not take --{name.replace('_', '-')}")
        fields[name] = value

    if "models" in fields:
        fields["models"] = [name.strip() for name in ",".join(fields["models"]).split(",") if name.strip()]
    if "budget" in fields:
        with suppress(yaml.YAMLError):  # the gateway then says what a budget looks like
            fields["budget"] = yaml.safe_load(fields["budget"])
    return fields


def _perform(keys: _Keys, action: str, name: str | None, fields: Json) -> Any:
    match action:
        case "create":
            return keys.ask("create", fields | {"name": name}, _author())
        case "rotate":
            return keys.ask("rotate", name, fields, _author())
        case "revoke":
            return keys.ask("revoke", name, _author())
        case "list":
            return keys.all_pages("listed", {}, lambda last: {"after": last["name"]})
    return keys.all_pages("changes", {"name": name}, lambda last: {"before": last["number"]})


def _author() -> str:
    """Return who runs the command. No key's name has a space, so this cannot be taken for one."""
    user = "(unknown)"
    with suppress(KeyError, OSError):  # a container may run under an id that has no name
        user = getpass.getuser()
    return printable(f"{user} on {socket.gethostname()}")


def _as_text(action: str, result: Any) -> str:
    if action == "list":
        return _table(["NAME", "SOURCE", "TEAM", "MODELS", "ADMIN", "EXPIRES"], [_key_cells(key) for key in result])
    if action == "history":
        lines = [[as_text(change["time"]), change["action"], change["name"], change["by"]] for change in result]
        return _table(["TIME", "ACTION", "NAME", "BY"], lines)
    if action == "revoke":
        return f"The key '{result['name']}' is revoked.\n"

    text = f"The key '{result['name']}', which is shown only now:\n\n  {result['key']}\n\n"
    if result["old_secret_expires_at"]:
        text += f"The old secret works until {as_text(result['old_secret_expires_at'])}.\n"
    elif action == "rotate":
        text += "The old secret no longer works.\n"
    return text


def _key_cells(key: Json) -> list[str]:
    models = "all"
    if "models" in key:
        models = ",".join(key["models"]) or "none"
    admin = "yes" if key.get("admin") else "no"
    return [key["name"], key["source"], key.get("team", "-"), models, admin, key.get("expires", "-")]


def _table(heading: list[str], lines: list[list[str]]) -> str:
    if not lines:
        return "There are none.\n"
    return aligned([heading, *lines], name_columns=len(heading))
