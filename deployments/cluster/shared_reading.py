"""Ray's calls to the head block, some with no deadline. A `SharedReading` keeps one from holding up its callers."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Value = TypeVar("Value")


class SharedReading(Generic[Value]):
    """Callers share one call, so that a flood of them neither loads the head nor piles up while it is silent."""

    def __init__(self, ask: Callable[[], Value]) -> None:
        self._ask = ask
        # This has a thread of its own, so that a pool full of tokenizing cannot fail a health check.
        self._thread = ThreadPoolExecutor(1)
        self._call: Future[Value] | None = None
        self._began_at = 0.0
        self._has_failed = False

    async def get(self, age_s: float, timeout_s: float) -> Value:
        """Return a reading no older than `age_s`. Raise its error, or a TimeoutError once it has taken `timeout_s`.

        After a failure this does not wait at all, until a reading has succeeded again.
        """
        call = self.begin(age_s)
        if call.done():
            return call.result()
        left_s = self._began_at + timeout_s - time.monotonic()
        if self._has_failed or left_s <= 0:
            raise TimeoutError
        async with asyncio.timeout(left_s):
            return await asyncio.shield(asyncio.wrap_future(call))

    def begin(self, age_s: float) -> Future[Value]:
        """Return a reading that is under way or no older than that, and begin one if there is none."""
        is_old = time.monotonic() - self._began_at > age_s
        if self._call is None or (self._call.done() and is_old):
            self._began_at = time.monotonic()
            self._call = self._thread.submit(self._ask_and_note)
        return self._call

    def expire(self) -> None:
        """Have the next caller wait for a new reading."""
        self._call = None
        self._has_failed = False

    def _ask_and_note(self) -> Value:
        try:
            value = self._ask()
        except Exception:
            self._has_failed = True
            raise
        self._has_failed = False
        return value
