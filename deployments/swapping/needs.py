"""This module works out what each pool's replicas need: what Ray reserves for them, and a CPU engine's memory."""

import math
from collections.abc import Callable
from itertools import islice

from deployments.cluster.swap_patches import ServeCluster, ServePool, merged
from deployments.engine.memory import ENGINE_MEMORY, memory_for_replicas, memory_of_replica
from gateway.swapping.room import GPU, Need, Resources, Room


class Needs:
    """This holds for one step of the scheduler."""

    def __init__(self, cluster: ServeCluster, weight_bytes: Callable[[ServePool], int | None]) -> None:
        self._nodes = cluster.nodes
        self._eligible = {key: self._find_nodes_for(pool) for key, pool in cluster.pools.items()}

        on_cpu = [pool for pool in cluster.pools.values() if pool.plan.device == "cpu"]
        self._memory = {pool.key: _estimate(pool, weight_bytes(pool)) for pool in on_cpu}
        kept = dict.fromkeys(cluster.nodes, 0.0)
        for pool in on_cpu:
            if not pool.gives_way:
                self._count_kept(pool, kept)

        # An estimate must not keep a model out for good. One that seems too large gets all there is, and so runs alone.
        left = {id: max(memory_for_replicas(node.total) - kept[id], 1) for id, node in cluster.nodes.items()}
        self.engine_memory = {id: kept[id] + left[id] for id in cluster.nodes}
        for pool in on_cpu:
            if pool.gives_way:
                most = max((left[id] for id in self._eligible[pool.key]), default=1)
                self._memory[pool.key] = min(self._memory[pool.key], most)

    def nodes_for(self, pool: ServePool) -> frozenset[str]:
        """Return the nodes that could hold a replica of the pool, or a part of one, if they were empty."""
        return self._eligible[pool.key]

    def of(self, pool: ServePool) -> tuple[Need, ...]:
        """Return the ways to place a replica. One that spans nodes should have whole ones, since it is faster so."""
        bundles = self.with_memory(pool, pool.bundles)
        nodes = self.nodes_for(pool)
        anyhow = Need(tuple(bundles), nodes)
        per_node = pool.plan.model.gpus_per_node or max((self._nodes[id].total.get(GPU, 0) for id in nodes), default=0)
        if len(bundles) == 1 or per_node < 2:
            return (anyhow,)

        remaining = iter(bundles)
        whole_nodes = []
        while on_one_node := list(islice(remaining, int(per_node))):
            whole_nodes.append(merged(on_one_node))
        return (Need(tuple(whole_nodes), nodes), anyhow)

    def with_memory(self, pool: ServePool, bundles: list[Resources]) -> list[Resources]:
        if pool.key not in self._memory:
            return bundles
        first, *others = bundles
        return [{**first, ENGINE_MEMORY: self._memory[pool.key]}, *others]

    def _count_kept(self, pool: ServePool, kept: dict[str, float]) -> None:
        if math.isinf(self._memory[pool.key]):
            self._memory[pool.key] = memory_of_replica(pool.plan, weight_bytes=0)
        staying = [replica.node for replica in pool.replicas if replica.state != "stopping" and replica.node]
        for node in staying[: pool.least]:
            if node in kept:
                kept[node] += self._memory[pool.key]

    def _find_nodes_for(self, pool: ServePool) -> frozenset[str]:
        one_bundle = Need((pool.bundles[-1],))
        eligible = set()
        for id, node in self._nodes.items():
            if pool.allows(node.labels) and Room({id: node.total}).find(one_bundle):
                eligible.add(id)
        return frozenset(eligible)


def _estimate(pool: ServePool, weight_bytes: int | None) -> float:
    declared = merged(pool.bundles).get("memory")
    if declared:
        return declared
    if weight_bytes is None:
        return math.inf
    return memory_of_replica(pool.plan, weight_bytes)
