"""Agents' multi-turn conversations, and a replica's bounded prefix cache. One character stands for one token."""

import contextlib
import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from cachetools import LRUCache

from gateway.conversation import Conversation, Delivery, Dialogue, Message, Sampling
from gateway.routing.affinity import Affinity, LoadReporter
from gateway.routing.prefix_hashes import prefix_hashes_of

REPLICAS, INGRESSES, AGENTS = 8, 3, 128
CACHE_TOKENS = 320_000  # about one and a half times a replica's share of the open conversations
_BLOCK_TOKENS = 64
_PREFILL_TOKENS_A_SECOND = 20_000


@dataclass
class Turn:
    history: list[Message]
    ingress: int
    pause_s: float  # before it, while a tool runs
    decode_s: float

    @property
    def prompt(self):
        return "".join(message.text for message in self.history)

    @property
    def prefix(self):
        return prefix_hashes_of(Conversation("m", Dialogue(self.history), Sampling(), Delivery()), [])


def agents(system_prompts, seed=0, turns=30):
    """The turns of each agent, which goes from one conversation to the next."""
    chance = random.Random(seed)

    def text(least, most):
        return chance.randbytes(chance.randint(least, most) // 2).hex()

    def work():
        while True:
            messages = [Message("system", chance.choice(systems)), Message("user", text(100, 1000))]
            for _ in range(chance.randint(3, 25)):
                yield Turn(messages, chance.randrange(INGRESSES), chance.uniform(0, 1), chance.uniform(0.3, 2))
                messages = [*messages, Message("assistant", text(50, 400)), Message("tool", text(100, 2000))]

    systems = [text(6000, 6000) for _ in range(system_prompts)]
    return [[turn for _, turn in zip(range(turns), work(), strict=False)] for _ in range(AGENTS)]


class PrefixCache:
    def __init__(self, tokens=CACHE_TOKENS):
        self._blocks = LRUCache(tokens // _BLOCK_TOKENS)

    def cached(self, prompt):
        """How many of its tokens."""
        return _BLOCK_TOKENS * sum(1 for _ in itertools.takewhile(self._blocks.__contains__, _blocks_of(prompt)))

    def take(self, prompt):
        """Returns how many tokens were cached. Like vLLM, it evicts a prompt's end before its start."""
        cached = self.cached(prompt)
        self._blocks.update(dict.fromkeys(reversed(_blocks_of(prompt))))
        return cached


@lru_cache(1)
def _blocks_of(prompt):
    chain = [0]
    for end in range(_BLOCK_TOKENS, len(prompt) + 1, _BLOCK_TOKENS):
        chain.append(hash((chain[-1], prompt[end - _BLOCK_TOKENS : end])))
    return chain[1:]


def busy_s(turn, cached):
    return (len(turn.prompt) - cached) / _PREFILL_TOKENS_A_SECOND + turn.decode_s


def score(traffic, served):
    """From each turn's replica and cached tokens. The ideal is one cache that never evicts."""
    prompts, ideal = [turn.prompt for turns in traffic for turn in turns], PrefixCache(1 << 40)
    cached = sum(tokens for _, tokens in served)
    return {
        "cached share": cached / sum(map(len, prompts)),
        "of the ideal": cached / sum(map(ideal.take, prompts)),
        "busiest / mean": max(Counter(replica for replica, _ in served).values()) * REPLICAS / len(served),
    }


def simulate(traffic, cache_tokens=CACHE_TOKENS, choose=None, hears_evictions=True):
    """In simulated time. `choose` replaces the router, and gets each replica's cached tokens and requests."""
    names = [f"replica-{index}" for index in range(REPLICAS)]
    caches, reporters = {name: PrefixCache(cache_tokens) for name in names}, {name: LoadReporter() for name in names}
    known = caches if hears_evictions else {name: PrefixCache(1 << 40) for name in names}
    ingresses, served, queue, order = [Affinity() for _ in range(INGRESSES)], [], [], itertools.count()

    def agent(turns):
        for turn in turns:
            now = yield turn.pause_s
            router, prompt, prefix = ingresses[turn.ingress], turn.prompt, turn.prefix
            if choose:
                replica = choose({name: (known[name].cached(prompt), reporters[name].running) for name in names})
            else:
                replica = router.choose(prefix, names)
            router.began(prefix, replica)
            reporters[replica].note(prefix, now)
            reporters[replica].running += 1
            served.append((replica, cached := caches[replica].take(prompt)))
            known[replica].take(prompt)
            yield busy_s(turn, cached)
            reporters[replica].running -= 1
            router.ended(replica)

    def reports():
        while queue:
            now = yield 0.8
            heard = {name: reporter.report(now) for name, reporter in reporters.items()}
            yield 0.2
            for ingress in ingresses:
                ingress.hear(heard)

    for ingress in ingresses:
        ingress.hear({name: {} for name in names})
    for process in [*map(agent, traffic), reports()]:
        heapq.heappush(queue, (next(process), next(order), process))
    while queue:
        now, _, process = heapq.heappop(queue)
        with contextlib.suppress(StopIteration):
            heapq.heappush(queue, (now + process.send(now), next(order), process))
    return score(traffic, served)
