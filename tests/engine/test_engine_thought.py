"""A reply is the same whether the engine or the replica ends its thought. Each token here is one character."""

import asyncio
import random

import pytest

from deployments.engine.engine_thought import EngineThought, ThoughtMarkers
from deployments.engine.thinking_budget import BudgetedThought
from gateway.conversation import ThinkingBudget
from gateway.events import EngineChunk, TokenScore

LENGTH = 30


def ids(text):
    return list(text.encode())


def decode(token_ids):
    return bytes(token_ids).decode()


class Engine:
    """Its model's next token depends only on the text so far. `!` begins a tool call, which also ends a thought."""

    def __init__(self, seed, prompt, markers, letters):
        self._seed = seed
        self._prompt = prompt
        self._markers = markers
        self._letters = letters
        self.budget = None
        self.runs = 0

    def _next(self, made):
        thought_length = self._markers.open_for(self._prompt + made)
        if self.budget is not None and thought_length is not None and thought_length >= self.budget:
            return self._markers.end[0]
        if not made and not self._prompt.count(ord("<")):
            return ord("<")
        return ord(random.Random(f"{self._seed}{made}").choice(self._letters))

    async def go_on(self, made, deliver):
        self.runs += 1
        sizes = random.Random(self._seed)
        made = list(made)
        while len(made) < LENGTH:
            await asyncio.sleep(0)
            start = len(made)
            for _ in range(min(sizes.randint(1, 4), LENGTH - start)):
                made.append(self._next(made))
            chunk = EngineChunk(made[start:], logprobs=[TokenScore(-1.0) for _ in made[start:]])
            if len(made) == LENGTH:
                chunk.finish_reason = "length"
            deliver(chunk)


async def reply(seed, prompt, budget, letters, in_engine):
    """Return its text, its logprobs, its finish reasons and the number of the engine's runs."""
    markers = ThoughtMarkers(ids("<"), ids(">"))
    engine = Engine(seed, ids(prompt), markers, letters)
    chunks = []
    made = []
    if in_engine:
        engine.budget = markers.engine_budget(budget, ids(prompt))
        assert engine.budget is not None
        made = await EngineThought(budget, markers, ids(prompt), [], decode).run(engine.go_on, chunks.append, 0, True)
        engine.budget = None
    if made is not None:
        await BudgetedThought(budget, made, decode).run(engine.go_on, chunks.append, 0, True)

    text = "".join(decode(chunk.token_ids) for chunk in chunks)
    logprobs = [score.logprob for chunk in chunks for score in chunk.logprobs]
    return text, logprobs, [chunk.finish_reason for chunk in chunks if chunk.finish_reason], engine.runs


@pytest.mark.parametrize(("prompt", "start"), [("<a>b", "<"), ("a<b", ""), ("a", "<")])
@pytest.mark.parametrize("closing", [">", ">ab"])
def test_the_reply_is_the_same(prompt, start, closing):
    async def compare(seed):
        budget = ThinkingBudget(seed % 12 + 1, start, [">", "!"], ids(closing))
        letters = "ab" * 6 + "<>!"
        by_engine = await reply(seed, prompt, budget, letters, in_engine=True)
        by_replica = await reply(seed, prompt, budget, letters, in_engine=False)
        assert by_engine[:3] == by_replica[:3]

    async def compare_all():
        for seed in range(100):
            await compare(seed)

    asyncio.run(compare_all())


@pytest.mark.parametrize(("prompt", "start"), [("a<b", ""), ("a", "<")])
def test_a_plain_thought_takes_one_run_of_the_engine(prompt, start):
    text, _, _, runs = asyncio.run(reply(0, prompt, ThinkingBudget(9, start, [">"], ids(">")), "ab", in_engine=True))
    assert text.index(">") == 9
    assert runs == 1


def test_the_engine_is_not_asked_if_the_users_own_text_leaves_a_thought_open():
    budget = ThinkingBudget(9, "<", [">"], ids(">"))
    assert ThoughtMarkers(ids("<"), ids(">")).engine_budget(budget, ids("What does < mean?")) is None
