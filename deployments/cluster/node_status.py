"""This module finds the nodes that have died, and those that Ray takes for alive though they do not answer."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from deployments.cluster.ray_internals import node_records

_CONNECT_S = 2
_PLANNED_ENDS = ("EXPECTED_TERMINATION", "AUTOSCALER_DRAIN_IDLE")


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    port: int  # its raylet's
    started_at: float = 0.0
    ended_at: float | None = None
    cause_of_death: str | None = None  # None if it is alive, or was stopped on purpose


def known_nodes() -> list[Node]:
    """Return the nodes that the head knows of, alive or not. This blocks."""
    return [node_of(record) for record in node_records()]


def node_of(record: Any) -> Node:
    ended_at = None
    cause = None
    if record.state == record.DEAD:
        ended_at = record.end_time_ms / 1000
        death = record.death_info
        if death.Reason.Name(death.reason) not in _PLANNED_ENDS:
            cause = death.reason_message.rstrip(".") or "Ray gives no cause"
    return Node(
        id=record.node_id.hex(),
        address=record.node_manager_address,
        port=record.node_manager_port,
        started_at=record.start_time_ms / 1000,
        ended_at=ended_at,
        cause_of_death=cause,
    )


def lost_among(nodes: list[Node]) -> list[Node]:
    """Return the nodes that have died unplanned, unless Ray has been started again at their address."""
    last_start: dict[str, float] = {}
    for node in nodes:
        last_start[node.address] = max(node.started_at, last_start.get(node.address, 0.0))
    return [node for node in nodes if node.cause_of_death and node.started_at == last_start[node.address]]


async def silent_among(nodes: Collection[Node]) -> set[str]:
    """Return the ids of the nodes that do not answer this one."""
    verdicts = await asyncio.gather(*map(_is_silent, nodes))
    return {node.id for node, is_silent in zip(nodes, verdicts, strict=True) if is_silent}


async def _is_silent(node: Node) -> bool:
    # One missed answer may be the fault of this process, if its event loop was busy.
    for _ in range(2):
        with suppress(OSError):
            async with asyncio.timeout(_CONNECT_S):
                _, writer = await asyncio.open_connection(node.address, node.port)
            writer.close()
            return False
    return True
