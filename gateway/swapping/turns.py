"""These rules say how long a replica may keep its room while another model waits for it.

Each time is in proportion to the replica's load time, which is what it costs to bring it back.
`make bench ARGS="--only swapping"` shows their effect.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from gateway.swapping.room import Need, Place

# A replica that has loaded stays for this many load times, so that alternating requests do not thrash.
_STAY = 0.5
# One that has had no live request for this many is idle. An agent's pause between two turns is often shorter.
_PAUSE = 0.2
_SHORTEST_PAUSE_S = 1.5  # Replicas report once a second.
# One that is never idle has a turn of this many, from when it was ready.
_TURN = 3
# It also keeps its room for this many after another model has begun to wait, since it may yet become idle.
_NOTICE = 1
# Once a claim has waited this long, a turn is only a stay. Its requests would soon reach `queue_timeout_s`.
_OVERDUE_S = 240
# Its open streams then get this many to finish, before they are paused.
_FINISHING = 1
_LONGEST_FINISHING_S = 60
# A replica that runs only batches gives way to another batch after this many. Nobody is waiting, so swaps are rare.
_BATCH_TURN = 10
# A start goes on for this long after the last request for it has left, since a client may try again.
_UNWANTED_START_S = 30


class Urgency(IntEnum):
    """Claims are served in this order."""

    OWED = 0  # the config asks for the replica, whatever the traffic
    LIVE = 1  # a client waits, and the model has no replica
    BATCH = 2  # the same for a batch, or for a request that has fallen back to another model
    GROWTH = 3  # the model's load asks for another replica


@dataclass(frozen=True)
class Claim:
    """A claim asks for the room of one more replica."""

    pool: str
    needs: tuple[Need, ...]  # any of these will do, and the first is best
    urgency: Urgency
    since: float
    may_get_node: bool = False  # the cluster may yet add a node for it

    @property
    def is_awaited(self) -> bool:
        return self.urgency <= Urgency.LIVE


@dataclass(frozen=True)
class Holder:
    """A holder is a replica that has its room."""

    id: str
    pool: str
    place: Place
    state: Literal["starting", "ready", "stopping"]
    since: float  # when it came into that state
    load_s: float  # For one that is starting, this is a guess.
    live_at: float  # when it last had a live request
    used_at: float  # when it last had any request

    @property
    def finishing_s(self) -> float:
        return min(_FINISHING * self.load_s, _LONGEST_FINISHING_S)

    def is_busy(self, now: float) -> bool:
        """Say whether it has live requests, or has only just had one."""
        return self.state != "stopping" and now - self.live_at < self._pause_s

    def gives_way(self, claim: Claim, now: float) -> bool:
        """Say whether it should stop now, if the claim needs its room."""
        if self.state == "stopping":
            return True
        if self.state == "starting":
            return claim.is_awaited and now - max(self.used_at, self.since) >= _UNWANTED_START_S
        if now < self.since + _STAY * self.load_s:
            return False
        if claim.is_awaited:
            return not self.is_busy(now) or now >= self.turn_ends_at(claim, now)

        # Nobody waits for this claim, so it should not cost a client a wait either.
        if now - self.live_at < max(self.load_s, self._pause_s):
            return False
        has_batch = now - self.used_at < self._pause_s
        if has_batch:
            return claim.urgency is Urgency.BATCH and now >= max(self.since, claim.since) + _BATCH_TURN * self.load_s
        return True

    def turn_ends_at(self, claim: Claim, now: float) -> float:
        """Return when it gives way to an awaited claim at the latest."""
        if self.state == "stopping":
            return -math.inf
        ready_at = self.since
        if self.state == "starting":
            ready_at = max(self.since + self.load_s, now)

        usual_end = max(ready_at + _TURN * self.load_s, claim.since + _NOTICE * self.load_s)
        return max(min(usual_end, claim.since + _OVERDUE_S), ready_at + _STAY * self.load_s)

    @property
    def _pause_s(self) -> float:
        return max(_PAUSE * self.load_s, _SHORTEST_PAUSE_S)
