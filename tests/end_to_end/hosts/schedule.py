"""A schedule is a seeded list of faults. Running it leaves a timeline, which says what could be expected of whom."""

import math
import random
import time
from dataclasses import dataclass, field

from tests.end_to_end.hosts.cluster import NODES, WORKERS
from tests.end_to_end.hosts.network import ADDRESSES, links_of

# A host that is gone for good is replaced after this long, which is after Ray has given it up.
_FOR_GOOD_S = 100
# Ray may give a worker up, and so end it, when the head has been cut off from it for longer than this.
_GIVEN_UP_S = 50


@dataclass(frozen=True)
class Fault:
    name: str
    seconds: float
    links: frozenset = frozenset()  # the (sender, receiver) pairs whose packets are dropped
    destroys: str | None = None  # a host that loses its processes, and is started again afterwards
    drains: str | None = None
    stops_database: bool = False


def vanishing(host, seconds):
    return Fault(f"{host} vanishes for {seconds} s", seconds, frozenset(links_of(host)))


def loss(host):
    return Fault(f"{host} vanishes for good", _FOR_GOOD_S, frozenset(links_of(host)), destroys=host)


def one_way(sender, receiver, seconds):
    return Fault(f"{sender} cannot send to {receiver} for {seconds} s", seconds, frozenset({(sender, receiver)}))


DATABASE_RESTART = Fault("the database restarts", 5, stops_database=True)
MAIN_FAULTS = [
    vanishing("w1", 20),
    Fault("the head is cut off from the workers for 30 s", 30, frozenset(links_of("head", WORKERS))),
    vanishing("db", 20),
    one_way("w1", "w2", 45),
    Fault("w1 is drained", 0, drains="w1"),
    loss("w2"),
    loss("head"),
    vanishing("db", 120),
    vanishing("head", 120),
    vanishing("w1", 120),
    vanishing("head", 20),
    vanishing("w2", 20),
    one_way("head", "w1", 30),
    one_way("w2", "head", 30),
    one_way("w1", "db", 45),
    one_way("w2", "w1", 30),
    DATABASE_RESTART,
    loss("db"),
    loss("w1"),
    vanishing("w2", 120),
]


def schedule_of(seed):
    """Return (start, fault) pairs: each of the main faults in turn, and a short one that overlaps it by chance."""
    chance = random.Random(seed)
    main = MAIN_FAULTS[seed % len(MAIN_FAULTS)]
    sender, receiver = chance.sample([*WORKERS, "db"], 2)
    others = [one_way(sender, receiver, chance.choice([5, 12, 20]))]
    if not main.stops_database and main.destroys != "db":
        others.append(DATABASE_RESTART)
    return [(0, main), (round(chance.uniform(0, main.seconds / 2)), chance.choice(others))]


@dataclass
class Span:
    began: float
    ended: float = math.inf

    def overlaps(self, start, end):
        return self.began <= end and start <= self.ended

    def covers(self, start, end):
        return self.began <= start and end <= self.ended


@dataclass
class Timeline:
    cuts: list = field(default_factory=list)  # (links, span)
    losses: list = field(default_factory=list)  # (host, span in which its processes may be gone or starting)
    drains: list = field(default_factory=list)  # (node, span in which its replicas are leaving)

    def cut_spans(self, one, other):
        """Return when no connection between the two could work. It takes both directions."""
        return [span for links, span in self.cuts if {(one, other), (other, one)} & links]

    def trouble(self, one, other):
        spans = self.cut_spans(one, other)
        return spans + [span for host, span in self.losses if host in (one, other)]

    def is_sound(self, one, other, start, end):
        return not any(span.overlaps(start, end) for span in self.trouble(one, other))

    def is_cut(self, one, other, start, end):
        return any(span.covers(start, end) for span in self.cut_spans(one, other))

    def is_draining(self, node, start, end):
        return any(host == node and span.overlaps(start, end) for host, span in self.drains)

    @property
    def lost_hosts(self):
        return {host for host, _ in self.losses}


class Runner:
    """This does a schedule to a cluster, and then starts again whatever has ended, as a supervisor would."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._active = {}  # the span of each fault that is under way, by its place in the schedule
        self.timeline = Timeline()

    def run(self, schedule):
        self._faults = [fault for _, fault in schedule]
        steps = []
        for index, (start, fault) in enumerate(schedule):
            steps.append((start, self._begin, index))
            steps.append((start + fault.seconds, self._end, index))

        began_at = time.monotonic()
        try:
            for due, step, index in sorted(steps, key=lambda step: step[0]):
                time.sleep(max(began_at + due - time.monotonic(), 0))
                step(index)
        finally:
            self._cluster.cut(set())
            self._recover()

    def _begin(self, index):
        fault = self._faults[index]
        span = Span(time.monotonic())
        self._active[index] = span
        self.timeline.cuts.append((fault.links, span))
        self._cut()

        if fault.destroys:
            self._lose(fault.destroys, span.began)
            self._cluster[fault.destroys].kill()
        elif fault.seconds > _GIVEN_UP_S:
            cut_from_head = [worker for worker in WORKERS if (worker, "head") in fault.links]
            if cut_from_head == list(WORKERS):  # A head that is alone must not give up everyone else.
                self._lose("head", span.began)
            elif cut_from_head:
                self._lose(*cut_from_head, span.began + _GIVEN_UP_S)
        if fault.stops_database:
            self.timeline.losses.append(("db", span))
            self._cluster.stop_database()
        if fault.drains:
            self._drain(fault.drains)

    def _end(self, index):
        fault = self._faults[index]
        span = self._active.pop(index)
        if fault.stops_database or fault.destroys == "db":
            self._cluster.start_database()
        self._cut()
        span.ended = time.monotonic()

    def _cut(self):
        self._cluster.cut(set().union(*(self._faults[index].links for index in self._active)))

    def _lose(self, host, began):
        self.timeline.losses.append((host, Span(began)))

    def _drain(self, node):
        self.timeline.drains.append((node, Span(time.monotonic())))
        try:
            done = self._cluster.raygate("drain", ADDRESSES[node])
            assert done.returncode == 0, done.stderr
        finally:
            self._lose(node, time.monotonic())
            self._cluster[node].kill()

    def _recover(self):
        for node in NODES:
            if node in self.timeline.lost_hosts or not self._cluster.is_running(node):
                self._cluster.restart_node(node)
        self._cluster.wait_until_whole(timeout=180)
        for _, span in self.timeline.losses + self.timeline.drains:
            span.ended = min(span.ended, time.monotonic())
