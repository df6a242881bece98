"""A host that loses its power or its network closes nothing, so a connection has to notice the silence itself."""

import socket
from typing import Any


def notice_silence(connection: Any, limit_s: int, probe_s: int) -> None:
    """Have TCP probe an idle peer that often, and end the connection if the peer's host is silent for `limit_s`."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limit_s)
