"""Agents' multi-turn conversations, and a replica's bounded prefix cache. One character stands for one token."""

import random
from collections import Counter
from dataclasses import dataclass

from cachetools import LRUCache

from gateway.conversation import Conversation, Delivery, Dialogue, Message, Sampling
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

    def take(self, prompt):
        """Returns how many tokens were cached. Like vLLM, it evicts a prompt's end before its start."""
        chain = [0]
        for end in range(_BLOCK_TOKENS, len(prompt) + 1, _BLOCK_TOKENS):
            chain.append(hash((chain[-1], prompt[end - _BLOCK_TOKENS : end])))
        hits = next((place for place, block in enumerate(chain[1:]) if block not in self._blocks), len(chain) - 1)
        self._blocks.update(dict.fromkeys(reversed(chain[1:])))
        return hits * _BLOCK_TOKENS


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
