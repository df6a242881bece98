"""Each ingress keeps its last few minutes of requests in memory, for the console to show."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from deployments.link.messages import Progress
from gateway.conversation import Json
from gateway.usage.outcome import RequestOutcome
from gateway.usage.records import printable

STEP_S = 5
_STEPS = 60  # that are kept
_RECENT_STEPS = 12  # that the report's figures are of
_FAILURES = 30
_BINS_PER_DOUBLING = 16  # of the time to a first token


@dataclass
class Counts:
    """These are the requests of one model in one step, or the sum of several such."""

    requests: int = 0
    failures: int = 0
    waiting: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: float = 0
    first_tokens: Counter[int] = field(default_factory=Counter)  # by the bin of the time that they took

    def add(self, other: "Counts") -> None:
        self.requests += other.requests
        self.failures += other.failures
        self.waiting += other.waiting
        self.input_tokens += other.input_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens
        self.first_tokens.update(other.first_tokens)


CountsByStepAndModel = defaultdict[tuple[int, str], Counts]


class OpenStream(NamedTuple):
    """This is a reply that is still being made, whose tokens so far already show in the traffic."""

    model: str
    is_relayed: bool
    began_at: float
    progress: Progress


class Snapshot(NamedTuple):
    """One ingress sends this to the ingress that makes the report."""

    counts: CountsByStepAndModel
    waiting: Counter[str]  # requests to local models that have no token yet
    failures: list[Json]
    started_at: float


class Traffic:
    def __init__(self) -> None:
        self._counts: CountsByStepAndModel = defaultdict(Counts)
        self._failures: deque[Json] = deque(maxlen=_FAILURES)
        self._started_at = time.time()
        self._step = 0

    def record(self, outcome: RequestOutcome) -> None:
        now = time.time()
        for failure in _failures_of(outcome):
            self._note_failure(failure, outcome, now)
        if outcome.operation is None:
            return

        step = int(now // STEP_S)
        if step != self._step:
            self._move_to(step)
        model = outcome.model or ""
        counts = self._counts[step, model]
        counts.requests += 1
        if outcome.has_failed:
            counts.failures += 1
        counts.input_tokens += outcome.usage.prompt_tokens
        counts.cached_tokens += outcome.usage.cached_tokens
        made = Progress(outcome.usage.output_tokens, outcome.first_token_at)
        _add_output(self._counts, model, outcome.caller.began_at, made)

    def snapshot(self, streams: Iterable[OpenStream]) -> Snapshot:
        counts = deepcopy(self._counts)
        waiting: Counter[str] = Counter()
        for stream in streams:
            _add_output(counts, stream.model, stream.began_at, stream.progress)
            if not stream.is_relayed and not stream.progress.first_token_at:
                waiting[stream.model] += 1
        return Snapshot(counts, waiting, list(self._failures), self._started_at)

    def _move_to(self, step: int) -> None:
        self._step = step
        for old_step, model in list(self._counts):
            if old_step < step - _STEPS:
                del self._counts[old_step, model]

    def _note_failure(self, failure: Json, outcome: RequestOutcome, now: float) -> None:
        """Let equal failures share an entry, so that one client's loop hides no other failure."""
        count = 1
        for earlier in self._failures:
            if failure.items() <= earlier.items():
                count += earlier["count"]
                self._failures.remove(earlier)
                break
        self._failures.append(failure | {"time": now, "id": printable(outcome.caller.request_id), "count": count})


def _failures_of(outcome: RequestOutcome) -> list[Json]:
    """Return the request's own failure, and those of its attempts that it has gone on from."""
    failures: list[Json] = []
    for attempt in outcome.story.attempts if outcome.story else ():
        if attempt.failed_s is not None and attempt.place:
            place = {"key": outcome.caller.key.name, "model": attempt.model, "backend": attempt.place}
            failures.append(place | {"status": None, "code": None, "cause": attempt.cause})
    if not _is_shown_as_failure(outcome):
        return failures

    ending: Json = {"status": outcome.status, "code": outcome.code and printable(outcome.code), "cause": outcome.cause}
    for failure in reversed(failures):
        if failure["cause"] == outcome.cause:
            failure |= ending
            return failures
    backend = outcome.backend or outcome.replica
    return [*failures, {"key": outcome.caller.key.name, "model": outcome.model, "backend": backend} | ending]


def _is_shown_as_failure(outcome: RequestOutcome) -> bool:
    if not outcome.has_failed or outcome.route == "/admin/":  # the console's own sign-in gets a 401 there
        return False
    return outcome.operation is not None or outcome.status == 401


def _add_output(counts: CountsByStepAndModel, model: str, arrived_at: float, made: Progress) -> None:
    """Spread the tokens over the time since the first, so that a long reply is no spike at its end."""
    now = time.time()
    duration_s = max(time.monotonic() - (made.first_token_at or arrived_at), 1e-3)
    began = now - duration_s
    first_step = int(began // STEP_S)
    last_step = int(now // STEP_S)
    oldest_step = last_step - _STEPS

    for step in range(max(first_step, oldest_step), last_step + 1):
        overlap_s = min((step + 1) * STEP_S, now) - max(step * STEP_S, began)
        counts[step, model].output_tokens += made.tokens * overlap_s / (now - began)

    if made.first_token_at and first_step >= oldest_step:
        wait_s = max(made.first_token_at - arrived_at, 1e-4)
        wait_bin = round(_BINS_PER_DOUBLING * math.log2(wait_s))
        counts[first_step, model].first_tokens[wait_bin] += 1


def traffic_report(snapshots: list[Snapshot], now: float) -> Json:
    """Return the figures of the last minute, and a `series` with one entry for each step of the last five."""
    last_step = int(now // STEP_S)
    by_step: defaultdict[int, Counts] = defaultdict(Counts)
    recent_by_model: defaultdict[str, Counts] = defaultdict(Counts)
    failures: list[Json] = []
    for snapshot in snapshots:
        for (step, model), counts in snapshot.counts.items():
            by_step[step].add(counts)
            if step > last_step - _RECENT_STEPS:
                recent_by_model[model].add(counts)
        for model, count in snapshot.waiting.items():
            recent_by_model[model].waiting += count
        failures += snapshot.failures
    failures.sort(key=lambda failure: -failure["time"])

    total = Counts()
    for counts in recent_by_model.values():
        total.add(counts)
    first_start = min(snapshot.started_at for snapshot in snapshots)
    period_s = now - max((last_step - _RECENT_STEPS + 1) * STEP_S, first_start)
    shown_steps = range(last_step - _STEPS, last_step)
    return {
        "total": _figures(total, period_s),
        "models": {model: _figures(counts, period_s) for model, counts in recent_by_model.items() if model},
        "series": [{"time": step * STEP_S} | _figures(by_step[step], STEP_S) for step in shown_steps],
        "failures": failures[:_FAILURES],
        "time": now,
    }


def _figures(counts: Counts, period_s: float) -> Json:
    period_s = max(period_s, 1)
    cache_hits = None
    if counts.input_tokens:
        cache_hits = round(counts.cached_tokens / counts.input_tokens, 4)
    return {
        "requests_per_s": round(counts.requests / period_s, 3),
        "failures_per_s": round(counts.failures / period_s, 3),
        "input_tokens_per_s": round(counts.input_tokens / period_s, 3),
        "output_tokens_per_s": round(counts.output_tokens / period_s, 3),
        "waiting": counts.waiting,
        "cache_hits": cache_hits,
        "first_token_p50_s": _quantile(counts.first_tokens, 0.5),
        "first_token_p95_s": _quantile(counts.first_tokens, 0.95),
    }


def _quantile(bins: Counter[int], share: float) -> float | None:
    left = share * bins.total()
    for wait_bin, count in sorted(bins.items()):
        left -= count
        if left <= 0:
            return round(float(2 ** (wait_bin / _BINS_PER_DOUBLING)), 4)
    return None
