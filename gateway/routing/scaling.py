"""How many replicas a pool needs, by what its engines feel."""

from collections.abc import Sequence
from typing import NamedTuple

# What a replica should be filled to. The rest is for the first part of a burst, until new replicas have started.
_SLOTS_FILL, _CACHE_FILL, _READING_FILL = 0.6, 0.7, 0.85
_LEAST_READING = 0.3
_MOST_GROWTH = 1  # how many replicas one replica's queue can ask for. A backlog is soon gone, and they would stay.


class Load(NamedTuple):
    """One replica's, as a mean over the last few seconds."""

    slots: float
    requests: float
    waiting: float  # of those, in the engine's queue
    cache_share: float  # of the KV cache, which running requests hold
    reading_share: float  # of the time, in which it was reading some prompt
    prompts: float  # that it has read since its last report
    prompts_s: float  # the sum of their times, without any wait in the queue


class LoadMeter:
    """A replica's side."""

    def __init__(self, slots: int, now: float) -> None:
        self._slots = slots
        self._reported_at = self._read_until = now
        self._prompts, self._prompts_s, self._reading_s = 0, 0.0, 0.0

    def note_prompt(self, read_in_s: float, now: float) -> None:
        """At its first token. Prompts that were read side by side take the engine's time only once."""
        self._prompts += 1
        self._prompts_s += (read_in_s := max(read_in_s, 0))
        self._reading_s += min(read_in_s, now - self._read_until)
        self._read_until = now

    def report(self, requests: int, waiting: int, cache_share: float, now: float) -> Load:
        since = self._reading_s / max(now - self._reported_at, 1), self._prompts, self._prompts_s
        self._reported_at, self._prompts, self._prompts_s, self._reading_s = now, 0, 0.0, 0.0
        # An engine that has gone idle sends no more figures, so its last ones may be stale.
        return Load(self._slots, requests, min(waiting, requests), cache_share if requests else 0, *since)


def replicas_needed(loads: Sequence[Load], target_s: float) -> float:
    """Whichever runs out first decides: the slots, the cache, or the time to read prompts."""
    total = Load(*map(sum, zip(*loads, strict=True)))
    running = total.requests - total.waiting
    # A prompt waits for those ahead of it. The more of the target its own reading takes, the emptier an engine must be.
    may_read = max(1 - total.prompts_s / (total.prompts or 1) / target_s, _LEAST_READING)
    needed = max(
        running * len(loads) / total.slots / _SLOTS_FILL,
        total.cache_share / _CACHE_FILL,
        total.reading_share / may_read / _READING_FILL,
    )
    return needed * (1 + min(total.waiting / max(running, len(loads)), _MOST_GROWTH))
