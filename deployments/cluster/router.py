"""This is Serve's request router for models. It sends a conversation to the replica that holds its prefix.

It goes by what replicas have been sent, and not by vLLM's cache events, which would also tell what they have evicted.
In `make bench ARGS="--only cache_events"`, knowing every eviction gives 0.99 to 1.02 times as many cached tokens.
"""

import time
from contextlib import suppress
from typing import Any, TypeVar

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from deployments.cluster import reach
from deployments.cluster.destination import Destination, SameReplica
from deployments.cluster.ray_internals import ExactRouter, remote_endpoint_of
from gateway.routing.affinity import Affinity
from gateway.routing.prefix_hashes import PrefixHashes
from gateway.routing.subsets import subset_of

Argument = TypeVar("Argument")

_REPORT_PERIOD_S = 1
_SPARES = 3  # Serve tries this many other replicas if the chosen one is full.


def router_config() -> RequestRouterConfig:
    options: dict[str, Any] = {"request_router_class": PrefixRouter, "request_routing_stats_period_s": _REPORT_PERIOD_S}
    return RequestRouterConfig(**options)


class PrefixRouter(ExactRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity = Affinity()
        self._preferred: list[str] = []
        self._outages_seen: dict[str, int] = {}  # of each replica's host
        self._known_since: dict[str, float] = {}

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        reports = {replica.replica_id.unique_id: replica.routing_stats for replica in replicas}
        self._affinity.hear(reports)
        now = time.monotonic()
        self._known_since = {id: self._known_since.get(id, now) for id in reports}
        own_rank, callers = _place_among_callers()
        self._preferred = subset_of(list(reports), own_rank, callers)

        endpoints = {replica.replica_id.unique_id: remote_endpoint_of(replica) for replica in replicas}
        reach.this_process().know(self.deployment_id, endpoints)
        self._outages_seen = {id: count for id, count in self._outages_seen.items() if id in reports}
        super().update_replicas(replicas)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Return the replicas in ranks. Serve goes on to the second rank if the first is full."""
        if pending_request is None:
            return [candidate_replicas]
        self.begin_choosing(pending_request)
        candidate_replicas = await self._within_reach(candidate_replicas)
        if len(candidate_replicas) < 2:
            return [candidate_replicas]

        same = _argument(pending_request, SameReplica)
        if same:
            named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == same.replica]
            return [named or candidate_replicas]

        destination = _argument(pending_request, Destination)
        if destination:
            candidate_replicas = _able_to_run(destination.checkpoint, candidate_replicas)

        prefix = _argument(pending_request, PrefixHashes)
        if prefix is None or len(candidate_replicas) < 2:
            return [candidate_replicas]
        return self._ranked_for(prefix, candidate_replicas)

    async def _within_reach(self, replicas: list[RunningReplica]) -> list[RunningReplica]:
        """Return the replicas that this process can call. With none, Serve waits and asks again."""
        known = reach.this_process()
        by_id = {replica.replica_id.unique_id: replica for replica in replicas}
        reachable = known.best_of(list(by_id))

        # After an outage, the old connections to a host stay quiet until TCP tries again, which can take minutes.
        now = time.monotonic()
        for id in reachable:
            contact = known.contact(id)
            if contact.outages and not contact.is_settled(now):
                self.skip_asking_for_load(by_id[id])
                if self._outages_seen.get(id) != contact.outages:
                    self._outages_seen[id] = contact.outages
                    known.cut_off({id})  # A brief silence may have left some calls open.
                    await self.reconnect(by_id[id])
        return [by_id[id] for id in reachable]

    def _ranked_for(self, prefix: PrefixHashes, candidates: list[RunningReplica]) -> list[list[RunningReplica]]:
        by_id = {replica.replica_id.unique_id: replica for replica in candidates}
        best_id = self._affinity.choose(prefix, by_id, self._preferred)
        best = by_id.pop(best_id)
        spare_ids = self._affinity.least_loaded(by_id)[:_SPARES]
        return [[best], [by_id[id] for id in spare_ids]]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._affinity.ended(replica_id.unique_id)

    def on_assigned(self, request: PendingRequest, replica: RunningReplica) -> None:
        self._affinity.began(_argument(request, PrefixHashes), replica.replica_id.unique_id)
        destination = _argument(request, Destination)
        if destination:
            destination.replica = replica.replica_id.unique_id
            destination.replica_since = self._known_since.get(destination.replica)
            destination.sent_at = time.monotonic()


def _place_among_callers() -> tuple[int, int]:
    """Return this process's rank among the replicas of its deployment, and how many those are."""
    # Serve raises in a process that is no replica.
    with suppress(RayServeException):
        context = serve.get_replica_context()
        if context.rank is not None:
            return context.rank.rank, context.world_size
    return 0, 1


def _able_to_run(checkpoint: str, replicas: list[RunningReplica]) -> list[RunningReplica]:
    """Return the replicas that have that version of the model, or have not yet reported which they have."""
    able = [replica for replica in replicas if replica.routing_stats.get("checkpoint", checkpoint) == checkpoint]
    # If none is able, any will do, since its refusal tells the caller so.
    return able or replicas


def _argument(request: PendingRequest, kind: type[Argument]) -> Argument | None:
    for argument in request.args:
        if isinstance(argument, kind):
            return argument
    return None
