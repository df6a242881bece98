"""Batch work runs in the room that live requests leave.

A priority is not enough: every sequence in a step makes the step longer, and a live request waits for whole steps. So
while live requests come, most of the batch's sequences leave the engine. Each goes on later from its last token,
or from its start if that is the only way to the same tokens.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from deployments.engine.repeating import repeat_and_go_on
from deployments.engine.thinking_budget import Deliver, GoOn
from deployments.link.messages import BATCH_PLACES_PER_SLOT
from gateway.errors import overloaded
from gateway.events import EngineChunk

QUIET_S = 5  # after the last live request, the batch gets the whole engine again
_SHARE_BESIDE_LIVE = 1 / 32


class _Place:
    def __init__(self) -> None:
        self.is_given = asyncio.Event()
        self.take_back: Callable[[], object] | None = None  # None while the work cannot be paused


class SpareCapacity:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._live = self._batch_calls = 0
        self._quiet_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._running: dict[_Place, None] = {}
        self._waiting: deque[_Place] = deque()

    @contextmanager
    def call(self, is_batch: bool) -> Iterator[None]:
        """Batches may not fill Serve's places for this replica, where a live request would wait behind them."""
        if is_batch and self._batch_calls >= BATCH_PLACES_PER_SLOT * self._slots:
            raise overloaded()
        self._count(is_batch, 1)
        try:
            yield
        finally:
            self._count(is_batch, -1)

    @asynccontextmanager
    async def place(self, is_first: bool = False) -> AsyncIterator[_Place]:
        (self._waiting.appendleft if is_first else self._waiting.append)(place := _Place())
        try:
            self._adjust()
            await place.is_given.wait()
            yield place
        finally:
            if not place.is_given.is_set():
                self._waiting.remove(place)
            self._running.pop(place, None)
            self._adjust()

    async def generate(self, go_on: GoOn, made: list[int], deliver: Deliver, repeats: bool = False) -> None:
        """A reply that `repeats` is generated from its start again after a pause."""
        start = made
        made, is_over, is_paused = list(made), False, False

        def note(chunk: EngineChunk) -> None:
            nonlocal is_over
            made.extend(chunk.token_ids)
            is_over = bool(chunk.finish_reason)
            deliver(chunk)

        async def run() -> None:
            nonlocal repeats
            if repeats and len(made) > len(start):
                repeats = await repeat_and_go_on(go_on, start, made[len(start) :], note)
                if repeats:
                    return
            await go_on(list(made), note)

        while not is_over:
            async with self.place(is_first=is_paused) as place, asyncio.TaskGroup() as group:
                place.take_back = (work := group.create_task(run())).cancel
            if not (is_paused := work.cancelled()):
                return

    def _count(self, is_batch: bool, change: int) -> None:
        if is_batch:
            self._batch_calls += change
        else:
            self._live, self._quiet_at = self._live + change, time.monotonic() + QUIET_S
            if self._batch_calls:
                self._adjust()

    def _adjust(self) -> None:
        quiet_in_s = self._quiet_at - time.monotonic()
        room = self._slots
        if self._live or quiet_in_s > 0:
            room = min(max(int(_SHARE_BESIDE_LIVE * self._slots), 1), max(self._slots - 1, 1) - self._live)
        for place in [*self._running][max(room, 0) :] if len(self._running) > room else ():  # the oldest go on
            if place.take_back:
                place.take_back()
                del self._running[place]
        while self._waiting and len(self._running) < room:
            self._running[place := self._waiting.popleft()] = None
            place.is_given.set()
        if self._waiting and quiet_in_s > 0 and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(quiet_in_s, self._on_quiet)

    def _on_quiet(self) -> None:
        self._timer = None
        self._adjust()
