"""Serve's request router for models: a conversation goes to the replica that holds its prefix."""

from contextlib import suppress
from typing import Any, TypeVar

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from deployments.cluster.destination import Destination, SameReplica
from deployments.cluster.ray_internals import ExactRouter
from gateway.routing.affinity import Affinity
from gateway.routing.prefix_hashes import PrefixHashes
from gateway.routing.subsets import subset_of

Argument = TypeVar("Argument")

_REPORT_PERIOD_S = 1
_SPARES = 3


def router_config() -> RequestRouterConfig:
    options: dict[str, Any] = {"request_router_class": PrefixRouter, "request_routing_stats_period_s": _REPORT_PERIOD_S}
    return RequestRouterConfig(**options)


class PrefixRouter(ExactRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity = Affinity()
        self._preferred: list[str] = []

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._affinity.hear({each.replica_id.unique_id: each.routing_stats for each in replicas})
        self._preferred = subset_of([each.replica_id.unique_id for each in replicas], *_place_among_callers())
        super().update_replicas(replicas)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve goes on to the second rank if the first is full."""
        if pending_request:
            self.begin_choosing(pending_request)
        if len(candidate_replicas) > 1 and (same := _argument(pending_request, SameReplica)):
            named = [each for each in candidate_replicas if each.replica_id.unique_id == same.replica]
            return [named or candidate_replicas]
        if len(candidate_replicas) > 1 and (wanted := _argument(pending_request, Destination)):
            candidate_replicas = _able_to_run(wanted.checkpoint, candidate_replicas)
        if len(candidate_replicas) < 2 or (prefix := _argument(pending_request, PrefixHashes)) is None:
            return [candidate_replicas]
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        first = replicas.pop(self._affinity.choose(prefix, replicas, self._preferred))
        return [[first], [replicas[each] for each in self._affinity.least_loaded(replicas)[:_SPARES]]]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._affinity.ended(replica_id.unique_id)

    def on_assigned(self, request: PendingRequest, replica: RunningReplica) -> None:
        self._affinity.began(_argument(request, PrefixHashes), replica.replica_id.unique_id)
        if destination := _argument(request, Destination):
            destination.replica = replica.replica_id.unique_id


def _place_among_callers() -> tuple[int, int]:
    """This process's rank among the replicas of its deployment, and how many those are."""
    with suppress(RayServeException):
        if (context := serve.get_replica_context()).rank is not None:
            return context.rank.rank, context.world_size
    return 0, 1


def _able_to_run(checkpoint: str, replicas: list[RunningReplica]) -> list[RunningReplica]:
    """One that has not reported yet may be able. If none is, any will do: its refusal tells the caller so."""
    return [each for each in replicas if each.routing_stats.get("checkpoint", checkpoint) == checkpoint] or replicas


def _argument(request: PendingRequest | None, kind: type[Argument]) -> Argument | None:
    return next((each for each in request.args if isinstance(each, kind)), None) if request else None
