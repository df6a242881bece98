"""vLLM's engine metrics, through Ray's exporter."""

from typing import Any

from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger


class EngineMetrics(RayPrometheusStatLogger):  # type: ignore[misc]
    latest: dict[int, Any] = {}  # by rank, the scheduler's figures after its last step

    def record(self, scheduler_stats: Any, iteration_stats: Any, *others: Any, **named: Any) -> None:
        if scheduler_stats:
            self.latest[named.get("engine_idx") or 0] = scheduler_stats
        # One observation costs as much as a token's whole way, and the tokens of a step all waited about alike.
        if iteration_stats:
            del iteration_stats.inter_token_latencies_iter[1:]
        super().record(scheduler_stats, iteration_stats, *others, **named)
