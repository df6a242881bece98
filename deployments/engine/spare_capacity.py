"""Batch work runs in the room that live requests leave.

A priority is not enough: every sequence in a step makes the step longer, and a live request waits for whole steps. So
while live requests come, most of the batch's sequences leave the engine. Each goes on later from its last token,
or from its start if that is the only way to the same tokens.

A hybrid or sliding-window model would have to read those tokens again. So there a sequence is first only held in the
engine, and leaves when a live request needs its room, or when it has kept the cache from other prompts for too long.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from deployments.engine.repeating import repeat_and_go_on
from deployments.engine.sequence import Deliver, GoOn
from deployments.link.messages import BATCH_PLACES_PER_SLOT
from deployments.util.tasks import spawn
from gateway.errors import overloaded
from gateway.events import EngineChunk

QUIET_S = 5  # This long after the last live request, the batch gets the whole engine again.
_SHARE_BESIDE_LIVE = 1 / 32
_LONGEST_HOLD_S = 60
_ROOM_CHECK_PERIOD_S = 0.02
_SHARE_THAT_MAKES_ROOM = 1 / 4  # of the held sequences, at each check

# This holds a sequence in the engine or releases it, and returns False if it cannot.
Hold = Callable[[bool], bool]


def _cannot_hold(is_held: bool) -> bool:
    return False


class _Place:
    """A place lets one sequence of a batch run in the engine."""

    def __init__(self) -> None:
        self.is_given = asyncio.Event()
        self.take_back: Callable[[], object] | None = None  # None while the work cannot be paused
        self.hold: Hold = _cannot_hold


class _PausableReply:
    """This remembers what a batch's reply has delivered, so that it can go on after a pause."""

    def __init__(self, go_on: GoOn, made: list[int], deliver: Deliver, repeats: bool) -> None:
        self._go_on = go_on
        self._deliver = deliver
        self._repeats = repeats
        self._start = made
        self._made = list(made)
        self.is_over = False

    async def run(self) -> None:
        if self._repeats and len(self._made) > len(self._start):
            delivered = self._made[len(self._start) :]
            if await repeat_and_go_on(self._go_on, self._start, delivered, self._note_and_deliver):
                return
            # The engine does not make the same tokens again, so later pauses need not try it.
            self._repeats = False

        await self._go_on(list(self._made), self._note_and_deliver)

    def _note_and_deliver(self, chunk: EngineChunk) -> None:
        self._made.extend(chunk.token_ids)
        self.is_over = bool(chunk.finish_reason)
        self._deliver(chunk)


class SpareCapacity:
    """A replica counts its calls here, and its batch work waits here for a place."""

    def __init__(self, slots: int, lacks_room: Callable[[], Awaitable[bool]] | None = None) -> None:
        """`lacks_room` asks an engine that can hold sequences whether another one waits for their room."""
        self._slots = slots
        self._lacks_room = lacks_room
        self._live_calls = 0
        self._batch_calls = 0
        self._quiet_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._running: dict[_Place, None] = {}  # oldest first
        self._held: dict[_Place, None] = {}
        self._waiting: deque[_Place] = deque()
        self._held_since = 0.0
        self._watch: asyncio.Task[None] | None = None

    @property
    def held(self) -> int:
        """Return how many sequences are in the engine, but take part in no step."""
        return len(self._held)

    @contextmanager
    def call(self, is_batch: bool) -> Iterator[None]:
        """Count a call for the length of the block."""
        # Batches may not fill Serve's places for this replica, where a live request would wait behind them.
        if is_batch and self._batch_calls >= BATCH_PLACES_PER_SLOT * self._slots:
            raise overloaded()

        self._count(is_batch, 1)
        try:
            yield
        finally:
            self._count(is_batch, -1)

    @asynccontextmanager
    async def place(self, is_first: bool = False) -> AsyncIterator[_Place]:
        """Wait for a place, and hold it for the block. With `is_first`, go ahead of the others that wait."""
        place = _Place()
        if is_first:
            self._waiting.appendleft(place)
        else:
            self._waiting.append(place)

        try:
            self._adjust()
            await place.is_given.wait()
            yield place
        finally:
            if not place.is_given.is_set():
                self._waiting.remove(place)
            self._running.pop(place, None)
            self._held.pop(place, None)
            self._adjust()

    async def generate(
        self, go_on: GoOn, made: list[int], deliver: Deliver, repeats: bool = False, hold: Hold = _cannot_hold
    ) -> None:
        """Generate a batch's reply whenever it has a place. One that `repeats` starts again after each pause."""
        reply = _PausableReply(go_on, made, deliver, repeats)
        was_paused = False
        while not reply.is_over:
            async with self.place(is_first=was_paused) as place, asyncio.TaskGroup() as group:
                work = group.create_task(reply.run())
                place.take_back = work.cancel
                place.hold = hold

            was_paused = work.cancelled()
            if not was_paused:
                return

    def _count(self, is_batch: bool, change: int) -> None:
        if is_batch:
            self._batch_calls += change
            return

        self._live_calls += change
        self._quiet_at = time.monotonic() + QUIET_S
        if self._batch_calls:
            self._adjust()

    def _adjust(self) -> None:
        """Take places back or give them out, until as many run as there is room for."""
        quiet_in_s = self._quiet_at - time.monotonic()
        room = self._slots
        if self._live_calls or quiet_in_s > 0:
            room = self._room_beside_live_calls()

        if len(self._running) > room:
            self._pause_all_but_oldest(room)

        while self._held and len(self._running) < room:
            place = next(iter(self._held))
            del self._held[place]
            self._running[place] = None
            place.hold(False)

        while self._waiting and len(self._running) < room:
            place = self._waiting.popleft()
            self._running[place] = None
            place.is_given.set()

        # A held sequence keeps its slot.
        self._evict_newest(len(self._running) + len(self._held) - self._free_slots())
        if self._held and self._watch is None:
            self._watch = spawn(self._watch_held(), detached=True)

        is_paused = self._waiting or self._held
        if is_paused and quiet_in_s > 0 and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(quiet_in_s, self._on_quiet)

    def _room_beside_live_calls(self) -> int:
        share = max(int(_SHARE_BESIDE_LIVE * self._slots), 1)
        return min(share, self._free_slots())

    def _free_slots(self) -> int:
        # One slot stays free for the next live request, unless the engine has only one.
        usable_slots = max(self._slots - 1, 1)
        return max(usable_slots - self._live_calls, 0)

    def _pause_all_but_oldest(self, count: int) -> None:
        if not self._held:
            self._held_since = time.monotonic()

        newly_held: dict[_Place, None] = {}
        for place in list(self._running)[count:]:
            if not place.take_back:
                continue
            del self._running[place]
            if place.hold(True):
                newly_held[place] = None
            else:
                place.take_back()
        self._held = newly_held | self._held

    def _evict_newest(self, count: int) -> None:
        """Make that many of the held sequences leave the engine."""
        for _ in range(min(count, len(self._held))):
            place, _ = self._held.popitem()
            assert place.take_back
            place.take_back()

    async def _watch_held(self) -> None:
        assert self._lacks_room
        try:
            while self._held and time.monotonic() < self._held_since + _LONGEST_HOLD_S:
                if self._live_calls and await self._lacks_room():
                    self._evict_newest(math.ceil(_SHARE_THAT_MAKES_ROOM * len(self._held)))
                await asyncio.sleep(_ROOM_CHECK_PERIOD_S)
        finally:
            self._watch = None
            self._evict_newest(len(self._held))

    def _on_quiet(self) -> None:
        self._timer = None
        self._adjust()
