"""These write usage records and their daily sums, and make reports over them. Every call blocks."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sql
from msgspec import msgpack
from msgspec.structs import asdict, replace

from deployments.store import turns
from deployments.store.tables import insert, usage, usage_days, usage_teams, usage_users, usage_writers
from gateway.conversation import Json
from gateway.errors import too_complex
from gateway.explain.story import CacheMiss
from gateway.usage.days import DAY_S, day_of
from gateway.usage.query import Query
from gateway.usage.records import TEAM_PREFIX, Group, Sums, UsageRecord

# This has the column for each field of a Group. The names differ because `user` is reserved in SQL.
_GROUP_COLUMNS = {"key": "key", "day": "day", "model": "model", "user": "end_user", "team": "team", "key_id": "key_id"}
_SUMS = Sums.__struct_fields__
_MAX_ROWS = 100_000
_IDS_AT_ONCE = 5000
_DELETED_AT_ONCE = 5000
_WRITER_TTL_S = 90 * DAY_S


@dataclass
class UsageBatch:
    """One transaction writes these records. A writer numbers its batches upward, and writes them in that order."""

    writer: str
    number: int
    records: list[UsageRecord] = field(default_factory=list)
    # After a long outage, the sums also cover requests whose records were dropped.
    sums: defaultdict[Group, Sums] = field(default_factory=lambda: defaultdict(Sums))


def write(connection: sql.Connection, batch: UsageBatch) -> None:
    """Write a batch. This is safe to repeat, as a writer must when it cannot tell whether a commit went through."""
    if not _mark_as_written(connection, batch):
        return

    if batch.records:
        misses = iter(turns.add(connection, [record.turn for record in batch.records if record.turn]))
        rows = []
        for record in batch.records:
            miss = None
            if record.turn:
                miss = next(misses)
            rows.append(asdict(record) | _row(record.group, record.sums) | _explanation(record, miss))
        connection.execute(usage.insert(), rows)

    of_all_users: defaultdict[Group, Sums] = defaultdict(Sums)
    of_teams: defaultdict[Group, Sums] = defaultdict(Sums)
    for group, sums in batch.sums.items():
        of_all_users[group._replace(user="")] += sums
        if group.team:
            of_teams[Group("", group.day, "", "", group.team)] += sums
    _add_to_sums(connection, usage_days, of_all_users)
    _add_to_sums(connection, usage_users, batch.sums)
    if of_teams:
        _add_to_sums(connection, usage_teams, of_teams)


def delete_older_than(connection: sql.Connection, moment: float) -> bool:
    """Delete some of the records from before `moment`, and return whether more may be left."""
    connection.execute(usage_writers.delete().where(usage_writers.c.time < time.time() - _WRITER_TTL_S))

    oldest = sql.select(usage.c.time).where(usage.c.time < moment).order_by(usage.c.time).limit(_DELETED_AT_ONCE)
    last_time = sql.select(sql.func.max(oldest.subquery().c.time)).scalar_subquery()
    deleted = connection.execute(usage.delete().where(usage.c.time <= last_time))
    has_more_turns = turns.delete_older_than(connection, moment)
    return deleted.rowcount >= _DELETED_AT_ONCE or has_more_turns


def recent_days(connection: sql.Connection, keys: Collection[str], now: float) -> dict[str, defaultdict[str, Sums]]:
    """Return the sums of these ids of keys and teams, by id and day, for as long as any budget looks back."""
    days: dict[str, defaultdict[str, Sums]] = {key: defaultdict(Sums) for key in keys}
    teams = [id.removeprefix(TEAM_PREFIX) for id in keys if id.startswith(TEAM_PREFIX)]
    key_ids = [id for id in keys if not id.startswith(TEAM_PREFIX)]
    first_day = day_of(now - 31 * DAY_S)
    for table, group, names, prefix in [(usage_days, "key_id", key_ids, ""), (usage_teams, "team", teams, TEAM_PREFIX)]:
        for start in range(0, len(names), _IDS_AT_ONCE):
            is_wanted = table.c[group].in_(names[start : start + _IDS_AT_ONCE]) & (table.c.day >= first_day)
            for name, day, *figures in connection.execute(_summed(table, (group, "day"), is_wanted)):
                days[prefix + name][day] = Sums(*figures)
    return days


def report(connection: sql.Connection, query: Query) -> list[Json]:
    """Return a report's rows, in the order of their groups' names."""
    group_count = len(query.by)
    totals: defaultdict[tuple[str, ...], Sums] = defaultdict(Sums)
    for table, is_wanted in _sources_for(query):
        if query.key is not None:
            is_wanted &= _is_of_key(table, query.key)
        if query.team is not None:
            is_wanted &= table.c.team == query.team
        for row in connection.execute(_summed(table, query.by, is_wanted).limit(_MAX_ROWS + 1)):
            sums = Sums(*row[group_count:])
            if sums.requests or sums.input_tokens or sums.output_tokens:
                totals[row[:group_count]] += sums
    if len(totals) > _MAX_ROWS:
        raise too_complex(f"The report has over {_MAX_ROWS:,} rows. Ask for a shorter time, or for fewer groups.")
    return [_report_row(query.by, names, sums) for names, sums in sorted(totals.items())]


def _is_of_key(table: sql.Table, id: str) -> Any:
    if table is usage:  # whose older rows have no id
        return (table.c.key_id == id) | ((table.c.key_id == "") & (table.c.key == id))
    return table.c.key_id == id


def _sources_for(query: Query) -> list[tuple[sql.Table, Any]]:
    """Return each table to read, with the condition on its time.

    Whole days come from their sums, and the hours before and after them from the records.
    """
    start, end = query.whole_days()
    daily = usage_users if "user" in query.by else usage_days
    sources = [(daily, (daily.c.day >= day_of(start)) & (daily.c.day < day_of(end)))]
    for since, until in [(query.since, start), (end, query.until)]:
        if since < until:
            sources.append((usage, (usage.c.time >= since) & (usage.c.time < until)))
    return sources


def _report_row(by: tuple[str, ...], names: tuple[str, ...], sums: Sums) -> Json:
    row: Json = {group: name or None for group, name in zip(by, names, strict=True)}
    row.update(asdict(sums))
    row["cost"] = round(sums.cost, 9)
    row["audio_seconds"] = round(sums.audio_seconds, 3)
    return row


def _summed(table: sql.Table, by: Collection[str], is_wanted: Any) -> Any:
    groups = [table.c[_GROUP_COLUMNS[name]] for name in by]
    sums = [sql.cast(sql.func.sum(table.c[name]), table.c[name].type) for name in _SUMS]
    return sql.select(*groups, *sums).where(is_wanted).group_by(*groups)


def _mark_as_written(connection: sql.Connection, batch: UsageBatch) -> bool:
    """Note the batch as its writer's latest. Return False if that writer had come this far already."""
    mark = {"batch": batch.number, "time": time.time()}
    is_newer = usage_writers.c.batch < batch.number
    statement = insert(connection, usage_writers).values(id=batch.writer, **mark)
    statement = statement.on_conflict_do_update(index_elements=["id"], set_=mark, where=is_newer)
    return connection.scalar(statement.returning(usage_writers.c.id)) is not None


def _add_to_sums(connection: sql.Connection, table: sql.Table, sums: Mapping[Group, Sums]) -> None:
    statement = insert(connection, table)
    added = {name: table.c[name] + statement.excluded[name] for name in _SUMS}
    # All writers take the rows in one order, so that two cannot deadlock.
    rows = [_row(group, sums[group]) for group in sorted(sums)]
    connection.execute(statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=added), rows)


def _explanation(record: UsageRecord, miss: CacheMiss | None) -> Json:
    columns: Json = {"story": None, "miss_reason": "", "missed_tokens": 0}
    if record.story:
        columns["story"] = msgpack.encode(replace(record.story, cache_miss=miss))
    if miss:
        columns |= {"miss_reason": miss.reason, "missed_tokens": miss.tokens}
    return columns


def _row(group: Group, sums: Sums) -> Json:
    names = {column: getattr(group, name) for name, column in _GROUP_COLUMNS.items()}
    names["key_id"] = group.key_id or group.key
    return names | asdict(sums)
