"""This module lets raygate read and steer the models' deployments from inside Serve's controller.

It may use Ray's private names. tests/end_to_end/swapping shows that it still works.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, Protocol

import ray
from ray import cloudpickle
from ray._common.utils import resources_from_ray_options
from ray._raylet import node_labels_match_selector  # type: ignore[attr-defined]
from ray.serve._private.common import DeploymentID, DeploymentStatus, ReplicaState
from ray.serve._private.deployment_state import ActorReplicaWrapper, DeploymentStateManager

from deployments.cluster.applications import pool_key
from deployments.engine.settings import EnginePlan
from gateway.config.models import INGRESS
from gateway.swapping.room import IMPLICIT, Resources

_USUAL_POLICIES = ("default_autoscaling_policy", "replica_queue_length_autoscaling_policy", "EngineLoadPolicy")
_serves_autoscale = DeploymentStateManager.autoscale


@dataclass(frozen=True)
class ServeReplica:
    """This shows one replica, as the controller knows it in this step."""

    _replica: Any
    _state: Any  # of its deployment

    @property
    def id(self) -> str:
        return str(self._replica.replica_id.unique_id)

    @property
    def state(self) -> Literal["starting", "ready", "stopping"]:
        state = self._replica.actor_details.state
        if state == ReplicaState.STARTING:
            return "starting"
        if state == ReplicaState.STOPPING:
            return "stopping"
        return "ready"

    @property
    def node(self) -> str | None:
        """Return its node, or None until Ray has found one and has started the replica's process there."""
        node: str | None = self._replica.actor_node_id
        return node

    @property
    def assigned_node(self) -> str | None:
        """Return the node that `Start.node` has named for it."""
        return getattr(self._replica._actor, "_raygate_node", None)

    @property
    def bundles(self) -> list[Resources]:
        return _bundles_of(self._replica.version, self._state._id)

    @property
    def nodes_of_bundles(self) -> list[str]:
        """Return the node of each bundle of a replica that has a node."""
        group = self._replica._actor._placement_group
        if group is None or len(self.bundles) == 1:
            return [self.node or ""] * len(self.bundles)
        return _nodes_of_bundles(group)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._replica.replica_metadata or {}

    @property
    def stats(self) -> Mapping[str, Any]:
        return self._replica.routing_stats or {}

    @property
    def start_s(self) -> float | None:
        """Return how long its constructor took."""
        seconds: float | None = self._replica.initialization_latency_s
        return seconds

    @property
    def is_outdated(self) -> bool:
        return bool(self._replica.version.requires_actor_restart(self._state.target_version))

    def stop(self) -> None:
        """Begin to stop it. Unless its pool's target is lowered too, Serve starts another."""
        if self.state == "stopping":
            return
        # One that is starting would not hear of a gentle stop until it has started.
        is_gentle = self.state == "ready"
        for replica in self._state._replicas.remove({self._replica.replica_id}):
            self._state._stop_replica(replica, graceful_stop=is_gentle)

    def call(self, function: Callable[..., None], *arguments: object) -> None:
        """Run a function in the replica's process, and do not wait for it. Its first argument is Ray's actor."""
        handle = self._replica.actor_handle
        if handle is not None:
            handle.__ray_call__.remote(function, *arguments)


@lru_cache(1024)
def _nodes_of_bundles(group: Any) -> list[str]:
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return [nodes[index] for index in sorted(nodes)]


def _bundles_of(config: Any, deployment: DeploymentID) -> list[Resources]:
    """Return what Ray reserves for a replica. `config` is a deployment's version."""
    if not config.placement_group_bundles:
        bundle = resources_from_ray_options(config.ray_actor_options)
        if config.max_replicas_per_node:
            bundle[f"{IMPLICIT}{deployment.app_name}:{deployment.name}"] = 1 / config.max_replicas_per_node
        return [bundle]
    if config.placement_group_strategy == "STRICT_PACK":
        return [merged(config.placement_group_bundles)]
    return list(config.placement_group_bundles)


def merged(bundles: list[Resources]) -> Resources:
    total: dict[str, float] = {}
    for bundle in bundles:
        for name, amount in bundle.items():
            total[name] = total.get(name, 0) + amount
    return total


@dataclass(frozen=True)
class ServePool:
    """This shows the deployment of a model's replicas, or of its prefillers."""

    _manager: Any
    _state: Any
    plan: EnginePlan

    @property
    def key(self) -> str:
        return pool_key(self._state.app_name, self._state.deployment_name)

    @cached_property
    def replicas(self) -> list[ServeReplica]:
        return [ServeReplica(replica, self._state) for replica in self._state._replicas.get()]

    @property
    def version(self) -> str:
        return str(self._state.target_version.code_version)

    @property
    def target(self) -> int:
        return int(self._state.target_num_replicas)

    @property
    def scaling(self) -> Any:
        """Return Serve's `AutoscalingConfig`, or None if the pool has a fixed size or is being removed."""
        if self._state.deleting:
            return None
        return self._state.target_info.deployment_config.autoscaling_config

    @property
    def gives_way(self) -> bool:
        return self.scaling is not None and self.scaling.min_replicas == 0

    @property
    def least(self) -> int:
        """Return how many replicas the config asks for, whatever the traffic."""
        if self.scaling is None:
            return self.target
        return self.within_bounds(0)

    def within_bounds(self, replicas: int) -> int:
        application = self._manager._autoscaling_state_manager._app_autoscaling_states[self._state.app_name]
        return int(application._deployment_autoscaling_states[self._state._id].apply_bounds(replicas))

    @property
    def idle_s(self) -> float | None:
        """Return how long an unused pool keeps its last replica, or None if a policy of the user's decides that."""
        if not str(self.scaling.policy.policy_function).endswith(_USUAL_POLICIES):
            return None
        if self.scaling.downscale_to_zero_delay_s is not None:
            return float(self.scaling.downscale_to_zero_delay_s)
        return float(self.scaling.downscale_delay_s)

    @property
    def is_deploying(self) -> bool:
        return self._state.curr_status_info.status in (DeploymentStatus.UPDATING, DeploymentStatus.DEPLOY_FAILED)

    @property
    def has_given_up(self) -> bool:
        """Say whether Serve has stopped trying to start its replicas."""
        return bool(self._state._terminally_failed())

    @property
    def failed_starts(self) -> int:
        return int(self._state._replica_failure_count)

    @property
    def last_failure(self) -> str:
        return self._state._replica_failure_message or ""

    @property
    def bundles(self) -> list[Resources]:
        return _bundles_of(self._state.target_version, self._state._id)

    @property
    def runtime_env(self) -> dict[str, Any]:
        return dict(self._state.target_version.ray_actor_options.get("runtime_env") or {})

    def allows(self, labels: dict[str, str]) -> bool:
        """Say whether its replicas may run on a node with these labels."""
        options = self._state.target_version.ray_actor_options
        if not options.get("label_selector"):
            return True
        selectors = [options, *(options.get("fallback_strategy") or ())]
        return any(node_labels_match_selector(labels, selector.get("label_selector", {})) for selector in selectors)

    def scale_to(self, replicas: int) -> None:
        if _serves_autoscale(self._manager, self._state._id, replicas):
            self._state._target_state_changed = True  # so that the controller saves it


@dataclass(frozen=True)
class ServeNode:
    total: Resources
    available: Resources | None  # This lags by up to a second.
    labels: dict[str, str]


@dataclass(frozen=True)
class ServeCluster:
    pools: dict[str, ServePool]
    nodes: dict[str, ServeNode]  # those that take new replicas


@dataclass(frozen=True)
class Start:
    """This says how a new replica is started, where that differs from Serve's way."""

    node: str | None = None
    python: str | None = None  # the command that Ray runs in place of Python


class Steering(Protocol):
    def step(self, cluster: ServeCluster) -> None:
        """Stop replicas and set targets. Serve then starts what the targets ask for."""

    def allowed(self, pool: ServePool, replicas: int) -> int:
        """Return the target that the pool gets now, when Serve's autoscaler asks for that many replicas."""

    def start_of(self, pool_key: str) -> Start: ...


def steer(steering: Steering) -> None:
    """Have the controller consult `steering` from now on."""
    usual_reserve: Any = DeploymentStateManager._reserve_gang_placement_groups
    usual_start = ActorReplicaWrapper.start

    # In each step, Serve calls this when it has looked at its replicas, and before it starts or stops any.
    def reserve(manager: Any) -> Any:
        steering.step(_cluster_of(manager))
        return usual_reserve(manager)

    def autoscale(manager: Any, deployment_id: DeploymentID, target_num_replicas: int) -> bool:
        pool = _pool_of(manager, manager._deployment_states.get(deployment_id))
        if pool and pool.scaling:
            target_num_replicas = steering.allowed(pool, target_num_replicas)
        return _serves_autoscale(manager, deployment_id, target_num_replicas)

    def start(replica: Any, *args: Any, **kwargs: Any) -> Any:
        request = usual_start(replica, *args, **kwargs)
        ours = steering.start_of(pool_key(replica.app_name, replica.deployment_name))
        if ours.node and not request.target_node_id and not request.placement_group_bundles:
            request.target_node_id = ours.node
            replica._raygate_node = ours.node
        if ours.python:
            _set_python(request, ours.python)
        return request

    DeploymentStateManager._reserve_gang_placement_groups = reserve  # type: ignore[assignment,method-assign]
    DeploymentStateManager.autoscale = autoscale  # type: ignore[assignment,method-assign]
    ActorReplicaWrapper.start = start  # type: ignore[assignment,method-assign]


def start_engines_with(python_for: Callable[[EnginePlan, dict[str, Any]], str | None]) -> None:
    """Have Ray run another command in place of Python, if one is given for a replica's plan and runtime environment."""
    usual_start = ActorReplicaWrapper.start

    def start(replica: Any, deployment_info: Any, *args: Any, **kwargs: Any) -> Any:
        request = usual_start(replica, deployment_info, *args, **kwargs)
        plan = None
        if replica.deployment_name != INGRESS:
            plan = _plan_in(deployment_info.replica_config.serialized_init_args or b"")
        if plan:
            command = python_for(plan, request.actor_options.get("runtime_env") or {})
            if command:
                _set_python(request, command)
        return request

    ActorReplicaWrapper.start = start  # type: ignore[assignment,method-assign]


def _set_python(request: Any, command: str) -> None:
    runtime_env = request.actor_options.get("runtime_env") or {}
    request.actor_options["runtime_env"] = {**runtime_env, "py_executable": command}


def _cluster_of(manager: Any) -> ServeCluster:
    pools = {}
    for state in manager._deployment_states.values():
        pool = _pool_of(manager, state)
        if pool:
            pools[pool.key] = pool

    cache = manager._cluster_node_info_cache
    totals = cache.get_total_resources_per_node()
    available = cache.get_available_resources_per_node()
    nodes = {}
    for node in sorted(cache.get_active_node_ids()):
        nodes[node] = ServeNode(totals[node], available.get(node), cache.get_node_labels(node))
    return ServeCluster(pools, nodes)


def _pool_of(manager: Any, state: Any) -> ServePool | None:
    if state is None or state._target_state.info is None or state.deployment_name == INGRESS:
        return None
    plan = _plan_in(state.target_info.replica_config.serialized_init_args or b"")
    if plan is None:
        return None
    return ServePool(manager, state, plan)


@lru_cache(1024)
def _plan_in(pickled_arguments: bytes) -> EnginePlan | None:
    # Other people's arguments are not unpickled, since that would import their code.
    if EnginePlan.__module__.encode() not in pickled_arguments:
        return None
    first, *_ = cloudpickle.loads(pickled_arguments)
    if isinstance(first, EnginePlan):
        return first
    return None
