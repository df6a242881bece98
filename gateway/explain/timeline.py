"""This module cuts a request's time into phases that follow each other with no gap."""

from typing import Literal, NamedTuple

from gateway.explain.story import AttemptStory, Story

Phase = Literal[
    "limits",
    "guards",
    "prepare",
    "model_start",
    "queue",
    "prompt",
    "engine",
    "generate",
    "upstream",
    "failover",
    "failed_attempt",
]
# Each phase has what `raygate request` calls it.
PHASES: dict[Phase, str] = {
    "limits": "waiting for its key's limits",
    "guards": "waiting for guards",
    "prepare": "being received and prepared",
    "failed_attempt": "on an attempt that failed",
    "model_start": "waiting for its model to start",
    "queue": "in the queue",
    "prompt": "reading the prompt",
    "engine": "in the engine, queued or reading the prompt",
    "upstream": "waiting for the upstream",
    "generate": "generating",
    "failover": "moving to another replica",
}


class Span(NamedTuple):
    phase: Phase
    start_s: float
    end_s: float


def timeline_of(story: Story, total_s: float) -> list[Span]:
    """Return the spans from 0 to `total_s`. Those of limits and guards have their true lengths, and stand first."""
    line = _Line(total_s)
    began_s = story.attempts[0].began_s if story.attempts else total_s
    line.extend("limits", min(story.limits_s, began_s))
    line.extend("guards", min(story.limits_s + story.guards_s, began_s))

    # A compaction makes several calls, so an attempt that has not failed may still have a successor.
    ends = [following.began_s for following in story.attempts[1:]] + [total_s]
    for attempt, end_s in zip(story.attempts, ends, strict=False):
        line.extend("prepare", attempt.began_s)
        if attempt.failed_s is None:
            _add_attempt(line, attempt, end_s)
        else:
            line.extend("failed_attempt", attempt.failed_s)
    line.extend("prepare", total_s)
    return line.spans


def seconds_by_phase(spans: list[Span]) -> dict[Phase, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for span in spans:
        seconds[span.phase] += span.end_s - span.start_s
    return seconds


class _Line:
    def __init__(self, total_s: float) -> None:
        self.spans: list[Span] = []
        self._total_s = total_s
        self._end_s = 0.0

    def extend(self, phase: Phase, until_s: float) -> None:
        """Give the phase the time from the line's end until then, if there is any."""
        until_s = min(until_s, self._total_s)
        if until_s <= self._end_s:
            return
        start_s = self._end_s
        if self.spans and self.spans[-1].phase == phase:
            start_s = self.spans.pop().start_s
        self.spans.append(Span(phase, start_s, until_s))
        self._end_s = until_s


def _add_attempt(line: _Line, attempt: AttemptStory, end_s: float) -> None:
    pauses = list(attempt.failovers)
    for phase, until_s in _phases_of(attempt, end_s):
        while pauses and pauses[0].at_s < until_s:
            pause = pauses.pop(0)
            line.extend(phase, pause.at_s)
            line.extend("failover", min(pause.resumed_s or end_s, end_s))
        line.extend(phase, until_s)


def _phases_of(attempt: AttemptStory, end_s: float) -> list[tuple[Phase, float]]:
    """Return each phase with its end. The attempt has ended in the first phase whose end is not known."""
    ends: list[tuple[Phase, float | None]]
    if attempt.is_relayed:
        ends = [("upstream", attempt.first_token_s)]
    elif attempt.taken_s is not None:
        ends = [("model_start", attempt.replica_ready_s or 0), ("queue", attempt.taken_s), ("engine", None)]
    else:
        ends = [("model_start", attempt.replica_ready_s or 0), ("queue", attempt.engine_began_s)]
        ends.append(("prompt", attempt.first_token_s))
    ends.append(("generate", end_s))

    phases: list[tuple[Phase, float]] = []
    for phase, until_s in ends:
        if until_s is None:
            return [*phases, (phase, end_s)]
        phases.append((phase, min(until_s, end_s)))
    return phases
