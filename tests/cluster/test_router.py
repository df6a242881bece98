"""The router, driven by Serve's own routing loop, with stand-ins for the replicas."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from deployments.cluster.destination import Destination, SameReplica
from deployments.cluster.router import PrefixRouter
from gateway.routing.affinity import LoadReporter

MODEL = DeploymentID("model", "app")


class Replica:
    max_ongoing_requests = 100

    def __init__(self, name, **routing_stats):
        self.replica_id = ReplicaID(name, MODEL)
        self.routing_stats = LoadReporter().report(0) | routing_stats
        self.ongoing = 0
        self._replica_info = SimpleNamespace(node_ip=None, port=None)

    async def get_queue_len(self, deadline_s):
        return self.ongoing


def router_of(replicas, router_class=PrefixRouter):
    router = router_class(MODEL, DeploymentHandleSource.REPLICA)
    router.update_replicas(replicas)
    return router


async def routed(router, *arguments):
    """Return the name of the replica that a call gets. All calls belong to one request, as an ingress's shards do."""
    call = PendingRequest(list(arguments), {}, RequestMetadata("request", "request"))
    replica = await asyncio.wait_for(router._choose_replica_for_request(call), 30)
    return replica.replica_id.unique_id


@pytest.mark.parametrize(("named", "allowed"), [("b", {"b"}), ("gone", {"a", "b", "c"})])
def test_a_follow_up_goes_to_its_replica_while_that_lives(named, allowed):
    async def route():
        router = router_of([Replica(name) for name in "abc"])
        return await routed(router, "an id", SameReplica(named))

    assert asyncio.run(route()) in allowed


def test_each_of_one_requests_calls_gets_the_replica_that_was_chosen_for_it():
    wanted = list("abcabccba")
    destinations = [Destination(checkpoint) for checkpoint in wanted]

    async def route():
        router = router_of([Replica(name, checkpoint=name) for name in "abc"])
        return await asyncio.gather(*(routed(router, destination) for destination in destinations))

    assert asyncio.run(route()) == wanted
    assert [destination.replica for destination in destinations] == wanted


def test_a_call_backs_off_while_its_replica_is_full_and_then_gets_it():
    replica = Replica("a")
    replica.ongoing = replica.max_ongoing_requests

    class FreedByWaiting(PrefixRouter):
        async def _backoff(self, attempt):
            replica.ongoing = 0

    async def route():
        return await routed(router_of([replica], FreedByWaiting))

    assert asyncio.run(route()) == "a"
