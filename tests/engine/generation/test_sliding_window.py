"""A replica's whole generation runs on real vLLM here, with a model whose cache cannot give a reply back."""

import asyncio
import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from deployments.engine import spare_capacity
from deployments.engine.generation import Generation
from deployments.engine.runner import Runner
from deployments.engine.settings import EnginePlan
from deployments.engine.vllm_arguments import engine_args
from deployments.engine.vllm_engine import Engine
from deployments.engine.vllm_start import start_llm
from deployments.link.messages import BATCH_PRIORITY, Job
from gateway.config.models import ModelSpec
from gateway.conversation import Constraint, Sampling, ThinkingBudget
from gateway.events import EngineChunk
from gateway.routing.prefix_hashes import NO_PREFIX
from tests.support.made_up import TOLERANCE, MadeUpModel
from tests.support.one_gpu import with_share

PROMPT = [300, 400, 500]
# A block has 128 tokens, and one is vLLM's own. So twelve short sequences fill the cache, and there are 64 slots.
ENGINE = {"max_model_len": 512, "max_num_seqs": 64, "block_size": 128, "num_gpu_blocks_override": 13}


class Replica:
    def __init__(self, spec, llm, loop):
        self.run = loop.run
        self.engine = Engine(llm)
        self.replies = []
        self.prompts_read = []
        self._has_news = asyncio.Event()
        link = SimpleNamespace(send=self._receive, sequences={}, is_open=True)

        async def to(adapter):
            return link

        watchdog = SimpleNamespace(exit_if_engine_is_dead=lambda: None)
        self.runner = Runner(spec, self.engine, SimpleNamespace(to=to), watchdog, None)
        generate = llm.generate

        def note_and_generate(engine_input, *arguments, **named):
            self.prompts_read.append(engine_input["prompt_token_ids"])
            return generate(engine_input, *arguments, **named)

        llm.generate = note_and_generate

    def _receive(self, entry):
        if entry.chunk:
            self.replies[entry.stream] += entry.chunk.token_ids
            self._has_news.set()

    async def until(self, check):
        async with asyncio.timeout(60):
            while not check():
                self._has_news.clear()
                await self._has_news.wait()

    def start(self, prompt, tokens, constraint=None, **fields):
        """Return the job's task, and the list that its reply's tokens go to."""
        sampling = Sampling(max_tokens=tokens, temperature=0)
        job = Job(None, len(self.replies), 0, [prompt], "prompt", 1, sampling, constraint, None, **fields)
        self.replies.append([])
        return asyncio.create_task(Generation(self.runner, job, NO_PREFIX, None).run()), self.replies[-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MadeUpModel(tmp_path_factory.mktemp("sliding"), kind="mistral", sliding_window=64)


@pytest.fixture(scope="module")
def started(model):
    settings = ENGINE | {"reasoning_parser": "qwen3", "kv_cache_memory_bytes": 1 << 26}
    spec = ModelSpec(**with_share({"name": "m", "source": model.source, "engine": settings}))
    plan = EnginePlan(spec, spec.device)

    async def start():
        return start_llm(engine_args(model.source, plan.settings), plan.device)

    with asyncio.Runner() as loop:
        with patch.dict(os.environ, plan.environment()):
            llm = loop.run(start())
        yield Replica(spec, llm, loop)
        llm.shutdown()


@pytest.fixture
def replica(started, monkeypatch):
    monkeypatch.setattr(spare_capacity, "QUIET_S", 0)
    started.prompts_read.clear()
    return started


def test_the_engine_ends_a_thought_where_the_replica_would_and_reads_nothing_again(replica, model, monkeypatch):
    closing = model.tokenizer.encode("</think>")
    prompt = model.tokenizer.encode("Go<think>\n")

    async def think():
        task, reply = replica.start(prompt, 40, thinking_budget=ThinkingBudget(20, "", ["</think>"], closing))
        await task
        return reply

    by_engine = replica.run(think())
    assert by_engine[20:21] == closing
    assert replica.prompts_read == [prompt]

    monkeypatch.setattr(replica.engine, "thought_markers", None)
    assert replica.run(think()) == by_engine
    assert replica.prompts_read[-1] == prompt + by_engine[:21]


def test_the_engine_forces_no_token_on_a_grammar_that_may_have_begun(replica, model, monkeypatch):
    budget = ThinkingBudget(20, "", ["</think>"], model.tokenizer.encode("</think>"))
    engine_budgets = []

    async def generate(request, deliver, on_first):
        engine_budgets.append(request.settings.get("thinking_token_budget"))
        deliver(EngineChunk([], 0, "stop"))

    async def think(**fields):
        task, _ = replica.start(model.tokenizer.encode("Go<think>\n"), 40, thinking_budget=budget, **fields)
        await task

    monkeypatch.setattr(replica.engine, "generate", generate)
    replica.run(think())
    replica.run(think(constraint=Constraint("regex", "a+"), reasoning_switches={}))
    assert engine_budgets[0] is not None
    assert engine_budgets[1:] == [None]


@pytest.mark.parametrize(("lines", "has_room"), [(8, True), (12, False)])
def test_a_batch_stays_in_the_engine_unless_a_live_request_needs_its_room(replica, model, lines, has_room):
    async def play():
        batch = [replica.start([300 + number, *PROMPT], 120, priority=BATCH_PRIORITY) for number in range(lines)]
        await replica.until(lambda: all(reply for _, reply in batch))

        live_task, live_reply = replica.start(PROMPT, 30)
        await replica.until(lambda: len(live_reply) >= 5)
        lengths_early = [len(reply) for _, reply in batch[2:]]
        await replica.until(lambda: len(live_reply) >= 20)
        assert [len(reply) for _, reply in batch[2:]] == lengths_early
        assert not batch[0][0].done()

        await asyncio.gather(live_task, *(task for task, _ in batch))
        return [reply for _, reply in batch]

    for number, reply in enumerate(replica.run(play())):
        assert len(reply) == 120
        assert model.shortfall([300 + number, *PROMPT], reply) < TOLERANCE

    read_again = len(replica.prompts_read) - lines - 1
    assert (read_again == 0) == has_room
    assert read_again < lines - 2


def test_another_key_passes_a_flood_that_fills_the_cache_with_few_of_the_slots(replica):
    async def play():
        flood = [replica.start([300 + number, *PROMPT], 60, key="flood", priority=1) for number in range(48)]
        await replica.until(lambda: flood[11][1])
        # The ingress gives it the later priority, since by its count of slots the model is far from full.
        task, _ = replica.start(PROMPT, 1, key="other", priority=2)
        await task
        begun = sum(bool(reply) for _, reply in flood)
        await asyncio.gather(*(task for task, _ in flood))
        return begun

    assert replica.run(play()) <= 24
    assert len(replica.runner.fair_order) == 0
