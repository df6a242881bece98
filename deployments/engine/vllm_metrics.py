"""This logger sends vLLM's metrics to Ray's exporter, and keeps the figures that the autoscaler needs."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.metrics.ray_wrappers import RayHistogramWrapper, RayPrometheusStatLogger

from gateway.vllm_versions import may_patch

_MAY_PATCH = may_patch()
_RECORD_PERIOD_S = 0.25
_TOKEN_BUCKETS = [digit * 10**power for power in range(8) for digit in (1, 2, 5)]


class _Histogram(RayHistogramWrapper):  # type: ignore[misc]
    """vLLM ends a histogram of tokens at the model's window, and Ray drops one whose buckets differ from another's."""

    def __init__(self, name: str, buckets: list[float] | None = None, **named: Any) -> None:
        if "tokens" in name and buckets and buckets == _TOKEN_BUCKETS[: len(buckets)]:
            buckets = list(_TOKEN_BUCKETS)
        super().__init__(name, buckets=buckets, **named)


class EngineMetrics(RayPrometheusStatLogger):  # type: ignore[misc]
    _histogram_cls = _Histogram
    latest: dict[int, Any] = {}  # by rank, the scheduler's figures after its last step

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._unrecorded: list[Callable[[], None]] = []

    def record(self, scheduler_stats: Any, iteration_stats: Any, *others: Any, **named: Any) -> None:
        if scheduler_stats:
            rank = named.get("engine_idx") or 0
            self.latest[rank] = scheduler_stats

        record = partial(super().record, scheduler_stats, iteration_stats, *others, **named)
        if not _MAY_PATCH:
            record()
            return

        # Only one of a step's latencies is recorded. Recording all takes over a tenth of the replica's CPU,
        # and the tokens of one step have all waited about as long.
        if iteration_stats:
            del iteration_stats.inter_token_latencies_iter[1:]

        # Steps are recorded several at a time. One alone would hold up its tokens, and find the CPU's caches cold.
        if not self._unrecorded:
            asyncio.get_running_loop().call_later(_RECORD_PERIOD_S, self._record_all)
        self._unrecorded.append(record)

    def _record_all(self) -> None:
        steps = self._unrecorded
        self._unrecorded = []
        for record in steps:
            record()
