"""Serve's request router for models: a conversation goes to the replica that holds its prefix."""

from typing import Any
from weakref import WeakValueDictionary

from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from gateway.routing.affinity import Affinity
from gateway.routing.prefix_hashes import PrefixHashes

_REPORT_PERIOD_S = 1
_SPARES = 3


def router_config() -> RequestRouterConfig:
    options: dict[str, Any] = {"request_router_class": PrefixRouter, "request_routing_stats_period_s": _REPORT_PERIOD_S}
    return RequestRouterConfig(**options)


class PrefixRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity = Affinity()
        self._by_metadata: WeakValueDictionary[int, PendingRequest] = WeakValueDictionary()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._affinity.hear({each.replica_id.unique_id: each.routing_stats for each in replicas})
        super().update_replicas(replicas)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve goes on to the second rank if the first is full."""
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or Serve spins while all are full
            self._by_metadata[id(pending_request.metadata)] = pending_request
        if len(candidate_replicas) < 2 or (prefix := _prefix_in(pending_request)) is None:
            return [candidate_replicas]
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        first = replicas.pop(self._affinity.choose(prefix, replicas))
        return [[first], [replicas[each] for each in self._affinity.least_loaded(replicas)[:_SPARES]]]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._affinity.ended(replica_id.unique_id)

    def _fulfill_next_pending_request(self, replica: RunningReplica, request_metadata: Any = None) -> None:
        # Counted here, since a burst is routed whole before any of it is sent.
        if pending := self._get_pending_request_matching_internal_request_id(request_metadata):
            self._affinity.began(_prefix_in(pending), replica.replica_id.unique_id)
        super()._fulfill_next_pending_request(replica, request_metadata)

    def _get_pending_request_matching_internal_request_id(self, request_metadata: Any = None) -> PendingRequest | None:
        """Serve's own hangs on two calls of one request, and FIFOMixin's gives a replica to some other request."""
        pending = self._by_metadata.get(id(request_metadata))
        return pending if pending and not pending.future.done() else None


def _prefix_in(request: PendingRequest | None) -> PrefixHashes | None:
    return request.kwargs.get("trail") if request else None
