"""A `FairQueue` shares a full model equally among *parties*, and each party's part among its keys.

A party is a team, or a key that has none.

Serve's queue is first come, first served. So a key's surplus waits here, which leaves Serve room for another key's
request. In the engine's own queue, a priority then puts that request first.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from deployments.cluster.replica_status import ReplicaStatus
from deployments.engine.settings import PLACES_PER_SLOT
from deployments.util.tasks import supervise
from gateway.access.keys import Key
from gateway.config.models import INGRESS
from gateway.errors import GatewayError, overloaded

_FILLED_SHARE = 0.75  # of Serve's places
# A party that holds every place goes behind the requests that come in this much time. So none waits for ever.
_HANDICAP_S = 120
_RECOUNT_S = 0.5


def name_in_queue(key: Key) -> str:
    return f"{key.party} {key.id}"


def party_of(name: str) -> str:
    return name.partition(" ")[0]


class FairQueue:
    def __init__(self, model: str, slots: int, replicas: ReplicaStatus) -> None:
        self._model = model
        self.slots = slots  # of a replica: the most that it can have, until its engine has said
        self._built_limit = PLACES_PER_SLOT * slots
        self._replicas = replicas
        self._inside: Counter[str] = Counter()  # by party
        self._inside_by_key: Counter[str] = Counter()
        self._waiting: dict[str, dict[str, deque[asyncio.Future[int]]]] = {}  # by party and key
        self._recounting: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        waiting = [len(queue) for queues in self._waiting.values() for queue in queues.values()]
        return self._inside.total() + sum(waiting)

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[int]:
        """Wait for the key's turn, and give the engine's priority, in which less is sooner."""
        max_queued = self._replicas.last[self._model].max_queued  # negative if there is no limit
        party = party_of(key)
        if 0 <= max_queued <= len(self._waiting.get(party, {}).get(key, ())):
            raise overloaded()
        place: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(party, {}).setdefault(key, deque()).append(place)
        try:
            self._admit()
            if not place.done() and self._recounting is None:
                self._recounting = supervise(self._recount(), "the count of a model's places")
            yield await asyncio.shield(place)
        finally:
            if place.done():
                self._inside -= Counter([party])
                self._inside_by_key -= Counter([key])
            else:
                self._leave_queue(key, place)
            self._admit()

    def _admit(self) -> None:
        places = self._places()
        while self._waiting:
            party = min(self._waiting, key=self._inside.__getitem__)
            share = places / len(self._inside.keys() | self._waiting.keys())
            if self._inside.total() >= places and self._inside[party] >= share:
                return
            key = min(self._waiting[party], key=self._inside_by_key.__getitem__)
            place = self._waiting[party][key][0]
            self._leave_queue(key, place)
            handicap_s = _HANDICAP_S * self._inside[party] / places
            place.set_result(int(1000 * (time.time() + handicap_s)))
            self._inside[party] += 1
            self._inside_by_key[key] += 1

    def _leave_queue(self, key: str, place: asyncio.Future[int]) -> None:
        party = party_of(key)
        queues = self._waiting.pop(party)
        queue = queues.pop(key)
        queue.remove(place)
        # Both go back last, so that ties go round.
        if queue:
            queues[key] = queue
        if queues:
            self._waiting[party] = queues

    def _places(self) -> int:
        """Return this ingress replica's part of the model's places."""
        model = self._replicas.last[self._model]
        ingresses = max(self._replicas.last[INGRESS].ready, 1)
        most = model.max_ongoing or self.slots
        if most == self._built_limit:  # which allows for a larger card than the engine may have got
            most = PLACES_PER_SLOT * self.slots
        running_at_once = min(most, self.slots)
        places_of_replica = max(running_at_once, _FILLED_SHARE * most)
        return math.ceil(places_of_replica * max(model.ready, 1) / ingresses)

    async def _recount(self) -> None:
        while self._waiting:
            with suppress(GatewayError):
                await self._replicas.read()
            self._admit()
            await asyncio.sleep(_RECOUNT_S)
        self._recounting = None
