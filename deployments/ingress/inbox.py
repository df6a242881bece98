"""One request's bytes, between the adapter and the client."""

import asyncio

from gateway.errors import GatewayError


class Inbox:
    """The adapter's side never waits. A reader that lags gets all that has gathered, in one piece."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._wakeup: asyncio.Future[None] | None = None
        self.backlog_bytes = 0
        self.is_open = False
        self.has_output = False
        self.has_ended = False
        self.error: GatewayError | None = None

    def open(self) -> None:
        self.is_open = True
        self._wake()

    def put(self, data: bytes) -> None:
        self.has_output = True
        self._pieces.append(data)
        self.backlog_bytes += len(data)
        self._wake()

    def end(self, data: bytes, error: GatewayError | None) -> None:
        self._pieces.append(data)
        self.has_ended = True
        self.error = error
        self._wake()

    async def until_open(self) -> None:
        while not (self.is_open or self.has_ended):
            await self._changed()

    async def take(self) -> bytes:
        """If `has_ended` is true on return, these are the last bytes."""
        while not (self._pieces or self.has_ended):
            await self._changed()
        data = b"".join(self._pieces)
        self._pieces.clear()
        self.backlog_bytes = 0
        return data

    def _changed(self) -> asyncio.Future[None]:
        self._wakeup = asyncio.get_running_loop().create_future()
        return self._wakeup

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
