"""`raygate apply` notes in the cluster how far it has come, so that the status can tell of a change that stopped."""

import hashlib
from dataclasses import dataclass
from typing import Any

import orjson
import ray

from deployments.cluster.applications import App, user_config_of
from deployments.cluster.ray_internals import is_process_alive, read_shared, write_shared


@dataclass(frozen=True)
class ChangeNote:
    marks: list[str]  # of the configs that the change passes through. Under any other, the note is out of date.
    sent: int  # how many of its steps Serve has been given
    steps: int
    undone_since: str | None = None  # if these are the steps of an undo, why the change failed


@dataclass(frozen=True)
class NotedChange:
    note: ChangeNote
    is_command_running: bool


def write_note(gateway: str, note: ChangeNote) -> None:
    context = ray.get_runtime_context()
    record = {"note": note, "process": context.get_worker_id(), "node": context.get_node_id()}
    write_shared(f"change/{gateway}", orjson.dumps(record))


def clear_note(gateway: str) -> None:
    write_shared(f"change/{gateway}", None)


def noted_change(gateway: str, live_nodes: set[str]) -> NotedChange | None:
    """Return the change that has begun and not ended well, if there is one. This blocks."""
    saved = read_shared(f"change/{gateway}")
    if not saved:
        return None
    record = orjson.loads(saved)
    # Only its own node tells the head of a command's end.
    is_running = record["node"] in live_nodes and is_process_alive(record["process"])
    return NotedChange(ChangeNote(**record["note"]), is_running)


def mark_of(gateway: App) -> str:
    """Return a digest of the config. Revoking a key leaves it the same, since a refused file can do that too."""
    settings: dict[str, Any] = dict(user_config_of(gateway))
    settings["keys"] = "keys" in settings
    text = orjson.dumps([gateway.get("args"), settings], option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    return hashlib.sha256(text).hexdigest()
