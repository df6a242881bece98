"""An engine starts the sequence of the least priority whenever it has room, however little that is."""

import random
from collections import Counter

import pytest

from gateway.routing.fair_order import FairOrder


class Engine:
    def __init__(self, room):
        self.order = FairOrder()
        self.room = room
        self.waiting = []
        self.running = []

    def add(self, key, count=1):
        places = [self.order.enter(key) for _ in range(count)]
        self.waiting += places
        self._fill()
        return places

    def end(self, place):
        (self.running if place in self.running else self.waiting).remove(place)
        self.order.leave(place)
        self._fill()

    def _fill(self):
        while self.waiting and len(self.running) < self.room:
            place = min(self.waiting, key=lambda place: place.priority)
            self.waiting.remove(place)
            self.running.append(place)
            self.order.start(place)


@pytest.mark.parametrize("room", [2, 50, 1024])
@pytest.mark.parametrize("ended", [0, 300])
def test_another_key_goes_next_however_few_sequences_fill_the_engine(room, ended):
    engine = Engine(room)
    engine.add("flood", 1536)
    for _ in range(ended):
        engine.end(engine.running[0])

    (other,) = engine.add("other")
    engine.end(engine.running[0])
    assert other in engine.running


def test_two_floods_come_to_share_the_engine_equally():
    engine = Engine(50)
    engine.add("first", 500)
    engine.add("second", 500)
    for _ in range(150):
        engine.end(engine.running[0])
    assert Counter(place.key for place in engine.running) == {"first": 25, "second": 25}


def test_a_flood_does_not_wait_for_ever_behind_keys_with_one_request_each():
    engine = Engine(4)
    last = engine.add("flood", 20)[-1]
    for number in range(200):
        engine.add(f"key {number}")
        engine.end(engine.running[0])
    assert last not in engine.waiting


def test_a_preempted_sequence_is_not_passed_once_its_keys_others_have_ended():
    engine = Engine(3)
    *others, preempted = engine.add("agent", 3)
    for place in others:
        engine.end(place)
    assert engine.order.enter("newcomer").priority >= preempted.priority


@pytest.mark.parametrize("seed", range(20))
def test_a_keys_own_sequences_stay_in_order_and_nothing_leaks(seed):
    chance = random.Random(seed)
    engine = Engine(chance.randint(1, 6))
    for _ in range(200):
        places = engine.running + engine.waiting
        if places and chance.random() < 0.6:
            engine.end(chance.choice(places))
        else:
            engine.add(chance.choice("aab"), chance.randint(1, 3))

        for key in "ab":
            priorities = [place.priority for place in engine.waiting if place.key == key]
            assert priorities == sorted(set(priorities))
            assert 0 not in priorities

    while engine.running:
        engine.end(engine.running[0])
    assert len(engine.order) == 0
