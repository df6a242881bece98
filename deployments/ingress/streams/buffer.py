"""One request's bytes, between the adapter and the client."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from deployments.util.tasks import begin
from gateway.errors import GatewayError


class Ending(NamedTuple):
    output: bytes
    error: GatewayError | None = None
    failure: bytes = b""  # the error in the client's protocol


BeforeEnd = Callable[[bytes], Awaitable[Ending]]
Write = Callable[[bytes], Coroutine[Any, Any, None]]


class StreamBuffer:
    """The adapter's side never waits. A reader that lags gets all that has gathered, in one piece."""

    def __init__(self, before_end: BeforeEnd | None = None) -> None:
        """`before_end` gets the last bytes of a reply that succeeded, and decides what the reader sees of them."""
        self._before_end = before_end
        self._pieces: list[bytes] = []
        self._loop = asyncio.get_running_loop()  # asking costs a system call
        self._wakeup: asyncio.Future[None] | None = None
        self._write: Write | None = None  # while the reader waits, and has written all that came before
        self._unfinished_write: Awaitable[None] | None = None
        self.backlog_bytes = 0
        self.last_put_at: float | None = None
        self.last_output = b""  # the last bytes that told of the writer's state
        self.is_committed = True  # false after a failure that came before any output
        self.has_ended = False
        self.error: GatewayError | None = None
        self.failure = b""

    def put(self, data: bytes) -> None:
        if len(data) > 1 and not data.startswith(b":"):
            self.last_output = data
        self.last_put_at = time.monotonic()
        if not self._pieces:
            self._loop.call_soon(self._pass_on)  # so that all the frames that are waiting make one write
        self._pieces.append(data)
        self.backlog_bytes += len(data)

    def end(self, data: bytes, error: GatewayError | None, had_output: bool = True) -> None:
        self.is_committed = had_output
        if error:
            self.failure = data
        else:
            self._pieces.append(data)
        self.has_ended = True
        self.error = error
        self._wake()

    async def take(self, write: Write | None = None) -> bytes:
        """If `has_ended` is true on return, these are the last bytes but for `failure`.

        What comes while it waits goes straight to `write`, which spares a wake-up of the reader for each token.
        """
        while not (self._pieces or self.has_ended):
            self._write, self._wakeup = write, self._loop.create_future()
            try:
                await self._wakeup
            finally:
                self._write = None
            if rest := self._unfinished_write:
                self._unfinished_write = None
                await rest
        data = self._gathered()
        if self.has_ended and self._before_end and not self.error:
            data, self.error, self.failure = await self._before_end(data)
        return data

    def _pass_on(self) -> None:
        if self._write is None or self.has_ended:
            self._wake()
        elif self._pieces and (rest := begin(self._write(self._gathered()))):
            self._unfinished_write, self._write = rest, None
            self._wake()

    def _gathered(self) -> bytes:
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.backlog_bytes = 0
        return data

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
