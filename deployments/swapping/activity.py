"""The scheduler follows here what each pool is asked for, and when each replica was last used."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from deployments.cluster.swap_patches import ServePool, ServeReplica
from deployments.engine.use import USE, Use
from deployments.swapping.messages import Call

_REPORT_LASTS_S = 8  # Its ingress has died if no other has come by then.
_REPORT_LAGS_S = 2
_SHORTEST_LOAD_S = 2


@dataclass
class ReplicaActivity:
    state: str
    since: float
    live_at: float = -math.inf
    used_at: float = -math.inf
    use: Use | None = None

    def note_use(self, is_live: bool, now: float) -> None:
        self.used_at = now
        if is_live:
            self.live_at = now


@dataclass
class PoolActivity:
    has_live_calls: bool = False
    has_calls: bool = False
    load_s: float = 60  # of its last replica, or a guess
    replicas: dict[str, ReplicaActivity] = field(default_factory=dict)
    _leaving_at: dict[str, float] = field(default_factory=dict)  # when each replica was last seen to be stopping

    def update(self, pool: ServePool, calls: list[Call], ended_calls: list[Call], now: float) -> None:
        self._note_calls(pool, calls, now)
        self.replicas = {replica.id: self._updated(replica, now) for replica in pool.replicas}

        # A replica reports only once a second, and by then its client may have asked for the next model.
        for call in ended_calls:
            if call.replica in self.replicas:
                self.replicas[call.replica].note_use(call.is_live, now)

        # An open call may still be on its way to a replica.
        staying = [replica for replica in self.replicas.values() if replica.state != "stopping"]
        if staying and self.has_calls:
            last_used = max(staying, key=lambda replica: (replica.live_at, replica.used_at))
            last_used.note_use(self.has_live_calls, now)

    def load_s_of(self, replica: ServeReplica) -> float:
        return max(replica.start_s or self.load_s, _SHORTEST_LOAD_S)

    def _note_calls(self, pool: ServePool, calls: list[Call], now: float) -> None:
        """Note the calls, but for those that are finishing on a replica that has given way. They need no other."""
        self._leaving_at |= {replica.id: now for replica in pool.replicas if replica.state == "stopping"}
        self._leaving_at = {id: at for id, at in self._leaving_at.items() if now - at < _REPORT_LAGS_S}
        calls = [call for call in calls if call.replica not in self._leaving_at]
        self.has_calls = bool(calls)
        self.has_live_calls = any(call.is_live for call in calls)

    def _updated(self, replica: ServeReplica, now: float) -> ReplicaActivity:
        state: str = replica.state
        if state == "starting" and replica.node is None:
            state = "unplaced"
        activity = self.replicas.get(replica.id) or ReplicaActivity(state, now)
        if activity.state != state:
            activity.state = state
            activity.since = now
        if state != "ready":
            return activity

        self.load_s = self.load_s_of(replica)
        activity.used_at = max(activity.used_at, activity.since)
        if USE in replica.stats:
            use = Use(*replica.stats[USE])
            last = activity.use or Use()
            if use.open_live or use.live != last.live:
                activity.live_at = now
            if use.open or use.all != last.all:
                activity.used_at = now
            activity.use = use
        return activity


class Reports:
    """This keeps each ingress's last report of its open calls, and the calls that have ended since the last step."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[float, set[Call]]] = {}
        self._ended: set[Call] = set()

    def add(self, ingress: str, open_calls: set[Call], ended_calls: set[Call], now: float) -> None:
        self._open[ingress] = (now, open_calls)
        self._ended |= ended_calls

    def open_calls(self, now: float) -> defaultdict[str, list[Call]]:
        self._open = {name: last for name, last in self._open.items() if now - last[0] < _REPORT_LASTS_S}
        return _by_pool(call for _, calls in self._open.values() for call in calls)

    def take_ended_calls(self) -> defaultdict[str, list[Call]]:
        ended = _by_pool(self._ended)
        self._ended.clear()
        return ended


def _by_pool(calls: Iterable[Call]) -> defaultdict[str, list[Call]]:
    by_pool = defaultdict(list)
    for call in calls:
        by_pool[call.pool].append(call)
    return by_pool
