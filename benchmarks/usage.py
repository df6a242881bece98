"""Usage reports over ten million requests, in SQLite and in PostgreSQL if that is installed."""

import contextlib
import time
from functools import partial

from benchmarks.report import spread
from deployments.store import usage
from deployments.store.database import Database
from gateway.config.live import StoreConfig
from gateway.usage.days import DAY_S, day_of
from gateway.usage.query import Query
from tests.support.postgres import Postgres, programs

REQUESTS, DAYS, KEYS, MODELS, USERS = 10_000_000, 90, 50, 6, 1000
QUERIES = [
    {"by": "key,model"},
    {"by": "key,model,day"},
    {"by": "user"},
    {"by": "key,model,user,day", "since": "30d"},
    {"by": "key,model", "since": "36h"},
]
_SUMS = "requests, failures, input_tokens, cached_tokens, output_tokens, reasoning_tokens, cost"
_SUMMED = ", ".join(f"sum({name})" for name in _SUMS.split(", "))


def _fill(connection, start):
    """In SQL, since the gateway's own writer would take many minutes. Each user has one key, and uses two models."""
    a_day = REQUESTS // DAYS + 1
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {a_day}) SELECT i FROM n"
    connection.exec_driver_sql(
        f"CREATE TABLE one_day AS SELECT i * {DAY_S / a_day} AS second, 'key-' || mod(i, {KEYS}) AS key, "
        f"'model-' || mod(i / {USERS} - i / {2 * USERS} * 2 + mod(i, {USERS}), {MODELS}) AS model, "
        f"'user-' || mod(i, {USERS}) || '@example.com' AS end_user FROM ({numbers}) AS numbers"
    )
    for day in range(DAYS):
        connection.exec_driver_sql(
            f"INSERT INTO raygate_usage SELECT {start + day * DAY_S} + second, '{'0' * 32}', key, "
            f"'{day_of(start + day * DAY_S)}', model, end_user, 'replica', 'ok', 200, "
            "1, 0, 9000, 8000, 400, 100, 0.01, false, 0.2, 5, '', key, 0 FROM one_day"
        )
    for table, source, groups in [("users", "", "day, key, model, end_user"), ("days", "_users", "key, day, model")]:
        groups += ", team, key_id"
        connection.exec_driver_sql(
            f"INSERT INTO raygate_usage_{table} ({groups}, {_SUMS}) "
            f"SELECT {groups}, {_SUMMED} FROM raygate_usage{source} GROUP BY {groups}"
        )
    connection.exec_driver_sql("ANALYZE")


def _measure(name, url, rounds):
    now, database = time.time() // DAY_S * DAY_S - 1, Database(StoreConfig(url=url).url)
    database.write(partial(_fill, start=now + 1 - DAYS * DAY_S))
    (total,) = database.read(partial(usage.report, query=Query(())))
    print(f"{name}: {total['requests']:,} requests over {DAYS} days")
    for given in QUERIES:
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            rows = database.read(partial(usage.report, query=Query.read(given, now)))
            times.append(time.perf_counter() - began)
        print(
            f"  {' '.join(f'{name}={value}' for name, value in given.items()):40}{len(rows):8} rows  {spread(times)} s"
        )


def run(options, folder):
    _measure("SQLite", f"sqlite:///{folder}/usage.db", options.rounds)
    with Postgres() if programs() else contextlib.nullcontext() as postgres:
        if postgres:
            _measure("PostgreSQL", postgres.new_database(), options.rounds)
