"""This module orders the sequences in an engine's queue, so that a key that runs few goes ahead of one that runs many.

It counts no slots, since an engine may be full with a few long sequences. It goes by which sequences have started.
"""

from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class QueuePlace:
    """A sequence has a place from when it is given to the engine until it ends."""

    key: str
    priority: int  # less is sooner


@dataclass(slots=True)
class _KeyLoad:
    running: set[QueuePlace] = field(default_factory=set)
    waiting: dict[QueuePlace, None] = field(default_factory=dict)  # oldest first


class FairOrder:
    """A priority cannot change once the engine has it, so it is a reading of a clock plus the key's sequences.

    The clock moves so that no key's next sequence is further ahead of it than that key has sequences running. A new
    sequence thus passes another key's next one only if its own key has fewer, and none waits for ever.
    """

    def __init__(self) -> None:
        self._clock = 1  # A reply that goes on after a failover has the priority 0.
        self._loads: dict[str, _KeyLoad] = {}

    def __len__(self) -> int:
        return len(self._loads)

    def enter(self, key: str) -> QueuePlace:
        load = self._loads.setdefault(key, _KeyLoad())
        priority = self._clock + len(load.running) + len(load.waiting)
        if load.waiting:
            # A key's own sequences stay in order.
            priority = max(priority, next(reversed(load.waiting)).priority + 1)

        place = QueuePlace(key, priority)
        load.waiting[place] = None
        return place

    def start(self, place: QueuePlace) -> None:
        """Note that the sequence has a token. This may be said again."""
        load = self._loads[place.key]
        if place in load.waiting:
            del load.waiting[place]
            load.running.add(place)
            self._advance_clock(load)

    def leave(self, place: QueuePlace) -> None:
        load = self._loads[place.key]
        if place in load.waiting:
            del load.waiting[place]
        else:
            load.running.remove(place)

        self._advance_clock(load)
        if not load.running and not load.waiting:
            del self._loads[place.key]

    def _advance_clock(self, load: _KeyLoad) -> None:
        if load.waiting:
            next_place = next(iter(load.waiting))
            self._clock = max(self._clock, next_place.priority - len(load.running))
        if load.running:
            # An engine whose cache is full sends a running sequence back to its queue, and tells nobody.
            last_priority = max(place.priority for place in load.running)
            self._clock = max(self._clock, last_priority - (len(load.running) - 1))
