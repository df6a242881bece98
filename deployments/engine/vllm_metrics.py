"""This logger sends vLLM's metrics to Ray's exporter, and keeps the figures that the autoscaler needs."""

from typing import Any

from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger

from gateway.vllm_versions import may_patch

_MAY_PATCH = may_patch()


class EngineMetrics(RayPrometheusStatLogger):  # type: ignore[misc]
    latest: dict[int, Any] = {}  # by rank, the scheduler's figures after its last step

    def record(self, scheduler_stats: Any, iteration_stats: Any, *others: Any, **named: Any) -> None:
        if scheduler_stats:
            rank = named.get("engine_idx") or 0
            self.latest[rank] = scheduler_stats

        # Only one of a step's latencies is recorded. Recording all takes over a tenth of the replica's CPU,
        # and the tokens of one step have all waited about as long.
        if iteration_stats and _MAY_PATCH:
            del iteration_stats.inter_token_latencies_iter[1:]
        super().record(scheduler_stats, iteration_stats, *others, **named)
