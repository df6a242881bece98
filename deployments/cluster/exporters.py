"""This module reads Ray's Prometheus exporters, of which each node has one."""

import asyncio
from contextlib import suppress

import aiohttp
from yarl import URL

from deployments.cluster.ray_internals import auth_headers, exporter_endpoints
from deployments.util.tasks import spawn

_TIMEOUT_S = 6
_HEAD_WAIT_S = 2  # With the limit above, this stays under the ten seconds that Prometheus allows.


class Exporters:
    def __init__(self) -> None:
        self._urls: list[URL] = []
        self._listing: asyncio.Task[None] | None = None

    async def read(self) -> list[str]:
        """Return the text of each exporter that answers in time."""
        # Readers share one question, since each takes a thread from the ingress for as long as the head is silent.
        if self._listing is None or self._listing.done():
            self._listing = spawn(self._list(), detached=True)
        await asyncio.wait([self._listing], timeout=_HEAD_WAIT_S)

        async with aiohttp.ClientSession(headers=auth_headers(), timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
            texts = await asyncio.gather(*(_read(session, url) for url in self._urls))
        return [text for text in texts if text is not None]

    async def _list(self) -> None:
        """Ask the head for its nodes. If it does not answer, those that it last named stand."""
        with suppress(TimeoutError):
            endpoints = await asyncio.to_thread(exporter_endpoints)
            self._urls = [URL.build(scheme="http", host=host, port=port, path="/metrics") for host, port in endpoints]


async def _read(session: aiohttp.ClientSession, url: URL) -> str | None:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with session.get(url, raise_for_status=True) as response:
            return await response.text("utf-8")
    return None
