"""A replica learns here that it must leave: its node is being drained, or another model needs its room."""

import asyncio
from concurrent.futures import Future
from contextlib import suppress

import ray

from deployments.cluster.ray_internals import draining_nodes, nodes_of_group
from deployments.cluster.ray_patches import told_to_stop

# A replica's `record_replica_metadata` returns this, so that the controller knows it for one of raygate's.
LEAVES_AT_ONCE = {"raygate": "leaves a drained node at once"}
_POLL_S = 0.5
# Off the fast path, Serve runs our code on another loop than Ray's calls.
_finishing_s: Future[float] = Future()


def give_way(actor: object, finishing_s: float) -> None:
    """The scheduler runs this in a replica that it stops. Its open streams have that long to finish."""
    if not _finishing_s.done():
        _finishing_s.set_result(finishing_s)


async def until_told_to_give_way() -> float:
    """Return how long this replica's open streams have to finish."""
    return await asyncio.shield(asyncio.wrap_future(_finishing_s))


async def until_drained() -> float:
    """Wait until a node of this replica is drained, and return the Unix time at which that may be turned off."""
    # Serve stops the replicas of a drained node, so no other needs to ask the head. But one may be stopping for
    # another reason, and be an hour at it, when its node is drained.
    await told_to_stop()
    while True:
        with suppress(TimeoutError):
            deadline = await asyncio.to_thread(_deadline)
            if deadline is not None:
                return deadline
        await asyncio.sleep(_POLL_S)


def _deadline() -> float | None:
    deadlines = draining_nodes()
    if not deadlines:
        return None
    own = {ray.get_runtime_context().get_node_id(), *nodes_of_group(ray.util.get_current_placement_group())}
    return min((deadlines[node] for node in own if node in deadlines), default=None)
