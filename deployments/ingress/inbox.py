"""One request's bytes, between the adapter and the client."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from gateway.errors import GatewayError


class Ending(NamedTuple):
    output: bytes
    error: GatewayError | None = None
    failure: bytes = b""  # the error in the client's protocol


BeforeEnd = Callable[[bytes], Awaitable[Ending]]


class Inbox:
    """The adapter's side never waits. A reader that lags gets all that has gathered, in one piece."""

    def __init__(self, before_end: BeforeEnd | None = None) -> None:
        """`before_end` gets the last bytes of a reply that succeeded, and decides what the reader sees of them."""
        self._before_end = before_end
        self._pieces: list[bytes] = []
        self._loop = asyncio.get_running_loop()  # asking costs a system call
        self._wakeup: asyncio.Future[None] | None = None
        self.backlog_bytes = 0
        self.is_open = False
        self.last_output = b""  # the last bytes that told of the writer's state
        self.is_committed = True  # false after a failure that came before any output
        self.has_ended = False
        self.error: GatewayError | None = None
        self.failure = b""

    def open(self) -> None:
        self.is_open = True
        self._wake()

    def put(self, data: bytes) -> None:
        if len(data) > 1 and not data.startswith(b":"):
            self.last_output = data
        self._pieces.append(data)
        self.backlog_bytes += len(data)
        self._wake()

    def end(self, data: bytes, error: GatewayError | None, had_output: bool = True) -> None:
        self.is_committed = had_output
        if error:
            self.failure = data
        else:
            self._pieces.append(data)
        self.has_ended = True
        self.error = error
        self._wake()

    async def until_open(self) -> None:
        while not (self.is_open or self.has_ended):
            await self._changed()

    async def take(self) -> bytes:
        """If `has_ended` is true on return, these are the last bytes but for `failure`."""
        while not (self._pieces or self.has_ended):
            await self._changed()
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.backlog_bytes = 0
        if self.has_ended and self._before_end and not self.error:
            data, self.error, self.failure = await self._before_end(data)
        return data

    def _changed(self) -> asyncio.Future[None]:
        self._wakeup = self._loop.create_future()
        return self._wakeup

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
