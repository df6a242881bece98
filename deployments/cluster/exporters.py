"""Reading Ray's Prometheus exporters, of which each node has one."""

import asyncio
from contextlib import suppress

import aiohttp
import ray
from yarl import URL

from deployments.cluster.ray_internals import auth_headers

_TIMEOUT_S = 8


async def read_exporters() -> list[str]:
    """Of the nodes that answer in time."""

    async def read(url: URL) -> str | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.get(url, raise_for_status=True) as response:
                return await response.text("utf-8")
        return None

    nodes = [each for each in await asyncio.to_thread(ray.nodes) if each["Alive"]]
    urls = [URL.build(scheme="http", host=each["NodeManagerAddress"], port=each["MetricsExportPort"]) for each in nodes]
    async with aiohttp.ClientSession(headers=auth_headers(), timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
        texts = await asyncio.gather(*(read(url / "metrics") for url in urls))
    return [each for each in texts if each is not None]
