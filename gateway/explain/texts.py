"""This module writes requests and cache misses for a person to read."""

from datetime import UTC, datetime

from gateway.conversation import Json
from gateway.explain.timeline import PHASES
from gateway.usage.formats import aligned
from gateway.usage.records import printable

_MISS_REASONS = {
    "new": "no earlier turn of its conversation is known",
    "system_changed": "the client changed its system prompt",
    "tools_changed": "the client changed its tools",
    "messages_changed": "the client changed message {message}, which is the {role}'s",
    "template": "the template rendered the same history differently",
    "moved": "its last turn ran on another replica, {previous_replica}",
    "evicted": "the replica had evicted its blocks",
}


def request_text(request: Json) -> str:
    facts = {
        "Request": request["id"],
        "Arrived": f"{_moment(request['time'])} UTC",
        "Key": _with(request["key"], request["team"] and f"team {request['team']}"),
        "Model": _with(request["model"] or "none", _as_asked(request)),
        "Replica": request["replica"],
        "Backend": request["backend"],
        "Outcome": _outcome_of(request),
        "Tokens": "{input_tokens:,} in, {cached_tokens:,} of them cached, and {output_tokens:,} out".format(**request),
        "Cache": request["cache_miss"] and miss_text(request["cache_miss"]),
        "Capture": request["has_capture"] and f"raygate captures --request {request['id']}",
    }
    text = aligned([[name, printable(value)] for name, value in facts.items() if value], name_columns=2)

    total_s = request["total_s"]
    text += f"\nIt took {_seconds(total_s)}.\n"
    for phase, label in PHASES.items():
        seconds = request["phases"].get(f"{phase}_s")
        if seconds:
            text += f"  {_seconds(seconds):>9}  {seconds / total_s:4.0%}  {label}\n"

    events = [*map(_fallback_text, request["fallbacks"]), *map(_failover_text, request["failovers"])]
    if events:
        text += "\n" + "".join(f"{event}\n" for event in events)
    if request["others_with_id"]:
        text += f"\nThis is the latest of {request['others_with_id'] + 1} requests with that id.\n"
    return text


def miss_text(miss: Json) -> str:
    cause = _MISS_REASONS[miss["reason"]].format(**miss)
    if miss["reason"] == "new":
        return f"{miss['tokens']:,} tokens were read, since {cause}."
    return f"{miss['tokens']:,} tokens were read again, since {cause}."


def list_text(requests: list[Json]) -> str:
    if not requests:
        return "No request matches.\n"
    lines = [["ARRIVED (UTC)", "ID", "KEY", "MODEL", "OUTCOME", "CACHE MISS", "FIRST TOKEN", "TOTAL"]]
    for request in requests:
        names = [request["id"], request["key"], request["model"] or "-", request["outcome"]]
        miss = request["cache_miss"] or {"reason": "-"}
        times = [_seconds(request["first_token_s"]), _seconds(request["total_s"])]
        lines.append([_moment(request["time"]), *names, miss["reason"], *times])
    return aligned(lines, name_columns=6)


def waste_text(rows: list[Json]) -> str:
    if not rows:
        return "No prompt was read again.\n"
    lines = [["KEY", "REASON", "LATEST", "REQUESTS", "TOKENS"]]
    for row in rows:
        lines.append([row["key"], row["reason"], row["example"], f"{row['requests']:,}", f"{row['tokens']:,}"])
    return aligned(lines, name_columns=3)


def _with(text: str, remark: str | None) -> str:
    if remark:
        return f"{text} ({remark})"
    return text


def _as_asked(request: Json) -> str | None:
    if request["asked"] in (None, request["model"]):
        return None
    return f"asked for as {request['asked']}"


def _outcome_of(request: Json) -> str:
    outcome = _with(request["outcome"], str(request["status"]))
    if request["cause"]:
        return f"{outcome}: {request['cause']}"
    return outcome


def _fallback_text(fallback: Json) -> str:
    place = _with(fallback["model"], fallback["backend"] or fallback["replica"])
    return f"After {_seconds(fallback['at_s'])}, {place} failed: {fallback['cause']}"


def _failover_text(failover: Json) -> str:
    replica = failover["replica"] or "(unknown)"
    return f"After {_seconds(failover['at_s'])}, it left replica {replica}: {failover['cause']}"


def _moment(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).strftime("%Y-%m-%d %H:%M:%S")


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s"
