"""This module shows a stored request as `/admin/requests` gives it."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from gateway.conversation import Json
from gateway.explain.story import AttemptStory, Story
from gateway.explain.timeline import seconds_by_phase, timeline_of

_TOKENS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")


def summary_of(row: Mapping[Any, Any], story: Story | None) -> Json:
    """Return a request's entry in a list. `row` is its usage record, which in an older format has no story."""
    summary = {
        "id": row["request_id"],
        "time": round(row["time"] - row["total_s"], 3),
        "key": row["key"],
        "team": row["team"] or None,
        "user": row["end_user"] or None,
        "model": row["model"] or None,
        "replica": row["backend"] or None,
        "backend": None,
        "outcome": row["outcome"],
        "status": row["status"],
        **{name: row[name] for name in _TOKENS},
        "cost": row["cost"],
        "first_token_s": _rounded(row["first_token_s"]),
        "total_s": _rounded(row["total_s"]),
        **dict.fromkeys(["route", "asked", "code", "cause", "cache_miss"]),
    }
    if story is None:
        return summary

    summary |= {"route": story.route, "asked": story.asked, "code": story.code, "cause": story.cause}
    if any(attempt.is_relayed and attempt.place == row["backend"] for attempt in story.attempts):
        summary |= {"replica": None, "backend": row["backend"] or None}
    if story.cache_miss:
        summary["cache_miss"] = structs.asdict(story.cache_miss)
    return summary


def details_of(row: Mapping[Any, Any], story: Story | None) -> Json:
    details = summary_of(row, story)
    if story is None:
        return details | {"phases": {}, "timeline": [], "failovers": [], "fallbacks": []}

    spans = timeline_of(story, row["total_s"])
    details["phases"] = {f"{phase}_s": _rounded(seconds) for phase, seconds in seconds_by_phase(spans).items()}
    details["timeline"] = [
        {"phase": span.phase, "start_s": _rounded(span.start_s), "end_s": _rounded(span.end_s)} for span in spans
    ]
    details["failovers"] = [entry for attempt in story.attempts for entry in _failovers_of(attempt)]
    details["fallbacks"] = [_fallback_from(attempt) for attempt in story.attempts if attempt.failed_s is not None]
    return details


def _failovers_of(attempt: AttemptStory) -> list[Json]:
    entries = []
    for failover in attempt.failovers:
        pause_s = None
        if failover.resumed_s is not None:
            pause_s = _rounded(failover.resumed_s - failover.at_s)
        place = {"model": attempt.model, "replica": failover.replica}
        entries.append(place | {"at_s": _rounded(failover.at_s), "pause_s": pause_s, "cause": failover.cause})
    return entries


def _fallback_from(attempt: AttemptStory) -> Json:
    entry: Json = {"model": attempt.model, "replica": None, "backend": None}
    entry["backend" if attempt.is_relayed else "replica"] = attempt.place or None
    return entry | {"at_s": _rounded(attempt.failed_s), "cause": attempt.cause}


def _rounded(seconds: float | None) -> float | None:
    if seconds is None:
        return None
    return round(seconds, 4)
