"""A simulation of models that take turns on a few cards, under raygate's planner or under first-come eviction.

A loaded model runs any number of requests at once, so every wait is for a load or for a turn.
"""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, field

from gateway.swapping.planner import plan
from gateway.swapping.room import Need, Room
from gateway.swapping.turns import Claim, Holder, Urgency

STEP_S = 0.5
_EXIT_S = 2


@dataclass(frozen=True)
class Model:
    name: str
    load_s: float
    gpus: float = 1

    @property
    def need(self):
        return Need(({"GPU": self.gpus},))


@dataclass
class Request:
    """When it has ended, its client thinks for the first of `later` and sends the next one."""

    model: str
    left_s: float
    later: list = field(default_factory=list)  # of (pause, duration)
    queued_at: float = 0
    waited_s: float = 0


@dataclass
class Replica:
    id: str
    model: Model
    place: tuple
    since: float
    state: str = "starting"
    used_at: float = -math.inf
    pauses_at: float = math.inf
    exits_at: float = math.inf
    running: list = field(default_factory=list)


def conversations(models, rng, hours, per_hour, turns, skew=1.0):
    """Each conversation picks a model by Zipf's law. A reply takes about 8 s, and a pause about 5."""
    weights = [1 / (rank + 1) ** skew for rank in range(len(models))]
    arrivals = []
    now = rng.expovariate(per_hour / 3600)
    while now < hours * 3600:
        (model,) = rng.choices(models, weights)
        later = [(rng.lognormvariate(1.1, 1), _duration(rng)) for _ in range(rng.randint(1, 2 * turns - 1) - 1)]
        arrivals.append((now, Request(model.name, _duration(rng), later)))
        now += rng.expovariate(per_hour / 3600)
    return arrivals


def _duration(rng):
    return min(rng.lognormvariate(1.6, 1), 180)


def mixed_models(count, seed=0):
    """A GPU engine takes from half a minute to two minutes to start."""
    rng = random.Random(seed)
    return [Model(f"model-{index}", rng.uniform(30, 120)) for index in range(count)]


class Simulation:
    def __init__(self, models, cards_by_node, arrivals):
        self.models = {model.name: model for model in models}
        self.now = 0.0
        self.replicas = []
        self.waits = []
        self.loads = 0
        self.queues = {name: [] for name in self.models}
        self._nodes = {str(index): {"GPU": cards} for index, cards in enumerate(cards_by_node)}
        self._ids = itertools.count()
        self._arrivals = [(at, next(self._ids), request) for at, request in arrivals]
        heapq.heapify(self._arrivals)

    def run(self, policy):
        while self._arrivals or any(self.queues.values()) or any(replica.running for replica in self.replicas):
            self.now += STEP_S
            while self._arrivals and self._arrivals[0][0] <= self.now:
                self._enqueue(heapq.heappop(self._arrivals)[2])
            for replica in list(self.replicas):
                self._advance(replica)
            if self.unloaded():
                policy(self)
        return self

    def unloaded(self):
        """The models that have requests and no replica, in the order of their oldest requests."""
        staying = {replica.model.name for replica in self.replicas if replica.state != "stopping"}
        waiting = [name for name, queue in self.queues.items() if queue and name not in staying]
        return sorted(waiting, key=lambda name: self.queues[name][0].queued_at)

    def room(self):
        room = Room(self._nodes)
        for replica in self.replicas:
            room.take(replica.place)
        return room

    def start(self, name, place):
        self.loads += 1
        self.replicas.append(Replica(str(next(self._ids)), self.models[name], place, self.now))

    def stop(self, replica, finishing_s=math.inf):
        replica.state = "stopping"
        replica.pauses_at = min(replica.pauses_at, self.now + finishing_s)

    def _enqueue(self, request):
        request.queued_at = self.now
        self.queues[request.model].append(request)

    def _advance(self, replica):
        queue = self.queues[replica.model.name]
        if replica.state == "starting" and self.now >= replica.since + replica.model.load_s:
            replica.state = "ready"
            replica.since = self.now
        if replica.state == "ready":
            for request in queue:
                request.waited_s += self.now - request.queued_at
            replica.running += queue
            queue.clear()
        if replica.running or (queue and replica.state == "starting"):
            replica.used_at = self.now

        for request in list(replica.running):
            request.left_s -= STEP_S
            if request.left_s <= 0:
                replica.running.remove(request)
                self._end(request)
            elif self.now >= replica.pauses_at:
                replica.running.remove(request)
                self._enqueue(request)

        if replica.state == "stopping" and not replica.running:
            replica.exits_at = min(replica.exits_at, self.now + _EXIT_S)
            if self.now >= replica.exits_at:
                self.replicas.remove(replica)

    def _end(self, request):
        self.waits.append(request.waited_s)
        if request.later:
            (pause_s, duration_s), *later = request.later
            following = Request(request.model, duration_s, later)
            heapq.heappush(self._arrivals, (self.now + pause_s, next(self._ids), following))


def taking_turns(simulation):
    """This is raygate's planner."""
    claims = []
    for name in simulation.unloaded():
        since = simulation.queues[name][0].queued_at
        claims.append(Claim(name, (simulation.models[name].need,), Urgency.LIVE, since))
    replicas = {replica.id: replica for replica in simulation.replicas}
    holders = [_holder_of(replica) for replica in simulation.replicas]

    decided = plan(simulation.room(), holders, claims, {}, simulation.now)
    for holder in decided.stops:
        simulation.stop(replicas[holder.id], holder.finishing_s)
    for claim, place in decided.starts:
        simulation.start(claim.pool, place)


def _holder_of(replica):
    model = replica.model
    used_at = replica.used_at
    return Holder(replica.id, model.name, replica.place, replica.state, replica.since, model.load_s, used_at, used_at)


def first_come(simulation):
    """Each waiting model, in order, evicts the least recently used one at once. That one's open requests finish.

    It is for models of one size.
    """
    leaving = sum(replica.state == "stopping" for replica in simulation.replicas)
    for name in simulation.unloaded():
        place = simulation.room().find(simulation.models[name].need)
        loaded = [replica for replica in simulation.replicas if replica.state == "ready"]
        if place:
            simulation.start(name, place)
        elif leaving:
            leaving -= 1
        elif loaded:
            simulation.stop(min(loaded, key=lambda replica: (replica.used_at, len(replica.running))))
