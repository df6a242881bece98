"""Length-prefixed msgpack frames on an asyncio stream."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec import DecodeError, msgpack

MAX_FRAME_BYTES = 256 << 20
MAX_GREETING_BYTES = 4 << 10
GREETING_TIMEOUT_S = 10
_PREFIX_BYTES = 4
_SILENCE_S = 10

_encoder = msgpack.Encoder()
_decoder_of = cache(msgpack.Decoder)


class LinkError(ConnectionError):
    """The peer is gone, or sent something that is not a frame."""


class FrameTooLarge(ValueError):
    pass


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def receive(self, kind: Any, limit: int = MAX_FRAME_BYTES) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(_PREFIX_BYTES))
            if size > limit:
                raise LinkError(f"a frame of {size} bytes is over the limit of {limit}")
            return _decoder_of(kind).decode(await self._reader.readexactly(size))
        except (
            asyncio.IncompleteReadError,
            OSError,
            DecodeError,
            UnicodeDecodeError,
            RecursionError,
        ) as error:
            raise LinkError(str(error)) from error

    async def frames(self, kind: Any) -> AsyncIterator[Any]:
        """Ends, closing the channel, when the peer does or a frame is bad."""
        try:
            with suppress(LinkError):
                while True:
                    yield await self.receive(kind)
        finally:
            self.close()

    def send(self, message: Any) -> None:
        """Never waits. A peer that has left a frame's worth unread is cut off."""
        frame = _encoder.encode(message)
        if len(frame) > MAX_FRAME_BYTES:
            raise FrameTooLarge
        if self._writer.is_closing():
            return
        if self._writer.transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            self._writer.transport.abort()
        else:
            self._writer.write(len(frame).to_bytes(_PREFIX_BYTES) + frame)

    def notice_silence(self) -> None:
        """A node that loses its power or its network closes nothing."""
        connection = self._writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_S)

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Unlike `close`, it does not wait for the peer to read."""
        self._writer.transport.abort()


class Flusher:
    """Calls `flush` once, after everything else that is ready to run. This is what merges a step into one frame."""

    def __init__(self, flush: Callable[[], None], gap_s: float = 0) -> None:
        """It leaves `gap_s` between two calls, for work that arrives piece by piece."""
        self._flush, self._gap_s = flush, gap_s
        self._due, self._next_at = False, 0.0

    def request(self) -> None:
        if not self._due:
            self._due = True
            loop = asyncio.get_running_loop()
            if (wait_s := self._next_at - time.monotonic()) > 0:
                loop.call_later(wait_s, self._run)
            else:
                loop.call_soon(self._run)

    def _run(self) -> None:
        self._due, self._next_at = False, time.monotonic() + self._gap_s
        self._flush()
