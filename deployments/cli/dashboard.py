"""Ray's dashboard, started by its first caller. Its processes take more memory than the rest of Ray together."""

import asyncio
import socket
import threading
from contextlib import closing, suppress
from functools import cache

from deployments.cluster.ray_patches import start_optional_processes

_HOST, _PORTS = "127.0.0.1", range(8265, 8275)  # Ray's own choice


def offer_dashboard() -> None:
    for port in _PORTS:
        with suppress(OSError):
            listener = socket.create_server((_HOST, port))
            threading.Thread(target=asyncio.run, args=[_serve(listener)], name="dashboard", daemon=True).start()
            return


async def _serve(listener: socket.socket) -> None:
    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            their_reader, their_writer = await asyncio.open_connection(_HOST, _started_on())
            await asyncio.gather(_copy(reader, their_writer), _copy(their_reader, writer))

    await (await asyncio.start_server(forward, sock=listener)).serve_forever()


@cache
def _started_on() -> int:
    """It blocks the loop, which is how other callers wait for it too."""
    with socket.create_server((_HOST, 0)) as spare:
        port: int = spare.getsockname()[1]
    start_optional_processes(port)
    return port


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
