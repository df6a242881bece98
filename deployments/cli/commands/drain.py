"""`raygate drain` moves the gateway's work off a node, and returns when the node can be turned off."""

import asyncio
import time
from argparse import Namespace
from typing import Any

import ray

from deployments.cli.launch.cluster import running_cluster
from deployments.cli.signals import StopSignals
from deployments.cluster.node_status import known_nodes, silent_among
from deployments.cluster.ray_internals import drain_node, proxy_has_requests, serve_details
from deployments.cluster.store_node import has_local_store
from gateway.config.models import INGRESS
from gateway.errors import ConfigError

_POLL_S = 0.25
_ANSWER_S = 30
# Ray is told that the node has this long. raygate's own replicas leave at once, and others' as Serve sees fit.
_NOTICE_S = 3600
_HEAD_RESOURCE = "node:__internal_head__"
_SHORTEST_ID = 6


def run(arguments: Namespace, signals: StopSignals) -> None:
    with running_cluster(signals):
        node = chosen_node(arguments.node, ray.nodes())
        check_leaves_no_store(node)
        # Ray passes the request on to the node, and would wait for its answer until it gives the node up.
        if asyncio.run(silent_among([known for known in known_nodes() if known.id == node])):
            raise ConfigError(f"the node {arguments.node} does not answer, so it cannot be drained")
        drain_node(node, "raygate drain", time.time() + _NOTICE_S)
        _wait_until_empty(node)
    print(f"{arguments.node} can be turned off. To use it again, run `ray stop` and `ray start` there.")


def chosen_node(name: str, nodes: list[dict[str, Any]]) -> str:
    """Return the id of the one live worker that has this address, host name, id or start of an id."""
    alive = [node for node in nodes if node["Alive"]]
    matches = [node for node in alive if _is_named(node, name)]
    if not matches:
        raise ConfigError(f"the cluster has no live node {name}. It has:{_listed(alive)}")
    if len(matches) > 1:
        raise ConfigError(f"several nodes match {name}, so give one's id:{_listed(matches)}")

    (node,) = matches
    if _HEAD_RESOURCE in node["Resources"]:
        raise ConfigError(f"{name} is Ray's head, which the other nodes need. Only a worker can be drained.")
    return str(node["NodeID"])


def check_leaves_no_store(node: str) -> None:
    """Refuse a node on which an ingress keeps its store in SQLite, since the ingress would go on with an empty one."""
    try:
        details = serve_details(_ANSWER_S)
    except TimeoutError:
        raise ConfigError("Serve's controller does not answer, so the node is not being drained. Try again.") from None
    if details is None:
        return
    for app in details["applications"].values():
        ingress = app["deployments"].get(INGRESS)
        if ingress is None or not any(replica.get("node_id") == node for replica in ingress["replicas"]):
            continue
        user_config = ingress["deployment_config"].get("user_config")
        if user_config is not None and has_local_store(user_config):  # a gateway's ingress always has a config
            raise ConfigError(
                "this node has the gateway's store, which is a SQLite file. First apply a config whose `store.url` is "
                "a PostgreSQL database, or that places the ingress on another node, and take the file there"
            )


def _is_named(node: dict[str, Any], name: str) -> bool:
    if name in (node["NodeManagerAddress"], node["NodeManagerHostname"]):
        return True
    return len(name) >= _SHORTEST_ID and bool(node["NodeID"].startswith(name))


def _listed(nodes: list[dict[str, Any]]) -> str:
    return "".join(f"\n  {node['NodeManagerAddress']}  {node['NodeID']}" for node in nodes)


def _wait_until_empty(node: str) -> None:
    shown = None
    while left := _work_on(node):
        if left != shown:
            shown = left
            print(f"Waiting for: {', '.join(left)}.", flush=True)
        time.sleep(_POLL_S)


def _work_on(node: str) -> list[str]:
    """Name all of Serve's that turning the node off would cut short."""
    try:
        details = serve_details(_ANSWER_S)
    except TimeoutError:
        raise ConfigError(
            "Serve's controller does not answer. The drain goes on: run this again to wait for it."
        ) from None
    if details is None:
        return []

    groups = _groups_on(node)
    left = set()
    for app in details["applications"].values():
        for name, deployment in app["deployments"].items():
            for replica in deployment["replicas"]:
                if replica.get("node_id") == node or replica.get("actor_name") in groups:
                    left.add(name)

    proxy = details["proxies"].get(node)
    if proxy and proxy_has_requests(proxy):
        left.add("the requests in its proxy")
    return sorted(left)


def _groups_on(node: str) -> set[str]:
    """Return the names of the placement groups on the node. A replica whose ranks span nodes has one of its name."""
    groups = ray.util.placement_group_table().values()
    return {group["name"] for group in groups if node in group["bundles_to_node_id"].values()}
