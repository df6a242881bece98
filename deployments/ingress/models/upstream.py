"""The HTTP calls to upstreams, and which of them are resting."""

import asyncio
import os
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress

import aiohttp

from deployments.util.log import logger
from gateway.config.upstreams import UpstreamConfig, key_of
from gateway.errors import ConfigError, GatewayError
from gateway.protocols.upstream.errors import cut_off, http_error
from gateway.relay.endpoint import Endpoint, Outgoing

_MAX_ERROR_BYTES = 64 << 10
_MAX_REST_S = 300
_KEY_FILE_S = 1
# Under uvicorn's 5 seconds, so that no request goes out on a connection that the server is closing.
_KEEPALIVE_S = 4


class Upstream:
    def __init__(self, name: str, config: UpstreamConfig, session: Callable[[], aiohttp.ClientSession]) -> None:
        self.name = name
        self.config = config
        self._endpoint, self._key_read_at = Endpoint(name, config, key_of(name, config)), time.monotonic()
        self._session = session
        base = self._endpoint.base
        self._proxy = (
            None if urllib.request.proxy_bypass(base.host or "") else urllib.request.getproxies().get(base.scheme)
        )
        self._cools_until = 0.0

    @property
    def endpoint(self) -> Endpoint:
        """With the key that its file holds now, since a secret store rotates keys in place."""
        if self.config.api_key_file and time.monotonic() - self._key_read_at > _KEY_FILE_S:
            self._key_read_at = time.monotonic()
            with suppress(ConfigError):  # the file may be half written
                self._endpoint = Endpoint(self.name, self.config, key_of(self.name, self.config))
        return self._endpoint

    @property
    def is_cooling_down(self) -> bool:
        return time.monotonic() < self._cools_until

    def failed(self, error: GatewayError) -> None:
        if not self.is_cooling_down:
            # The message is left out, since an upstream's may quote the prompt.
            logger.warning("Upstream '%s' failed: %d %a.", self.name, error.status, error.code)
        self._cools_until = time.monotonic() + max(self.config.rest_s, min(error.retry_after_s or 0, _MAX_REST_S))

    def succeeded(self) -> None:
        self._cools_until = 0.0

    async def call(
        self,
        outgoing: Outgoing,
        take_headers: Callable[[Iterable[tuple[str, str]]], None],
        take_bytes: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """Cancelling it closes the connection."""
        limits, loop = self.config.timeouts, asyncio.get_running_loop()
        has_answered, due = False, 0.0
        try:
            async with asyncio.timeout(limits.first_byte_s) as timeout, self._post(outgoing) as response:
                has_answered = True
                if response.status >= 300 or response.status < 200:
                    raise http_error(response.status, response.headers, await _start_of(response), time.time())
                take_headers(response.headers.items())
                while data := await response.content.readany():
                    # With some slack, so that the timer does not move for every event.
                    if loop.time() + limits.idle_s > due:
                        timeout.reschedule(due := loop.time() + 1.05 * limits.idle_s)
                    await take_bytes(data)
        except aiohttp.ConnectionTimeoutError:
            raise _timeout("take the connection", limits.connect_s) from None
        except TimeoutError:
            raise _timeout("go on", limits.idle_s) if due else _timeout("answer", limits.first_byte_s) from None
        except (aiohttp.ClientError, OSError) as error:
            raise cut_off() if has_answered else _unreachable(error) from None

    def _post(self, outgoing: Outgoing) -> "aiohttp.client._RequestContextManager":
        return self._session().post(
            outgoing.url,
            data=aiohttp.BytesPayload(outgoing.body),
            headers=outgoing.headers,
            timeout=aiohttp.ClientTimeout(connect=self.config.timeouts.connect_s),
            proxy=self._proxy,
            allow_redirects=False,  # the key would follow
        )


class Upstreams:
    """All share one pool of connections."""

    def __init__(self) -> None:
        self.named: dict[str, Upstream] = {}
        self._session: aiohttp.ClientSession | None = None

    def configure(self, configs: Mapping[str, UpstreamConfig]) -> None:
        """One that has not changed goes on resting. Calls in progress end as they began."""
        kept = {name: each for name, each in self.named.items() if each.config == configs.get(name)}
        self.named = {name: kept.get(name) or Upstream(name, config, self._pool) for name, config in configs.items()}

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _pool(self) -> aiohttp.ClientSession:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S)
            self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        return self._session


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    except aiohttp.ClientError:
        return b""


def _timeout(to_do: str, limit_s: float) -> GatewayError:
    return GatewayError(f"The upstream did not {to_do} within {limit_s:g} s.", 504, "upstream_timeout")


def _unreachable(error: Exception) -> GatewayError:
    """It names no address, which is the operator's own affair."""
    cause = "the connection failed"
    if isinstance(error, aiohttp.ClientSSLError):
        cause = "TLS failed"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        cause = "its host name is unknown"
    elif isinstance(error, aiohttp.ClientConnectorError) and error.errno and error.errno > 0:
        cause = os.strerror(error.errno).lower()
    return GatewayError(f"The upstream cannot be reached: {cause}.", 502, "upstream_unreachable")
