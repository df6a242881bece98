"""This module has raygate's changes to Serve's controller.

It may use Ray's private names. tests/cluster/test_ray_internals.py states what is assumed of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray._private.worker
from ray.serve._private.cluster_node_info_cache import ClusterNodeInfoCache
from ray.serve._private.common import ReplicaState
from ray.serve._private.deployment_state import ActorReplicaWrapper, DeploymentState, ReplicaHealthCheckResponse
from ray.serve._private.proxy_state import ActorProxyWrapper, ProxyStateManager

from deployments.cluster.ray_internals import nodes_of_group

_NO_ANSWER = (ReplicaHealthCheckResponse.APP_FAILURE, ReplicaHealthCheckResponse.ACTOR_UNAVAILABLE)
_SERVING = [ReplicaState.RUNNING, ReplicaState.UPDATING, ReplicaState.PENDING_MIGRATION]


def on_nodes_changed(call: Callable[[], None]) -> None:
    """Have the controller call the function whenever a node has joined or left, and again if that raises."""
    usual: Any = ClusterNodeInfoCache.update
    known: set[str] = set()

    def update(cache: Any) -> None:
        nonlocal known
        usual(cache)
        alive = cache.get_alive_node_ids()
        if alive != known:
            call()
            known = alive

    ClusterNodeInfoCache.update = update  # type: ignore[method-assign]


def excuse_silence(is_excused: Callable[[str | None], bool]) -> None:
    """Keep an unanswered health check from counting against a replica or a proxy, if the function excuses its node."""
    usual_probe = ActorReplicaWrapper._resolve_active_probe
    usual_proxy_check = ActorProxyWrapper.is_healthy

    def probe(replica: Any) -> Any:
        response = usual_probe(replica)
        if response in _NO_ANSWER and is_excused(replica.node_id):
            return ReplicaHealthCheckResponse.NONE
        return response

    def proxy_check(proxy: Any, timeout_s: float) -> bool | None:
        is_healthy = usual_proxy_check(proxy, timeout_s)
        if is_healthy is False and is_excused(proxy._node_id):
            return None
        return is_healthy

    ActorReplicaWrapper._resolve_active_probe = probe  # type: ignore[assignment,method-assign]
    ActorProxyWrapper.is_healthy = proxy_check  # type: ignore[assignment,method-assign]


def excuse_slow_recovery(is_excused: Callable[[], bool]) -> None:
    """Keep a new controller from killing the replicas that it has not heard from yet, while the function says so."""
    usual = DeploymentState._check_startup_replicas

    def check(state: Any, original_state: Any, stop_on_slow: bool = False) -> Any:
        return usual(state, original_state, stop_on_slow and not is_excused())

    DeploymentState._check_startup_replicas = check  # type: ignore[assignment,method-assign]


def stop_at_once_on_drained_nodes(metadata: dict[str, str]) -> None:
    """Have the controller begin to stop each replica with this metadata as soon as one of its nodes is drained.

    Serve may first wait for a replacement, and it overlooks a replica that has only some of its ranks on the node.
    """
    usual = DeploymentState.migrate_replicas_on_draining_nodes

    def migrate(state: Any, draining_nodes: Mapping[str, float], compacting_node_id: str | None = None) -> None:
        drained = draining_nodes.keys() - {compacting_node_id}
        if drained:
            serving = state._replicas.get(_SERVING)
            ours = [replica for replica in serving if metadata.items() <= (replica.replica_metadata or {}).items()]
            state.stop_replicas({replica.replica_id for replica in ours if _nodes_of(replica) & drained})
        usual(state, draining_nodes, compacting_node_id)

    DeploymentState.migrate_replicas_on_draining_nodes = migrate  # type: ignore[assignment,method-assign]


def _nodes_of(replica: Any) -> set[str]:
    return {replica.actor_node_id, *nodes_of_group(replica._actor._placement_group)}


@dataclass(frozen=True)
class ControlStep:
    """This shows what Serve's controller knows in one step of its loop."""

    _controller: Any

    @property
    def routes(self) -> dict[str, int]:
        """Return, for each application that has a route, how many replicas should answer its HTTP requests."""
        states = self._controller.deployment_state_manager._deployment_states
        endpoints = self._controller.endpoint_state.get_endpoints()
        return {id.app_name: states[id].target_num_replicas for id in endpoints if id in states}

    @property
    def proxy_states(self) -> list[str]:
        proxies = self._controller.proxy_state_manager.get_proxy_details()
        return [proxy.status.value for proxy in proxies.values()]


def on_control_step(needs_proxies: Callable[[ControlStep], bool]) -> None:
    """Have Serve's controller ask the function in each step, and start no proxy while it says no.

    Serve's `proxy_location` is no substitute, since it cannot be changed while Serve runs.
    """

    def target_nodes(manager: Any, proxy_nodes: Any) -> Any:
        (controller,) = ray._private.worker.global_worker.actors.values()
        if not needs_proxies(ControlStep(controller)):
            return []
        return usual(manager, proxy_nodes)

    usual = ProxyStateManager._get_target_nodes
    ProxyStateManager._get_target_nodes = target_nodes  # type: ignore[assignment,method-assign]
