"""A channel carries frames on an asyncio stream. A frame is a 4-byte length and then one msgpack message."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec import DecodeError, msgpack

from deployments.util.sockets import notice_silence

MAX_FRAME_BYTES = 256 << 20
MAX_GREETING_BYTES = 4 << 10
GREETING_TIMEOUT_S = 10
_PREFIX_BYTES = 4
_SILENCE_S = 10
_READ_ERRORS = (asyncio.IncompleteReadError, OSError, DecodeError, UnicodeDecodeError, RecursionError)

_encoder = msgpack.Encoder()
_decoder_of = cache(msgpack.Decoder)


class LinkError(ConnectionError):
    """The peer is gone, or sent something that is not a frame."""


class FrameTooLarge(ValueError):
    """A message does not fit in one frame, and nothing of it was sent."""


class Channel:
    """This is one end of a connection. Replicas, stream adapters and the ingress all use it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def receive(self, kind: Any, limit: int = MAX_FRAME_BYTES) -> Any:
        """Return the next message, decoded as the type `kind`."""
        try:
            size = int.from_bytes(await self._reader.readexactly(_PREFIX_BYTES))
            if size > limit:
                raise LinkError(f"a frame of {size} bytes is over the limit of {limit}")
            message = await self._reader.readexactly(size)
            return _decoder_of(kind).decode(message)
        except _READ_ERRORS as error:
            raise LinkError(str(error)) from error

    async def frames(self, kind: Any) -> AsyncIterator[Any]:
        """Yield messages until the peer leaves or sends a bad frame, and then close the channel."""
        try:
            with suppress(LinkError):
                while True:
                    yield await self.receive(kind)
        finally:
            self.close()

    def send(self, message: Any) -> None:
        """Send a message without waiting. A peer that has left more than the largest frame unread is cut off."""
        encoded = _encoder.encode(message)
        if len(encoded) > MAX_FRAME_BYTES:
            raise FrameTooLarge
        if self._writer.is_closing():
            return
        if self._writer.transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            self.abort()
            return
        self._writer.write(len(encoded).to_bytes(_PREFIX_BYTES) + encoded)

    def notice_silence(self) -> None:
        """Have TCP probe the peer, since a node that loses its power or its network closes nothing."""
        notice_silence(self._writer.get_extra_info("socket"), _SILENCE_S, probe_s=2)

    def close(self) -> None:
        """Close the connection once the peer has read what was sent."""
        self._writer.close()

    def abort(self) -> None:
        """Close the connection now, and drop what the peer has not read."""
        self._writer.transport.abort()


class Flusher:
    """A flusher answers many requests with one call of `flush`, after everything else that is ready to run.

    This is what merges an engine step into one frame. For work that arrives piece by piece, `gap_s` is the least time
    between two calls.
    """

    def __init__(self, flush: Callable[[], None], gap_s: float = 0) -> None:
        self._flush = flush
        self._gap_s = gap_s
        self._is_scheduled = False
        self._next_at = 0.0

    def request(self) -> None:
        if self._is_scheduled:
            return
        self._is_scheduled = True

        loop = asyncio.get_running_loop()
        wait_s = self._next_at - time.monotonic()
        if wait_s > 0:
            loop.call_later(wait_s, self._run)
        else:
            loop.call_soon(self._run)

    def _run(self) -> None:
        self._is_scheduled = False
        self._next_at = time.monotonic() + self._gap_s
        self._flush()
