"""A SQLite store on a cluster of several nodes, under plain `serve run`."""

import httpx
import pytest
import ray
from ray import serve

from deployments.cli.commands.drain import check_leaves_no_store
from deployments.cluster.ray_internals import read_shared, serve_details, write_shared
from gateway.errors import ConfigError
from tests.support.fleet import Fleet
from tests.support.server import answers, eventually


@pytest.fixture(scope="module")
def fleet():
    with Fleet() as fleet:
        # By Serve's own rules, this node would be at least as good for the ingress as the head.
        fleet.worker = fleet.cluster.add_node(num_cpus=8, object_store_memory=100 << 20, resources={"back": 9})
        yield fleet


def deploy(fleet, **options):
    user_config = {"store": {"url": f"sqlite:///{fleet.folder}/store.db"}}
    fleet.deploy([], [{"name": "ingress", "user_config": user_config, **options}])


def running_replicas():
    deployments = serve_details()["applications"]["raygate"]["deployments"]
    replicas = deployments.get("ingress", {}).get("replicas", [])
    return [replica for replica in replicas if replica["state"] == "RUNNING"]


def test_a_lone_ingress_comes_back_to_its_store_even_if_the_head_is_fully_booked(fleet):
    booking = ray.util.placement_group([{"CPU": 1, "front": 1}])
    ray.get(booking.ready(), timeout=30)
    deploy(fleet)
    (first,) = eventually(running_replicas, timeout=120)
    assert first["node_id"] == fleet.cluster.head_node.node_id

    ray.kill(ray.get_actor(first["actor_name"], namespace="serve"))
    (second,) = eventually(lambda: [new for new in running_replicas() if new["pid"] != first["pid"]], timeout=120)
    assert second["node_id"] == fleet.cluster.head_node.node_id
    check_leaves_no_store(fleet.worker.node_id)
    ray.util.remove_placement_group(booking)


def test_an_ingress_that_is_placed_elsewhere_says_so_and_its_node_is_not_drained(fleet):
    note = f"store/raygate/{fleet.folder}/store.db"
    assert eventually(lambda: read_shared(note)) == ray.util.get_node_ip_address().encode()
    write_shared(note, b"10.0.0.1")  # since both nodes have one address here
    deploy(fleet, ray_actor_options={"num_cpus": 0, "resources": {"back": 1}})
    eventually(lambda: [replica["node_id"] for replica in running_replicas()] == [fleet.worker.node_id], timeout=120)
    eventually(lambda: "moved here from the node 10.0.0.1" in fleet.logs("replica*ingress*"))
    eventually(lambda: answers(f"{fleet.url}/v1/files"))
    assert httpx.post(f"{fleet.url}/v1/conversations", json={}, trust_env=False).status_code == 200
    with pytest.raises(ConfigError, match="has the gateway's store"):
        check_leaves_no_store(fleet.worker.node_id)


def test_ingresses_on_two_nodes_fail_with_a_config_error(fleet):
    deploy(fleet, num_replicas=2, max_replicas_per_node=1)

    def message():
        deployments = serve.status().applications["raygate"].deployments
        return "".join(deployment.message for deployment in deployments.values())

    eventually(lambda: "the store is SQLite, so ingress replicas on several nodes" in message(), timeout=120)
