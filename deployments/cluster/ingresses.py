"""This module calls every ingress replica at once."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError

from deployments.cluster.ray_internals import calls_of_broadcast, handle_ahead_of, through_object_store
from gateway.config.models import INGRESS

_TIMEOUT_S = 5


async def ask_ingresses(app: str, method: str, *arguments: Any) -> list[Any]:
    """Return the results of the replicas that answer in time."""
    deadline = asyncio.get_running_loop().time() + _TIMEOUT_S
    try:
        async with asyncio.timeout_at(deadline):
            handle = through_object_store(await asyncio.to_thread(handle_ahead_of, INGRESS, app))
            calls = await calls_of_broadcast(handle.broadcast(method, *arguments))
    except (TimeoutError, DeploymentUnavailableError):
        # A new handle takes the deployment for unavailable until it has heard of a replica.
        return []

    results = await asyncio.gather(*(_result_by(deadline, call) for call in calls), return_exceptions=True)
    return [result for result in results if not isinstance(result, BaseException)]


async def _result_by(deadline: float, call: Awaitable[Any]) -> Any:
    async with asyncio.timeout_at(deadline):
        return await call
