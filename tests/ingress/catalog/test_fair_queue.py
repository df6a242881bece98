import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.cluster.replica_status import Replicas
from deployments.ingress.catalog.fair_queue import FairQueue
from gateway import GatewayError


def new_queue(max_queued=-1):
    """It has six places."""
    counts = {"m": Replicas(1, True, max_ongoing=8, max_queued=max_queued), "ingress": Replicas(1, True)}
    return FairQueue("m", 4, SimpleNamespace(last=counts, read=lambda: asyncio.sleep(0)))


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@given(st.lists(st.sampled_from("aaaabbc") | st.integers(0, 30), max_size=60))
def test_no_place_is_idle_no_key_under_its_share_waits_and_none_leaks(steps):
    async def play():
        fair_queue, tasks, inside = new_queue(), [], Counter()

        async def request(key):
            async with fair_queue.turn(key):
                inside[key] += 1
                try:
                    await asyncio.Event().wait()
                finally:
                    inside[key] -= 1

        for step in steps:
            if isinstance(step, str):
                tasks.append(asyncio.create_task(request(step), name=step))
            elif tasks:
                tasks.pop(step % len(tasks)).cancel()
            await settle()
            asking = Counter(task.get_name() for task in tasks)
            assert (inside.total() >= min(len(tasks), 6), len(fair_queue)) == (True, len(tasks))
            assert all(inside[key] >= min(count, 6 / len(asking)) for key, count in asking.items())

    asyncio.run(play())


@pytest.mark.parametrize(("limit", "places"), [(2048, 384), (1000, 750), (100, 100)])
def test_places_follow_the_engines_own_slots_unless_the_file_sets_the_limit(limit, places):
    async def play():
        counts = {"m": Replicas(1, True, max_ongoing=limit), "ingress": Replicas(1, True)}
        fair_queue = FairQueue("m", 1024, SimpleNamespace(last=counts, read=lambda: asyncio.sleep(0)))
        fair_queue.slots = 256
        turns = [fair_queue.turn("flood") for _ in range(800)]
        flood = [asyncio.create_task(turn.__aenter__()) for turn in turns]
        await settle()
        assert sum(task.done() for task in flood) == places

    asyncio.run(play())


def test_a_flood_fills_only_its_own_queue_and_goes_behind_in_the_engine():
    async def play():
        fair_queue = new_queue(max_queued=2)
        turns = [fair_queue.turn("flood") for _ in range(8)]
        flood = [asyncio.create_task(turn.__aenter__()) for turn in turns]
        await settle()
        with pytest.raises(GatewayError, match="overloaded"):
            await fair_queue.turn("flood").__aenter__()
        async with fair_queue.turn("other") as priority:
            assert ([task.done() for task in flood], priority < flood[1].result()) == ([True] * 6 + [False] * 2, True)

    asyncio.run(play())


@pytest.mark.parametrize("keys_of_large_team", [1, 2, 50])
def test_more_keys_buy_a_team_no_more_turns_and_its_keys_share_those(keys_of_large_team):
    async def play():
        fair_queue = new_queue()
        served = []

        async def keep_asking(name):
            while len(served) < 1200:
                async with fair_queue.turn(name):
                    served.append(name)
                    await settle()

        large = [f"team:large k{number % keys_of_large_team}" for number in range(50)]
        await asyncio.gather(*map(keep_asking, [*large, "team:large light", *["team:small a"] * 10]))
        assert len(fair_queue) == 0
        return Counter(served[:1200])

    turns = asyncio.run(play())

    assert 560 < turns["team:small a"] < 640
    assert turns["team:large light"] >= 400 / (keys_of_large_team + 2)
