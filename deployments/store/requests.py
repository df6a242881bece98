"""These find single requests among the usage records, and rank their cache misses. Every call blocks."""

from typing import Any

import sqlalchemy as sql
from msgspec import msgpack

from deployments.store import captures
from deployments.store.tables import usage
from gateway.conversation import Json
from gateway.explain.query import Filter
from gateway.explain.story import Story
from gateway.explain.views import details_of, summary_of

# The other rows are further costs of a request that has a row of its own.
_IS_REQUEST = usage.c.requests > 0


def listed(connection: sql.Connection, wanted: Filter) -> Json:
    """Return a page of requests, the latest first."""
    query = sql.select(usage).where(*_conditions(wanted)).order_by(usage.c.time.desc()).limit(wanted.limit + 1)
    rows = connection.execute(query).mappings().all()
    page = rows[: wanted.limit]
    has_more = len(rows) > len(page)
    next_page = None
    if has_more:
        next_page = page[-1]["time"]
    data = [summary_of(row, _story_in(row)) for row in page]
    return {"object": "list", "data": data, "has_more": has_more, "next": next_page}


def details(connection: sql.Connection, id: str, wanted: Filter) -> Json | None:
    """Return the latest request with this id. A client chooses its id, so there may be several."""
    conditions = [usage.c.request_id == id, *_conditions(wanted)]
    # Sorted by an expression, since a planner may otherwise walk the whole index of times.
    latest = sql.select(usage).where(*conditions).order_by((usage.c.time + 0).desc()).limit(1)
    row = connection.execute(latest).mappings().first()
    if row is None:
        return None
    count = connection.scalar(sql.select(sql.func.count()).where(*conditions)) or 1
    has_capture = captures.exists(connection, id, row["key_id"])
    return details_of(row, _story_in(row)) | {"has_capture": has_capture, "others_with_id": count - 1}


def cache_misses(connection: sql.Connection, wanted: Filter) -> Json:
    """Return the tokens that were read again, by key and reason, the most first."""
    conditions = [usage.c.miss_reason.not_in(["", "new"]), *_conditions(wanted)]
    tokens = sql.cast(sql.func.sum(usage.c.missed_tokens), sql.BigInteger)
    groups = (usage.c.key, usage.c.miss_reason)
    query = sql.select(*groups, sql.func.count(), tokens, sql.func.max(usage.c.time)).where(*conditions)
    query = query.group_by(*groups).order_by(tokens.desc(), *groups).limit(wanted.limit)

    rows = []
    for key, reason, requests, missed, latest in connection.execute(query).all():
        is_latest = (usage.c.time == latest) & (usage.c.key == key) & (usage.c.miss_reason == reason)
        example = connection.scalar(sql.select(usage.c.request_id).where(is_latest).limit(1))
        rows.append({"key": key, "reason": reason, "requests": requests, "tokens": missed, "example": example})
    return {"object": "list", "data": rows}


def _conditions(wanted: Filter) -> list[Any]:
    conditions = [_IS_REQUEST]
    if wanted.since:
        conditions.append(usage.c.time >= wanted.since)
    if wanted.until is not None:
        conditions.append(usage.c.time < wanted.until)
    if wanted.before is not None:
        conditions.append(usage.c.time < wanted.before)
    if wanted.slower_than is not None:
        conditions.append(usage.c.total_s > wanted.slower_than)
    if wanted.first_token_slower_than is not None:
        waited_s = sql.func.coalesce(usage.c.first_token_s, usage.c.total_s)
        conditions.append(waited_s > wanted.first_token_slower_than)

    names = {"key": wanted.key, "team": wanted.team, "model": wanted.model, "outcome": wanted.outcome}
    for column, value in (names | {"miss_reason": wanted.cache_miss}).items():
        if value is not None:
            conditions.append(usage.c[column] == value)
    return conditions


def _story_in(row: sql.RowMapping) -> Story | None:
    if row["story"] is None:
        return None
    return msgpack.decode(row["story"], type=Story)
