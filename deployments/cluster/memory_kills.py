"""This module finds the processes that Ray's memory monitor has killed. Serve reports them as any other death."""

import re
from dataclasses import dataclass
from typing import Any

from deployments.cluster.ray_internals import dead_actors

_MEMORY_IN_USE = re.compile(r"([\d.]+)GB\D+([\d.]+)GB")


@dataclass(frozen=True)
class MemoryKill:
    time: float
    process: str  # the class of its actor, such as `ServeReplica:raygate-chat:chat`
    address: str
    memory: str | None  # how full the node was


def memory_kills() -> list[MemoryKill]:
    """Return every such kill that the head remembers, oldest first. This blocks."""
    kills = [_kill_of(actor) for actor in dead_actors() if actor["DeathCause"].HasField("oom_context")]
    return sorted(kills, key=lambda kill: kill.time)


def _kill_of(actor: dict[str, Any]) -> MemoryKill:
    memory = None
    amounts = _MEMORY_IN_USE.search(actor["DeathCause"].oom_context.error_message)
    if amounts:
        memory = f"{amounts[1]} of {amounts[2]} GB"
    return MemoryKill(actor["EndTime"] / 1000, actor["ActorClassName"], actor["Address"]["IPAddress"], memory)
