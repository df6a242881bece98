"""This module makes the HTTP calls to upstreams."""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import aiohttp
from requests.utils import get_environ_proxies, select_proxy
from yarl import URL

from deployments.util.log import logger
from gateway.config.upstreams import Timeouts
from gateway.errors import GatewayError, Retry
from gateway.protocols.upstream.errors import cut_off, http_error

_MAX_ERROR_BYTES = 64 << 10
_MAX_DOCUMENT_BYTES = 1 << 20
# Under uvicorn's 5 seconds, so that few requests go out on a connection that the server is closing.
_KEEPALIVE_S = 4
# A close that crosses the request on the wire arrives within this. After a later one, paid work may be under way.
_CROSSING_S = 0.25
_BEFORE_SENDING = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError)
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR


class BrokenCall(GatewayError):
    """The upstream had the request when the call broke or timed out, so it may bill for it."""


class Receiver(NamedTuple):
    take_headers: Callable[[Iterable[tuple[str, str]]], None]
    take_bytes: Callable[[bytes], Awaitable[None]]


class Connections:
    """All upstreams share these connections."""

    def __init__(self) -> None:
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def call(self, url: URL, headers: dict[str, str], body: bytes, limits: Timeouts, to: Receiver) -> None:
        """Post the body, and give the reply to the receiver. Cancelling this closes the connection."""
        loop = asyncio.get_running_loop()
        has_answered = False
        began_at = loop.time()
        due = 0.0  # when the next bytes must have come, once there have been some
        try:
            async with (
                asyncio.timeout(limits.first_byte_s) as timeout,
                await self._post(url, headers, body, limits.connect_s) as response,
            ):
                has_answered = True
                if response.status >= 300 or response.status < 200:
                    raise http_error(response.status, response.headers, await _start_of(response), time.time())
                to.take_headers(response.headers.items())
                while data := await response.content.readany():
                    # With some slack, so that the timer does not move for every event.
                    if loop.time() + limits.idle_s > due:
                        due = loop.time() + 1.05 * limits.idle_s
                        timeout.reschedule(due)
                    await to.take_bytes(data)
        except aiohttp.ConnectionTimeoutError:
            message = _timeout_message("take the connection", limits.connect_s)
            raise GatewayError(message, 504, "upstream_timeout", retry=Retry.LATER) from None
        except TimeoutError:
            message = _timeout_message("answer", limits.first_byte_s)
            if due:
                message = _timeout_message("go on", limits.idle_s)
            raise BrokenCall(message, 504, "upstream_timeout") from None
        except (aiohttp.ClientError, OSError) as error:
            # A server that is restarting, or a proxy in front of it, takes a connection and closes it at once.
            had_no_time = loop.time() - began_at < _CROSSING_S
            if not has_answered and (had_no_time or isinstance(error, _BEFORE_SENDING)):
                raise _unreachable(error) from None
            broken = cut_off()
            raise BrokenCall(broken.message, broken.status, broken.code) from None

    async def get(self, url: URL) -> bytes:
        """Fetch a small document, or raise aiohttp's error."""
        session = self._session(keeps_connections=False)
        options: dict[str, Any] = {"allow_redirects": False, "trace_request_ctx": {}, "raise_for_status": True}
        async with session.get(url, proxy=_proxy_for(url.origin()), **options) as response:
            return await _start_of(response, _MAX_DOCUMENT_BYTES)

    async def close(self) -> None:
        while self._sessions:
            _, session = self._sessions.popitem()
            await session.close()

    async def _post(self, url: URL, headers: dict[str, str], body: bytes, connect_s: float) -> aiohttp.ClientResponse:
        """Send the request. It is sent again only if a kept connection had been closed while it was idle."""
        connection: dict[str, float] = {}

        def send(keeps_connections: bool) -> Awaitable[aiohttp.ClientResponse]:
            return self._session(keeps_connections).post(
                url,
                data=aiohttp.BytesPayload(body),
                headers=headers,
                timeout=aiohttp.ClientTimeout(connect=connect_s),
                proxy=_proxy_for(url.origin()),
                allow_redirects=False,  # the key would follow
                trace_request_ctx=connection,
            )

        try:
            return await send(keeps_connections=True)
        except aiohttp.ClientConnectionError:
            reused_at = connection.get("reused_at")
            if reused_at is None or time.monotonic() - reused_at > _CROSSING_S:
                raise
        return await send(keeps_connections=False)

    def _session(self, keeps_connections: bool) -> aiohttp.ClientSession:
        if keeps_connections not in self._sessions:
            connector = aiohttp.TCPConnector(
                limit=0,
                ssl=_trusted(),
                force_close=not keeps_connections,
                keepalive_timeout=_KEEPALIVE_S if keeps_connections else None,
            )
            tracing = aiohttp.TraceConfig()
            tracing.on_connection_reuseconn.append(_note_reuse)
            self._sessions[keeps_connections] = aiohttp.ClientSession(
                connector=connector, cookie_jar=aiohttp.DummyCookieJar(), trace_configs=[tracing]
            )
        return self._sessions[keeps_connections]


async def _note_reuse(_: object, context: SimpleNamespace, __: object) -> None:
    context.trace_request_ctx["reused_at"] = time.monotonic()


@lru_cache(1024)
def _proxy_for(origin: URL) -> str | None:
    """Return the environment's proxy. A SOCKS one, as `ALL_PROXY` often names, is ignored, since aiohttp lacks it."""
    proxy = select_proxy(str(origin), get_environ_proxies(str(origin)))
    if not proxy or proxy.startswith("socks"):
        return None
    if "://" in proxy:
        return proxy
    return f"http://{proxy}"


def _trusted() -> ssl.SSLContext:
    context = ssl.create_default_context()
    for variable in filter(os.environ.get, _CA_VARIABLES):
        try:
            context.load_verify_locations(os.environ[variable])
        except OSError:
            logger.warning("%s does not name a file of certificates, so it is ignored.", variable)
    return context


async def _start_of(response: aiohttp.ClientResponse, size: int = _MAX_ERROR_BYTES) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    except aiohttp.ClientError:
        return b""


def _timeout_message(to_do: str, limit_s: float) -> str:
    return f"The upstream did not {to_do} within {limit_s:g} s."


def _unreachable(error: Exception) -> GatewayError:
    """Describe a failed connection with no address, which is the operator's own affair."""
    cause = "the connection failed"
    if isinstance(error, aiohttp.ClientSSLError):
        cause = "TLS failed"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        cause = "its host name is unknown"
    elif isinstance(error, aiohttp.ClientConnectorError) and error.errno and error.errno > 0:
        cause = os.strerror(error.errno).lower()
    return GatewayError(f"The upstream cannot be reached: {cause}.", 502, "upstream_unreachable")
