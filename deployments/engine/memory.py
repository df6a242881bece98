"""This module estimates the memory that a gateway and its replicas take on their machine."""

from collections.abc import Mapping

from deployments.engine.settings import EnginePlan
from gateway.config.numbers import read_amount

# Ray knows nothing of what a CPU engine takes, unless the config tells it. raygate counts that under this name.
ENGINE_MEMORY = "engine memory"
_GIB = 1 << 30
# These two come from `make bench`.
GATEWAY_BYTES = 1.5 * _GIB  # of Ray with an ingress
REPLICA_BYTES = 0.7 * _GIB  # without its engine
SPARE_BYTES = 2 * _GIB  # for the gateway's helpers, and again for each engine worker with its usual cache
_WORKER_BYTES = _GIB  # without its cache
_HALF_TYPES = ("auto", "bfloat16", "float16", "half")


def memory_of_replica(plan: EnginePlan, weight_bytes: int) -> float:
    """Return the most that a replica takes on a CPU. Float32, which is the default there, doubles most weights."""
    settings = plan.settings
    if settings.get("dtype") not in _HALF_TYPES:
        weight_bytes *= 2
    cache_bytes = read_amount(settings.get("kv_cache_memory_bytes")) or _GIB
    return REPLICA_BYTES + weight_bytes * plan.model.ranks + (_WORKER_BYTES + cache_bytes) * plan.model.workers


def memory_at_start(node: Mapping[str, float]) -> float:
    """Return the memory that was free on a node when Ray started there, from the node's resources."""
    # Ray sets a part aside for its object store, which takes no memory until it is used. A gateway barely uses it.
    return node.get("memory", 0) + node.get("object_store_memory", 0)


def memory_for_replicas(node: Mapping[str, float]) -> float:
    return memory_at_start(node) - GATEWAY_BYTES - SPARE_BYTES
