"""One ingress's choice of replica. It learns of the others' choices from the replicas' reports."""

from collections import deque
from collections.abc import Collection
from hashlib import blake2b
from typing import Any

from cachetools import LRUCache

from gateway.routing.prefix_hashes import PrefixHashes

# A conversation stays on its replica up to this many times the mean load, plus a few requests.
_STAY_FACTOR, _STAY_SLACK = 1.5, 3
# A new one goes where the load, and the share of recent requests, are at most about the mean.
_JOIN_FACTOR, _JOIN_SLACK = 1.1, 1.5
_RECENT_REQUESTS = 64  # for each replica
_MAX_MARKS = 100_000
_NEWS_S, _MAX_NEWS = 3, 1024


class LoadReporter:
    """A replica's side. Serve sends every report to every ingress, so it holds only what is new."""

    def __init__(self) -> None:
        self._news: deque[tuple[float, bytes | None, bytes]] = deque(maxlen=_MAX_NEWS)
        self.running = 0

    def note(self, prefix: PrefixHashes, now: float) -> None:
        if prefix.turns:
            self._news.append((now, prefix.preamble, prefix.turns[-1]))

    def report(self, now: float) -> dict[str, Any]:
        while self._news and self._news[0][0] < now - _NEWS_S:
            self._news.popleft()
        # In hex, since Serve's status is JSON.
        preambles = sorted({preamble.hex() for _, preamble, _ in self._news if preamble})
        return {"running": self.running, "preambles": preambles, "turns": [turn.hex() for *_, turn in self._news]}


class Affinity:
    def __init__(self) -> None:
        self._holders: LRUCache[bytes, str] = LRUCache(_MAX_MARKS)
        self._preambles: LRUCache[tuple[bytes | None, str], bool] = LRUCache(_MAX_MARKS)
        self._reports: dict[str, dict[str, Any]] = {}
        self._load: dict[str, int] = {}
        self._recent: dict[str, float] = {}

    def hear(self, reports: dict[str, dict[str, Any]]) -> None:
        """The last report of every replica that there is."""
        usual = sum(self._recent.values()) / max(len(self._recent), 1)
        self._recent = {replica: self._recent.get(replica, usual) for replica in reports}
        self._load = {replica: self._load.get(replica, 0) for replica in reports}
        for replica, report in reports.items():
            if report and report != self._reports.get(replica):
                self._load[replica] = report["running"]
                self._holders.update((bytes.fromhex(turn), replica) for turn in report["turns"])
                self._preambles.update(((bytes.fromhex(each), replica), True) for each in report["preambles"])
        self._reports = reports

    def choose(self, prefix: PrefixHashes, replicas: Collection[str], preferred: Collection[str] = ()) -> str:
        """New work goes to one that is `preferred`, unless all of those are much busier than the rest."""
        load, recent = self._load, self._recent
        most_load = _STAY_FACTOR * sum(load[each] for each in replicas) / len(replicas) + _STAY_SLACK
        holder = next(filter(None, map(self._holders.get, reversed(prefix.turns))), None)
        if holder and holder in replicas and load[holder] <= most_load:
            return holder
        near = [each for each in preferred if each in replicas]
        if any(load[each] <= most_load for each in near):
            replicas = near
        if not prefix.turns:
            return min(replicas, key=lambda each: (load[each], recent[each]))
        mean_load = sum(load[each] for each in replicas) / len(replicas)
        mean_recent = sum(recent[each] for each in replicas) / len(replicas)
        free = [each for each in replicas if load[each] <= _JOIN_FACTOR * mean_load + _JOIN_SLACK]
        due = [each for each in free if recent[each] <= _JOIN_FACTOR * mean_recent + _JOIN_SLACK] or free

        def rank(replica: str) -> tuple[bool, bytes]:
            # By this hash, ingresses agree even before a report has come.
            return (prefix.preamble, replica) in self._preambles, blake2b(prefix.turns[0] + replica.encode()).digest()

        return max(due, key=rank)

    def least_loaded(self, replicas: Collection[str]) -> list[str]:
        return sorted(replicas, key=self._load.__getitem__)

    def began(self, prefix: PrefixHashes | None, replica: str) -> None:
        self._load[replica] += 1
        fading = 1 - 1 / (_RECENT_REQUESTS * len(self._recent))
        self._recent = {each: count * fading + (1 if each == replica else 0) for each, count in self._recent.items()}
        if prefix and prefix.turns:
            self._holders[prefix.turns[-1]] = replica
            if prefix.preamble:
                self._preambles[prefix.preamble, replica] = True

    def ended(self, replica: str) -> None:
        if self._load.get(replica):
            self._load[replica] -= 1
