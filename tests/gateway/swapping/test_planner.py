"""Who gives way to whom. Every replica here takes 100 s to load, and it is now 10,000 s."""

import math
import random
from dataclasses import replace

import pytest

from gateway.swapping.planner import plan
from gateway.swapping.room import Need, Part, Room
from gateway.swapping.turns import Claim, Holder, Urgency
from tests.support.swapping import Model, Simulation, conversations, taking_turns

NOW = 10_000


def holder(name, gpus=1, node="x", card=None, idle_s=1000, ready_s=5000, **changes):
    """`name` is the pool's, with a digit after it if the pool has several."""
    place = (Part(node, {"GPU": gpus}, card),)
    used_at = NOW - idle_s
    made = Holder(name, name.rstrip("0123456789"), place, "ready", NOW - ready_s, 100, used_at, used_at)
    return replace(made, **changes)


def busy(name, **options):
    return holder(name, idle_s=0, **options)


def claim(name, gpus=1, urgency=Urgency.LIVE, waited_s=0, nodes=1, **options):
    return Claim(name, (Need(({"GPU": gpus},) * nodes),), urgency, NOW - waited_s, **options)


def planned(cards, holders, *claims, floors=None):
    room = Room({node: {"GPU": count} for node, count in zip("xyz", cards, strict=False)})
    for held in holders:
        room.take(held.place)
    return plan(room, holders, list(claims), floors or {}, NOW)


def stopped(*arguments, **options):
    return {held.id for held in planned(*arguments, **options).stops}


def started(decided):
    return [claim.pool for claim, _ in decided.starts]


def test_free_room_is_used_before_anyone_gives_way():
    decided = planned([2], [holder("a")], claim("new"))
    assert started(decided) == ["new"]
    assert decided.stops == []


def test_the_least_recently_used_idle_replica_gives_way():
    holders = [holder("a", idle_s=50), holder("b", idle_s=500, node="y"), busy("c")]
    decided = planned([2, 1], holders, claim("new"))
    assert [held.id for held in decided.stops] == ["b"]
    assert decided.waits_for == {"new": ["b"]}
    assert started(decided) == []


def test_a_pool_keeps_its_floor():
    holders = [holder("a1", idle_s=900), holder("a2", idle_s=800), holder("b", idle_s=50)]
    assert stopped([3], holders, claim("new", 2), floors={"a": 1}) == {"a1", "b"}
    assert planned([3], holders, claim("new", 3), floors={"a": 1}).without_room


def test_a_pools_spare_replica_is_given_up_where_that_helps():
    holders = [holder("a1", idle_s=900), holder("fixed"), holder("a2", node="y"), holder("b", node="y")]
    assert stopped([2, 2], holders, claim("new", 2), floors={"a": 1, "fixed": 1}) == {"a2", "b"}


def test_an_older_replica_is_spared_if_it_is_not_in_the_way():
    holders = [holder("small", 0.25, card="0", idle_s=900), busy("pinned", gpus=0.5, card="0"), holder("whole")]
    assert stopped([2], holders, claim("new")) == {"whole"}


def test_a_whole_card_needs_the_shares_of_one_card():
    ages = {"a": ("0", 900), "b": ("1", 800), "c": ("0", 700), "d": ("1", 600)}
    holders = [holder(name, 0.5, card=card, idle_s=idle_s) for name, (card, idle_s) in ages.items()]
    assert stopped([2], holders, claim("new")) == {"a", "c"}
    assert stopped([2], holders, claim("new", 0.5)) == {"a"}


def test_a_parallel_model_gets_whole_nodes():
    holders = [holder(f"{node}{index}", node=node, idle_s=100 * index + 50) for node in "xyz" for index in range(2)]
    holders[0] = busy("x0")
    assert stopped([2, 2, 2], holders, claim("new", 2, nodes=2)) == {"y0", "y1", "z0", "z1"}


def test_two_small_models_share_the_room_of_one_that_leaves():
    holders = [holder("large", idle_s=900), holder("other", idle_s=500)]
    assert stopped([2], holders, claim("a", 0.5), claim("b", 0.5)) == {"large"}


def test_room_that_is_being_cleared_is_not_cleared_twice_or_taken_by_a_later_claim():
    holders = [holder("a", state="stopping"), holder("b")]
    assert stopped([2], holders, claim("new")) == {"a"}
    decided = planned([2], holders[:1], claim("large", 2, waited_s=5), claim("small"))
    assert started(decided) == []
    assert decided.waits_for == {"large": ["a"], "small": ["large"]}


def test_a_model_that_has_loaded_stays_in_proportion_to_its_load_time():
    assert stopped([1], [holder("a", ready_s=40, idle_s=39)], claim("new", waited_s=900)) == set()
    assert stopped([1], [holder("a", ready_s=40, idle_s=39, load_s=50)], claim("new")) == {"a"}


@pytest.mark.parametrize(
    ("ready_s", "waited_s", "gives_way"),
    [(290, 200, False), (310, 200, True), (5000, 90, False), (5000, 110, True), (60, 250, True), (40, 900, False)],
)
def test_a_busy_model_has_a_turn(ready_s, waited_s, gives_way):
    assert bool(stopped([1], [busy("a", ready_s=ready_s)], claim("new", waited_s=waited_s))) == gives_way


def test_idle_replicas_stay_until_the_whole_room_can_be_had_and_nobody_else_takes_theirs():
    decided = planned([3], [busy("a"), holder("b")], claim("large", 3, waited_s=5), claim("small"))
    assert decided.stops == []
    assert started(decided) == []


def test_a_start_is_never_cut_short_while_it_is_wanted():
    assert stopped([1], [busy("a", state="starting")], claim("new", waited_s=900)) == set()
    assert stopped([1], [holder("a", state="starting")], claim("new")) == {"a"}


@pytest.mark.parametrize("urgency", [Urgency.BATCH, Urgency.GROWTH])
def test_only_a_client_pushes_out_a_model_with_live_requests(urgency):
    patient = claim("new", urgency=urgency, waited_s=9000)
    assert stopped([1], [busy("a")], patient) == set()
    assert stopped([1], [holder("a", idle_s=60)], patient) == set()
    assert stopped([1], [busy("a", state="stopping")], patient) == set()
    assert stopped([1], [holder("a")], patient) == {"a"}


def test_a_batch_gives_way_to_a_client_at_once_and_to_another_batch_after_a_long_turn():
    batch_only = [busy("a", live_at=-math.inf)]
    assert stopped([1], batch_only, claim("new")) == {"a"}
    assert stopped([1], batch_only, claim("new", urgency=Urgency.BATCH, waited_s=900)) == set()
    assert stopped([1], batch_only, claim("new", urgency=Urgency.BATCH, waited_s=1100)) == {"a"}


def test_a_client_goes_before_a_batch_that_has_waited_longer():
    assert started(planned([1], [], claim("batch", urgency=Urgency.BATCH, waited_s=99), claim("live"))) == ["live"]


def test_a_node_is_asked_for_in_place_of_a_busy_model_but_not_of_an_idle_one():
    hopeful = claim("new", waited_s=200, may_get_node=True)
    decided = planned([1], [busy("a")], hopeful)
    assert decided.stops == []
    assert decided.asks_for_node == [hopeful]
    assert stopped([1], [holder("a")], hopeful) == {"a"}


class CheckedSimulation(Simulation):
    def start(self, name, place):
        super().start(name, place)
        for node, resources in self._nodes.items():
            parts = [part for replica in self.replicas for part in replica.place if part.node == node]
            shared = {part.card for part in parts if part.card}
            for card in shared:
                assert sum(part.resources["GPU"] for part in parts if part.card == card) <= 1
            assert len(shared) + sum(part.resources["GPU"] for part in parts if not part.card) <= resources["GPU"]

    def stop(self, replica, finishing_s):
        if replica.state == "ready":
            assert self.now - replica.since >= replica.model.load_s / 2
        super().stop(replica, finishing_s)

    def _advance(self, replica):
        oldest = min((queue[0].queued_at for queue in self.queues.values() if queue), default=self.now)
        # Each model that is ahead may have a load, a turn, time to finish and an exit.
        assert self.now - oldest < len(self.models) * (5 * 10 + 3)
        super()._advance(replica)


@pytest.mark.parametrize("seed", range(8))
def test_no_card_is_overfilled_and_nobody_starves(seed):
    rng = random.Random(seed)
    cards = [4, *rng.choices([1, 2, 4], k=rng.randint(0, 1))]
    sizes = [0.25, 0.5, 0.75, 1, 1, 2]
    models = [Model(f"m{index}", rng.uniform(3, 10), rng.choice(sizes)) for index in range(7)]
    models.append(Model("largest", 10, 4))
    arrivals = conversations(models, rng, hours=0.15, per_hour=900, turns=3, skew=0.7)
    requests = sum(1 + len(request.later) for _, request in arrivals)

    simulation = CheckedSimulation(models, cards, arrivals).run(taking_turns)
    assert len(simulation.waits) == requests
    assert simulation.loads > len(models)
