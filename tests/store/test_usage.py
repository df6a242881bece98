"""Usage in the store, and the times that a report may ask for."""

import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from deployments.store import usage
from deployments.store.database import Database
from gateway.errors import GatewayError
from gateway.usage.days import DAY_S, day_of, period_around, start_of
from gateway.usage.query import Query
from gateway.usage.records import Group, Sums, UsageRecord, printable

NOW = start_of(date(2027, 3, 3)) + 15 * 3600


def batch_of(writer, number, chance):
    batch = usage.UsageBatch(writer, number)
    for _ in range(20):
        time = NOW - chance.choice([chance.uniform(0, 5 * DAY_S), 15 * 3600])
        group = Group(chance.choice("ab"), day_of(time), chance.choice(["m", ""]), chance.choice(["", "é", "'; --"]))
        group = group._replace(team=chance.choice(["", "t"]))
        sums = Sums(1, *(chance.randrange(2**32) for _ in range(5)), chance.randrange(99) / 8)
        batch.records.append(UsageRecord(time, "r", group, sums, "", False, None, 1, "ok", 200))
        batch.sums[group] += sums
    return batch


def test_any_report_equals_a_sum_of_the_records_though_writers_race_and_repeat(url):
    def write(batches):
        for batch in batches:
            database.write(partial(usage.write, batch=batch))

    database, chance = Database(url), random.Random(0)
    writers = [[batch_of(writer, number, chance) for number in range(5)] for writer in "xyz"]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(write, writers * 2))
    records = [record for batches in writers for batch in batches for record in batch.records]
    for _ in range(60):
        times = sorted(NOW - 3600 * chance.choice([chance.uniform(-9, 130), 15, 39]) for _ in range(2))
        query = Query(tuple(chance.sample(Group._fields[:5], chance.randint(0, 5))), *times, chance.choice([None, "a"]))
        query = query._replace(team=chance.choice([None, "t"]))
        expected = defaultdict(Sums)
        for each in records:
            if query.team not in (None, each.group.team):
                continue
            if query.since <= each.time < query.until and query.key in (None, each.group.key):
                expected[tuple(getattr(each.group, name) or None for name in query.by)] += each.sums
        rows = database.read(partial(usage.report, query=query))
        assert {tuple(row.values()) for row in rows} == {names + astuple(sums) for names, sums in expected.items()}


def test_old_records_go_a_few_at_a_time(url, monkeypatch):
    monkeypatch.setattr(usage, "_DELETED_AT_ONCE", 2)
    database, batch = Database(url), batch_of("x", 0, random.Random(0))
    database.write(partial(usage.write, batch=batch))
    rounds = len([*iter(lambda: database.write(partial(usage.delete_older_than, moment=NOW - DAY_S)), False)])
    left = database.read(lambda at: at.exec_driver_sql("select time from raygate_usage").scalars().all())
    assert (rounds > 1, sorted(left)) == (True, sorted(each.time for each in batch.records if each.time >= NOW - DAY_S))


@pytest.mark.parametrize(
    ("forms", "moment"),
    [
        (["2d", " 2D", "2027-03-01", "2027-03-01t00:00z", "2027-03-01T02:00:00 02:00", 1803859200], 1803859200),
        (["90m", "1.5h", "5400s", "2027-03-03 13:30", "2027-03-03T08:30-05:00"], NOW - 5400),
        ([None, "", "0", "999999999d", "0001-01-01"], 0),
    ],
)
def test_forms_of_one_time_are_equal(forms, moment):
    assert {Query.read({"since": each, "by": ["Key, day", "key"]}, NOW)[:2] for each in forms} == {
        (("key", "day"), moment)
    }


@given(st.text("0123456789-:.+TZ dhw", max_size=25) | st.datetimes().map(str), st.sampled_from(["since", "until"]))
def test_any_time_is_refused_or_can_be_reported(text, name):
    try:
        query = Query.read({name: text}, NOW).with_records_from(NOW - DAY_S)
    except GatewayError as error:
        assert error.param == name
    else:
        start, end = query.whole_days()
        assert (query.since <= start <= end <= query.until, day_of(start) <= day_of(end)) == (True, True)


@given(st.floats(0, 4e9), st.sampled_from(["day", "week", "month"]))
def test_periods_follow_each_other(moment, period):
    first, renewal = period_around(moment := int(moment), period)
    assert start_of(first) <= moment < start_of(renewal)
    assert period_around(start_of(renewal), period)[0] == renewal
    assert {"day": True, "week": first.weekday() == 0, "month": first.day == 1}[period]


@given(st.text(st.characters(), max_size=300))
def test_any_name_can_be_stored_and_shown(name):
    assert (printable(name).isprintable(), len(printable(name)) <= 256) == (True, True)
