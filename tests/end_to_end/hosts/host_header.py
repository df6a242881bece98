"""Serve adds this middleware to each ingress, so that a client can tell which host has its request."""

import socket

from starlette.middleware import Middleware

HEADER = "x-test-host"


class _NamingHost:
    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        async def send_with_name(message):
            if message["type"] == "http.response.start":
                name = (HEADER.encode(), socket.gethostname().encode())
                message = message | {"headers": [*message["headers"], name]}
            await send(message)

        await self._app(scope, receive, send_with_name)


def middlewares():
    if socket.gethostname() == "head":  # This is Serve's fallback proxy, which cannot tell which ingress answers.
        return []
    return [Middleware(_NamingHost)]
