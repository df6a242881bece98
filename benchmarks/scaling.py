"""Scaling on the engines' load beside scaling on open requests, on bursts. The engines are simulated."""

from benchmarks.report import compare
from tests.support.bursts import Workload, arrivals, autoscaling_of, simulate

WORKLOADS = {
    "chat, which fills the slots": Workload(800, 500, 6, 2),
    "long replies, which fill the cache": Workload(9000, 1500, 1, 5),
    "long prompts and short replies": Workload(8000, 150, 1.5, 3),
}
_HOURS, _MISSED, _REPLICAS = 3, "first tokens over the target, %", "replicas, as a mean"


def _round(requests, workload, replicas, **options):
    missed, mean = simulate(requests, autoscaling_of(replicas, **options), workload.target_s)
    return {_MISSED: 100 * missed, _REPLICAS: mean}


def _at_same_cost(requests, workload, replicas):
    """With the `target_ongoing_requests` that comes nearest to as many replicas, which only hindsight can give."""
    low, high, tried = 1, 128, []
    for _ in range(6):
        tried.append(result := _round(requests, workload, {}, target_ongoing_requests=(middle := (low * high) ** 0.5)))
        low, high = (middle, high) if result[_REPLICAS] > replicas else (low, middle)
    return min(tried, key=lambda each: abs(each[_REPLICAS] - replicas))


def run(options, folder):
    for name, workload in WORKLOADS.items():
        print(f"\n{name}; the target is {workload.target_s} s")
        rounds = {"target_first_token_s": [], "open requests": [], "the same, tuned to that cost": []}
        for seed in range(options.seed, options.seed + options.rounds):
            requests = arrivals(workload, _HOURS, seed)
            ours = _round(requests, workload, {"target_first_token_s": workload.target_s})
            results = ours, _round(requests, workload, {}), _at_same_cost(requests, workload, ours[_REPLICAS])
            for side, result in zip(rounds.values(), results, strict=True):
                side.append(result)
        compare(rounds)
