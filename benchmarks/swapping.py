"""Waits of models that take turns, beside first-come eviction. The engines are simulated, and load in 30 to 120 s."""

import random
import statistics
from typing import NamedTuple

from benchmarks.report import compare
from tests.support.swapping import Simulation, conversations, first_come, mixed_models, taking_turns


class _Workload(NamedTuple):
    models: int
    cards: int
    per_hour: float  # conversations
    turns: int  # of each, as a mean


WORKLOADS = {
    "20 models on 4 cards, with 60 short conversations an hour": _Workload(20, 4, 60, 3),
    "20 models on 4 cards, with 20 agents' runs an hour": _Workload(20, 4, 20, 30),
    "5 models on 2 cards, with 20 agents' runs an hour": _Workload(5, 2, 20, 30),
    "2 models on 1 card, with 360 single requests an hour": _Workload(2, 1, 360, 1),
}
_HOURS = 6


def figures(workload, policy, seed, hours=_HOURS):
    models = mixed_models(workload.models, seed)
    arrivals = conversations(models, random.Random(seed), hours, workload.per_hour, workload.turns)
    simulation = Simulation(models, [workload.cards], arrivals).run(policy)
    return {
        "mean wait, s": statistics.fmean(simulation.waits),
        "95th percentile, s": statistics.quantiles(simulation.waits, n=20)[-1],
        "longest wait, s": max(simulation.waits),
        "loads an hour": simulation.loads / hours,
    }


def run(options, folder):
    seeds = range(options.seed, options.seed + options.rounds)
    for name, workload in WORKLOADS.items():
        print(f"\n{name}")
        policies = {"raygate": taking_turns, "first come": first_come}
        compare({side: [figures(workload, policy, seed) for seed in seeds] for side, policy in policies.items()})
