"""This module limits how long a request waits for a local model. Serve would let it wait for ever."""

import asyncio
import time

from deployments.ingress.catalog.fair_queue import name_in_queue
from deployments.ingress.catalog.local import LocalModel
from deployments.ingress.catalog.replica_client import BATCH_KEY
from deployments.ingress.catalog.waiting import timed_out
from gateway.access.caller import Caller
from gateway.errors import GatewayError, unavailable

FULL_QUEUE_PAUSE_S = 0.5  # before work that has begun asks again for a place
_CHECK_PERIOD_S = 3.0
_CHECK_PERIOD_WITH_FALLBACK_S = 0.5


def queue_key(caller: Caller) -> str | None:
    """Return the name under which the request waits its turn, or None if there is no other key to be fair to."""
    if caller.is_batch:
        return BATCH_KEY
    if caller.has_rivals:
        return name_in_queue(caller.key)
    return None


async def queue_timeout(
    caller: Caller, model: LocalModel, has_fallback: bool, is_resumed: bool = False
) -> GatewayError:
    """Return an error when the request should wait no longer. Cancel this when the model answers."""
    falls_back = has_fallback and not caller.is_batch  # a batch waits for spare capacity
    limit_s = caller.config.queue_timeout_s
    period_s = _CHECK_PERIOD_S
    if falls_back:
        limit_s = min(limit_s, caller.config.first_token_s)
        period_s = _CHECK_PERIOD_WITH_FALLBACK_S

    deadline = time.monotonic() + limit_s
    why_down = None
    while (left_s := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(left_s, period_s))
        try:
            replicas = await model.replica_counts()
        except GatewayError:
            continue
        if model.is_removed(replicas):
            return unavailable("The model was removed, or is being restarted.", "model_unavailable")
        if replicas.ready:
            why_down = None
            continue
        why_down = model.why_down(replicas, caller.key)
        if replicas.swap and replicas.swap.is_resting:
            return unavailable(why_down, "model_unavailable")
        # A model that scales needs the waiting call, which is what brings it a node.
        is_hopeless = model.shortfall(replicas) and not (replicas.scales or is_resumed)
        if falls_back or is_hopeless:
            model.wake()
            return unavailable(why_down, "model_unavailable")
    return timed_out(limit_s, why_down or "It is overloaded.")
