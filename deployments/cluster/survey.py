"""A survey is what the status learns from Ray's head and from the nodes, beside what Serve's controller knows."""

import asyncio
from dataclasses import dataclass, field, replace

from ray.exceptions import RayError

from deployments.cluster.change_note import NotedChange, mark_of, noted_change
from deployments.cluster.memory_kills import MemoryKill, memory_kills
from deployments.cluster.node_status import Node, known_nodes, silent_among
from deployments.cluster.notes import last_failure_of
from deployments.cluster.ray_internals import draining_nodes
from deployments.cluster.replica_status import ReplicaStatus
from deployments.cluster.shared_reading import SharedReading
from gateway.results import LastFailure

_FRESH_S = 0.25
_KILLS_FRESH_S = 10  # The head sends every actor that has ever ended, which on a shared cluster may be thousands.
_TIMEOUT_S = 4


@dataclass(frozen=True)
class Survey:
    nodes: list[Node] = field(default_factory=list)
    silent_nodes: set[str] = field(default_factory=set)
    draining_nodes: set[str] = field(default_factory=set)
    kills: list[MemoryKill] = field(default_factory=list)
    failures: dict[str, LastFailure | None] = field(default_factory=dict)  # by model
    change: NotedChange | None = None
    is_head_silent: bool = False  # If so, the rest is what the head last said.


class Surveyor:
    def __init__(self, gateway: str, replicas: ReplicaStatus) -> None:
        self._gateway = gateway
        self._replicas = replicas
        self._head = SharedReading(self._ask_head)
        self._kills = SharedReading(memory_kills)
        self._last = Survey()

    async def survey(self) -> Survey:
        """Return a survey within seconds, whoever is silent."""
        try:
            survey, kills = await asyncio.gather(
                self._head.get(_FRESH_S, _TIMEOUT_S), self._kills.get(_KILLS_FRESH_S, _TIMEOUT_S)
            )
            self._last = replace(survey, kills=kills)
            survey = self._last
        except (TimeoutError, RayError):
            survey = replace(self._last, is_head_silent=True)
        live_nodes = [node for node in survey.nodes if node.ended_at is None]
        return replace(survey, silent_nodes=await silent_among(live_nodes))

    def _ask_head(self) -> Survey:
        nodes = known_nodes()
        change = noted_change(self._gateway, {node.id for node in nodes if node.ended_at is None})
        if change and mark_of(self._replicas.config) not in change.note.marks:
            change = None
        failures = {name: last_failure_of(app, name) for name, app in self._replicas.apps.items()}
        return Survey(nodes=nodes, draining_nodes=set(draining_nodes()), failures=failures, change=change)
