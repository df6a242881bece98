"""What vLLM's cache events could add to routing. The replicas are simulated.

Without events a router knows what it has sent where. With them it also knows what has been evicted. So this runs one
rule with both kinds of knowledge, each with no delay, beside raygate's router.
"""

import itertools
from functools import partial

from benchmarks.report import compare
from tests.support.agent_traffic import CACHE_TOKENS, agents, simulate

_REQUEST_TOKENS = 1000  # how many cached tokens make up for one more running request. With fewer, load is uneven.


def _best(replicas):
    return max(replicas, key=lambda name: replicas[name][0] - _REQUEST_TOKENS * replicas[name][1])


def run(options, folder):
    for share, system_prompts in itertools.product((1, 0.5), (1, 12)):
        print(f"\nsystem prompts: {system_prompts}; {share} of the cache")
        sides = {"with events": (_best, True), "the same rule without": (_best, False), "raygate": ()}
        seeds = range(options.seed, options.seed + options.rounds)
        plays = [partial(simulate, agents(system_prompts, seed), int(share * CACHE_TOKENS)) for seed in seeds]
        compare({name: [play(*given) for play in plays] for name, given in sides.items()})
