"""Serve's controller keeps a standby on each node that can run a model which gives way."""

import json
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments.cluster.swap_patches import ServeCluster, ServePool
from deployments.standby.actor import Standby
from deployments.standby.environment import import_kind

Result = TypeVar("Result")

# With any other part, such as `pip`, a runtime environment chooses its own Python.
_PLAIN_PARTS = {"env_vars", "working_dir", "py_modules", "excludes", "config"}
# An autoscaler keeps a node that has any actor. So there a standby stays only this long after the last replica.
_LINGERING_S = 60
_REPLACED_AFTER_S = 10
_WEIGHED_AGAIN_S = 30


@dataclass
class _Post:
    """This is the standby of one node."""

    kind: str
    actor: Any
    began_at: float
    python: Future[str]
    running: Future[None]


@dataclass
class Roster:
    _posts: dict[str, _Post] = field(default_factory=dict)  # by node
    _pythons: dict[str, dict[str, str]] = field(default_factory=dict)  # by node and kind, also once the post has gone
    _in_use_at: dict[str, float] = field(default_factory=dict)  # by node
    _weights: dict[tuple[str, str], tuple[float, Future[int | None]]] = field(default_factory=dict)

    def update(
        self, cluster: ServeCluster, nodes_for: Callable[[ServePool], frozenset[str]], is_autoscaled: bool, now: float
    ) -> None:
        self._note_use(cluster, now)
        own_node = ray.get_runtime_context().get_node_id()
        pools = [pool for pool in cluster.pools.values() if pool.gives_way]
        kinds = {pool.key: kind_of(pool) for pool in pools}

        for node in cluster.nodes.keys() | self._posts.keys():
            here = [pool for pool in pools if node in nodes_for(pool)]
            is_unused = now - self._in_use_at.get(node, now) > _LINGERING_S
            if not here or (is_autoscaled and is_unused and node != own_node):
                self._dismiss(node)
                continue
            # One process serves one kind of replica, so it is of the commonest.
            ((kind, _),) = Counter(kinds[pool.key] for pool in here).most_common(1)
            self._keep(node, kind, next(pool for pool in here if kinds[pool.key] == kind), now)
        self._weigh(cluster, nodes_for, now)

    def dismiss_all(self) -> None:
        for node in list(self._posts):
            self._dismiss(node)

    def python_for(self, pool: ServePool, nodes: frozenset[str]) -> str | None:
        """Return the command that starts the pool's replica through a standby, if it is the same on all these nodes."""
        if not pool.runtime_env.keys() <= _PLAIN_PARTS:
            return None
        kind = kind_of(pool)
        if any(self._posts[node].kind != kind for node in nodes & self._posts.keys()):
            return None
        commands = {self._pythons.get(node, {}).get(kind) for node in nodes}
        if len(commands) != 1:
            return None
        return commands.pop()

    def weight_bytes(self, pool: ServePool) -> int | None:
        """Return the size of the weights of a model that runs on a CPU, if a standby has found it."""
        _, answer = self._weights.get((pool.key, pool.version), (0, None))
        return _result_of(answer)

    def _note_use(self, cluster: ServeCluster, now: float) -> None:
        self._in_use_at = {node: self._in_use_at.get(node, now) for node in cluster.nodes}
        self._pythons = {node: self._pythons.get(node, {}) for node in cluster.nodes}
        for pool in cluster.pools.values():
            for replica in pool.replicas:
                if replica.node in self._in_use_at:
                    self._in_use_at[replica.node] = now

    def _keep(self, node: str, kind: str, pool: ServePool, now: float) -> None:
        post = self._posts.get(node)
        if post:
            python = _result_of(post.python)
            if python:
                self._pythons[node][post.kind] = python
            has_died = post.running.done() and now - post.began_at > _REPLACED_AFTER_S
            if post.kind == kind and not has_died:
                return
            self._dismiss(node)

        options = {
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
            "runtime_env": {name: part for name, part in pool.runtime_env.items() if name in _PLAIN_PARTS},
            "enable_task_events": False,
        }
        remote_class: Any = ray.remote(Standby)
        actor = remote_class.options(**options).remote()
        python = actor.python.remote().future()
        self._posts[node] = _Post(kind, actor, now, python, actor.run.remote(pool.plan).future())

    def _dismiss(self, node: str) -> None:
        post = self._posts.pop(node, None)
        if post:
            ray.kill(post.actor)

    def _weigh(self, cluster: ServeCluster, nodes_for: Callable[[ServePool], frozenset[str]], now: float) -> None:
        weights = {}
        for pool in cluster.pools.values():
            if pool.plan.device != "cpu":
                continue
            key = (pool.key, pool.version)
            asked_at, answer = self._weights.get(key, (0, None))
            has_failed = answer and answer.done() and _result_of(answer) is None and now - asked_at > _WEIGHED_AGAIN_S
            posts = [self._posts[node] for node in sorted(nodes_for(pool) & self._posts.keys())]
            if posts and (answer is None or has_failed):
                weights[key] = (now, posts[0].actor.weight_bytes.remote(pool.plan.model).future())
            elif answer:
                weights[key] = (asked_at, answer)
        self._weights = weights


def kind_of(pool: ServePool) -> str:
    """Return a text that is equal for two pools if their replicas have the same environment when they import vLLM."""
    return json.dumps([import_kind(pool.plan), pool.runtime_env], sort_keys=True, default=str)


def _result_of(answer: Future[Result] | None) -> Result | None:
    if answer is None or not answer.done() or answer.exception():
        return None
    return answer.result()
