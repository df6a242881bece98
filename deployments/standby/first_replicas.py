"""Serve's controller has a replica forked from the standby of `raygate serve`, while that runs and if it fits."""

import os
from pathlib import Path
from typing import Any

from deployments.engine.settings import EnginePlan
from deployments.standby import launcher
from deployments.standby.environment import import_kind

KIND_VARIABLE = "RAYGATE_HEAD_START_KIND"
_LISTENING = "00010000"  # a socket's flags in the kernel's table


def python_for(plan: EnginePlan, runtime_env: dict[str, Any]) -> str | None:
    """Return the command that starts the replica through the standby, or None. `raygate apply` may have added it."""
    if import_kind(plan) != os.environ[KIND_VARIABLE] or not _is_inherited(runtime_env):
        return None
    if not _is_listening(os.environ[launcher.HEAD_START]):
        return None
    return launcher.command()


def _is_inherited(runtime_env: dict[str, Any]) -> bool:
    """Say whether it has only variables that the controller has too, and so the standby."""
    return runtime_env.keys() <= {"env_vars"} and runtime_env.get("env_vars", {}).items() <= os.environ.items()


def _is_listening(standby: str) -> bool:
    """A connection would make it fork. The table also has the connections of earlier forks under its name."""
    sockets = Path("/proc/net/unix").read_text(errors="replace").splitlines()
    return any(row.endswith(standby) and row.split()[3] == _LISTENING for row in sockets)
