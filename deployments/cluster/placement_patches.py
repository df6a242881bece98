"""This module has raygate's change to where Serve's controller places an ingress.

It may use Ray's private names. tests/end_to_end/launch/test_store_node.py shows that it still works.
"""

from contextlib import suppress
from typing import Any

import ray
from ray.serve._private.deployment_state import ActorReplicaWrapper

from deployments.cluster.ray_internals import node_records
from deployments.cluster.store_node import has_local_store

_INGRESS_CLASS = "ServedIngress"
_OPTIONS_THAT_PLACE = ("resources", "label_selector", "accelerator_type", "num_gpus", "memory")


def keep_lone_ingress_with_its_store() -> None:
    """Have the controller start a lone ingress that uses SQLite on the head, which is the one node that stays.

    Serve would put each successor on any node, where it would find an empty store. The application's builder cannot
    prevent that, since it does not see the store's settings.
    """
    usual = ActorReplicaWrapper.start

    def start(replica: Any, deployment_info: Any, *args: Any, **kwargs: Any) -> Any:
        request = usual(replica, deployment_info, *args, **kwargs)
        if _is_lone_ingress_with_sqlite(deployment_info) and not _has_own_place(request):
            head = _head_among_others()
            if head:
                request.target_node_id = head
                request.actor_options["num_cpus"] = 0  # so that it does not wait for a head that is fully booked
        return request

    ActorReplicaWrapper.start = start  # type: ignore[assignment,method-assign]


def _is_lone_ingress_with_sqlite(deployment_info: Any) -> bool:
    if deployment_info.replica_config.deployment_def_name != _INGRESS_CLASS:
        return False
    config = deployment_info.deployment_config
    most = config.num_replicas
    if config.autoscaling_config:
        most = config.autoscaling_config.max_replicas
    return bool(most == 1) and has_local_store(config.user_config)


def _has_own_place(request: Any) -> bool:
    if request.target_node_id or request.placement_group_bundles or request.max_replicas_per_node:
        return True
    return any(request.actor_options.get(name) for name in _OPTIONS_THAT_PLACE)


def _head_among_others() -> str | None:
    """Return the head's id, unless it is the only node, or has no CPUs and so is meant to run no work."""
    own_id: str = ray.get_runtime_context().get_node_id()
    with suppress(TimeoutError):
        nodes = {node.node_id.hex(): node for node in node_records()}
        if len(nodes) > 1 and nodes[own_id].resources_total.get("CPU"):
            return own_id
    return None
