"""Sequences are held in vLLM's real scheduler, and spare capacity decides which."""

import asyncio
import random

import pytest

from deployments.engine import spare_capacity
from deployments.engine.spare_capacity import SpareCapacity
from deployments.engine.vllm_holding import HoldingScheduler, rereads_replies
from gateway.events import EngineChunk
from tests.support.made_up import MadeUpModel
from tests.support.vllm_steps import Steps, engine_config

PROMPT = [300, 400, 500]
WANTED = list(range(600, 620))


@pytest.fixture(autouse=True)
def cpu_platform(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MadeUpModel(tmp_path_factory.mktemp("model"))


def steps_of(model, **settings):
    steps = Steps(engine_config(model.source, **settings), model.tokenizer.eos_token_id)
    return steps, HoldingScheduler(steps.scheduler)


def tokens_in_a_step(steps):
    """Run a step, and return how many tokens it has read of each request that took part."""
    before = {id: request.num_computed_tokens for id, request in steps.scheduler.requests.items()}
    steps.step()
    read = {id: request.num_computed_tokens - before[id] for id, request in steps.scheduler.requests.items()}
    return {id: count for id, count in read.items() if count}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_held_sequence_sits_out_and_goes_on_with_nothing_read_again(model, is_async):
    steps, holding = steps_of(model, async_scheduling=is_async)
    held = steps.add(PROMPT, WANTED)
    steps.add(PROMPT, WANTED)
    steps.step()

    holding.hold({"0": True})
    for _ in range(5):
        assert tokens_in_a_step(steps) == {"1": 1}
    assert not holding.lacks_room

    holding.hold({"0": False})
    assert tokens_in_a_step(steps) == {"0": 1, "1": 1}
    steps.run()
    assert held.token_ids == WANTED


@pytest.mark.parametrize(
    ("settings", "count", "lacks_room"),
    [
        ({"max_num_seqs": 2}, 2, True),
        ({"max_num_seqs": 64, "max_num_batched_tokens": 1 << 15}, 40, True),  # They overfill the cache.
        ({"max_num_seqs": 64, "max_num_batched_tokens": 512}, 4, False),  # They only wait for the next step.
    ],
)
def test_room_is_lacking_only_if_a_slot_or_the_cache_is(model, settings, count, lacks_room):
    steps, holding = steps_of(model, **settings)
    steps.add(PROMPT, WANTED)
    steps.step()
    holding.hold({"0": True})
    for _ in range(count):
        steps.add([300] * 480, WANTED)
    steps.step()
    assert holding.lacks_room == lacks_room


def test_only_a_model_whose_cache_cannot_give_a_reply_back_needs_it(model, tmp_path):
    sliding = MadeUpModel(tmp_path, kind="mistral", sliding_window=64)
    assert rereads_replies(engine_config(sliding.source, enable_prefix_caching=True))
    assert rereads_replies(engine_config(model.source, enable_prefix_caching=False))
    assert not rereads_replies(engine_config(model.source, enable_prefix_caching=True))


class Line:
    """This is a batch's line in an engine that can hold it. It runs until it is told to end."""

    def __init__(self, spare):
        self.runs = 0
        self.state = "outside"
        self.may_end = asyncio.Event()
        self.task = asyncio.create_task(self._run(spare))

    async def _run(self, spare):
        with spare.call(is_batch=True):
            await spare.generate(self._go_on, [], lambda _: None, hold=self._hold)

    async def _go_on(self, made, deliver):
        self.runs += 1
        self.state = "running"
        try:
            await self.may_end.wait()
            deliver(EngineChunk([1], finish_reason="stop"))
        finally:
            self.state = "outside"

    def _hold(self, is_held):
        self.state = "held" if is_held else "running"
        return True


class Batch:
    def __init__(self, lines):
        self.fits_beside_live = lines
        self.spare = SpareCapacity(64, self._lacks_room)
        self.lines = [Line(self.spare) for _ in range(lines)]

    async def _lacks_room(self):
        return self.count("held") > self.fits_beside_live

    def count(self, state):
        return sum(line.state == state for line in self.lines)


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr(spare_capacity, "QUIET_S", 0)
    monkeypatch.setattr(spare_capacity, "_ROOM_CHECK_PERIOD_S", 0)


def test_a_live_request_costs_a_full_batch_only_the_slots_that_it_needs(no_waits):
    async def play():
        batch = Batch(64)
        await settle()
        with batch.spare.call(is_batch=False):
            await settle()
            assert batch.count("running") == 2
            assert batch.count("held") == 60
        await settle()
        assert batch.count("running") == 64
        assert [line.runs for line in batch.lines] == [1] * 62 + [2] * 2

    asyncio.run(play())


def test_held_lines_leave_until_a_live_request_has_room_and_all_leave_in_time(no_waits, monkeypatch):
    async def play():
        batch = Batch(40)
        batch.fits_beside_live = 20
        await settle()
        with batch.spare.call(is_batch=False):
            await settle()
            assert 0 < batch.count("held") <= 20
            monkeypatch.setattr(spare_capacity, "_LONGEST_HOLD_S", 0)
            await settle()
            assert batch.count("held") == 0
            assert batch.count("running") == 2

    asyncio.run(play())


@pytest.mark.parametrize("seed", range(10))
def test_every_line_ends_whatever_comes_between(no_waits, seed):
    async def play():
        chance = random.Random(seed)
        batch = Batch(70)
        for _ in range(10):
            batch.fits_beside_live = chance.randrange(64)
            with batch.spare.call(is_batch=False):
                chance.choice(batch.lines).may_end.set()
                chance.choice(batch.lines).task.cancel()
                await settle()
                assert batch.count("running") == 2
                assert batch.count("held") == batch.spare.held
            await settle()
            assert batch.count("held") == 0

        for line in batch.lines:
            line.may_end.set()
        await settle()
        assert all(line.task.done() for line in batch.lines)

    asyncio.run(play())
