"""This module extends uvicorn's connections with a short way for tokens, and the limits that a proxy would set.

It builds on uvicorn's internals, which is why pyproject.toml bounds uvicorn's version.
"""

import asyncio
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from deployments.cluster import shared_port
from deployments.util.log import logger
from deployments.util.sockets import notice_silence
from deployments.util.tasks import supervise

QUICK_WRITE = "raygate.quick_write"  # An ASGI scope has the short way's function under this key.
_FLOW = "raygate.flow"
_MAX_HEAD_BYTES = 64 << 10
_START_POLL_S = 0.01
_PROBE_S = 15


def _client_timeout_s() -> int:
    """Return how long a client may send no request, or read nothing. It is HAProxy's, so that both behave alike."""
    return int(os.environ.get("RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S", 90))


def _write_now(cycle: RequestResponseCycle, data: bytes) -> bool:
    """Write more of a chunked body. Return False if it must take the usual way, which can wait for a slow client."""
    if cycle.flow.write_paused or not cycle.chunked_encoding or cycle.transport.is_closing():
        return False
    cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
    return True


@contextmanager
def sender_held_back(scope: Mapping[str, Any]) -> Iterator[None]:
    """Read no more of a request's body during the block. Serve would read ahead with no limit, into memory."""
    flow = scope.get(_FLOW)
    if flow is None:  # behind Serve's own proxy
        yield
        return
    flow.pause_reading()
    flow.resume_reading = lambda: None
    try:
        yield
    finally:
        del flow.resume_reading
        flow.resume_reading()


class Connection(HttpToolsProtocol):
    """This connection puts a function in each request's scope that writes straight to the socket."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # Otherwise a request would run on, and hold its key's limits, when the client's or the proxy's host is gone.
        notice_silence(transport.get_extra_info("socket"), _client_timeout_s(), _PROBE_S)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self._has_cycle():
            self.scope[QUICK_WRITE] = partial(_write_now, self.cycle)  # type: ignore[literal-required]
            self.scope[_FLOW] = self.flow  # type: ignore[literal-required]
            self.cycle.on_response = partial(self._on_response, self.scope)

    def _has_cycle(self) -> bool:
        """Say whether uvicorn has begun a response cycle for the latest request. It begins none for a WebSocket."""
        return self.cycle is not None and self.cycle.scope is self.scope

    def _on_response(self, scope: Any) -> None:
        # The function leads back to the scope, and that cycle of references would hold the request in memory.
        del scope[QUICK_WRITE]
        self.on_response_complete()


class DirectConnection(Connection):
    """This connection has no proxy in front of it, so it limits the time and the size of a request's head itself."""

    def __init__(self, server: uvicorn.Server) -> None:
        super().__init__(server.config, server.server_state, {})
        self._timeout_s = _client_timeout_s()
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_head()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        is_in_head = self._head_timer is not None
        if is_in_head and self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {_MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._stop_expecting()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        # The next head is due once both the request and its response have ended, which can happen in either order.
        if self._has_cycle() and self.cycle.response_complete:
            self._expect_head()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.cycle.more_body:
            self._expect_head()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(error)

    def _expect_head(self) -> None:
        self._stop_expecting()
        self._head_bytes = 0
        self._head_timer = self.loop.call_later(self._timeout_s, self.transport.close)

    def _stop_expecting(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None


class HttpServer:
    """This gives the server that Serve runs in the ingress our connections, and the gateway's port if it is lent."""

    def __init__(self, is_configured: asyncio.Event) -> None:
        self._is_configured = is_configured
        self._server: uvicorn.Server | None = None

    async def adapt(self, server: uvicorn.Server) -> None:
        self._server = server
        server.config.http = Connection
        supervise(self._serve_borrowed_port(server), "the listener on the gateway's port")

    @property
    def unsent_replies(self) -> int:
        """Return how many connections still hold bytes that their client has not taken."""
        if self._server is None:
            return 0
        connections: Any = self._server.server_state.connections
        unsent = [connection for connection in connections if connection.transport.get_write_buffer_size() > 0]
        return len(unsent)

    async def _serve_borrowed_port(self, server: uvicorn.Server) -> None:
        async with shared_port.borrowed() as loan:
            if loan is None:
                return
            while not server.started:  # noqa: ASYNC110 - uvicorn offers only the flag
                await asyncio.sleep(_START_POLL_S)
            # Serve starts the server before it gives the first config, and until then every key is unknown.
            await self._is_configured.wait()

            port, recall = loan
            listener = await asyncio.get_running_loop().create_server(
                partial(DirectConnection, server), sock=port, backlog=shared_port.BACKLOG
            )
            # uvicorn closes its listeners when Serve drains this replica.
            server.servers.append(listener)
            logger.info("This replica takes the gateway's connections itself, with no proxy.")

            await recall.read()
            listener.close()

        # HAProxy has the port now. Each of these connections closes once its open reply has ended.
        for connection in list(server.server_state.connections):
            if isinstance(connection, DirectConnection):
                connection.shutdown()
