"""The store on a network that goes silent, with and without PgBouncer."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import sqlalchemy as sql

from deployments.store import budget_holds, objects, usage
from deployments.store.leases import Lease
from deployments.store.objects import Object
from deployments.store.store import STORE_UNAVAILABLE, Store
from deployments.usage.recorder import Recorder
from gateway.access.keys import PYTHON
from gateway.config.live import NEVER, StoreConfig
from gateway.errors import GatewayError
from gateway.usage.days import day_of
from gateway.usage.records import Group, Sums, UsageRecord
from tests.store.test_database import record
from tests.support.database_relay import SHORT, Relay
from tests.support.postgres import pgbouncer


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["direct", "pgbouncer"])
def pooled(request, stack):
    if request.param == "direct":
        return lambda url: url
    return lambda url: stack.enter_context(pgbouncer(url))


@pytest.fixture
def database(postgres):
    url = postgres.new_database()
    asyncio.run(Store(StoreConfig(url=url)).get(()))
    return url


def store_at(url, deadlines=SHORT):
    return Store(StoreConfig(url=url), deadlines)


async def until(check):
    async with asyncio.timeout(30):
        while not await check():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


def trade(connection, holder):
    budget_holds.of_others(connection, holder, frees_silent=False)
    budget_holds.put(connection, holder, {})


@pytest.mark.parametrize("fault", ["idle", "mid-statement"])
def test_the_lock_of_a_vanished_ingress_comes_free_and_others_are_served_meanwhile(database, pooled, stack, fault):
    url = pooled(database)
    relay = stack.enter_context(Relay(url))
    other = store_at(url, replace(SHORT, call_s=20))

    async def run():
        relay.strike(fault, b"pg_advisory_xact_lock")
        vanishing = asyncio.create_task(store_at(relay.url).write(partial(trade, holder="vanished")))
        await asyncio.to_thread(relay.has_struck.wait)
        waiting = [asyncio.create_task(other.write(partial(trade, holder=str(number)))) for number in range(8)]
        await asyncio.sleep(0)
        assert await other.put(record())
        assert list(await other.get(["resp_1"])) == ["resp_1"]
        assert not any(task.done() for task in waiting)

        await asyncio.gather(*waiting)
        assert other.state == "ok"
        with pytest.raises(GatewayError, match="is down"):
            await vanishing

    asyncio.run(run())


def test_no_thread_stays_with_a_database_that_has_vanished(database, pooled, stack):
    relay = stack.enter_context(Relay(database))
    store = store_at(pooled(relay.url))

    async def run():
        await asyncio.gather(*[store.put(record(str(number))) for number in range(8)])
        relay.go_silent()
        errors = await asyncio.gather(*[store.delete("0") for _ in range(8)], return_exceptions=True)
        assert {error.code for error in errors} == {STORE_UNAVAILABLE}
        assert store.state == "down"
        await asyncio.wait_for(asyncio.to_thread(store._writing_threads.shutdown), 15)
        relay.heal()
        assert list(await store.get(["0"])) == ["0"]
        assert store.state == "ok"

    asyncio.run(run())


def test_a_slow_statement_is_ended_and_is_no_outage(database, pooled):
    store = store_at(pooled(database), replace(SHORT, statement_s=0.2))
    with pytest.raises(GatewayError, match="too busy"):
        asyncio.run(store.read(lambda connection: connection.execute(sql.text("SELECT pg_sleep(60)"))))
    assert store.state == "ok"


def test_a_migration_and_often_repeated_statements_work_behind_pgbouncer(postgres, stack):
    store = store_at(stack.enter_context(pgbouncer(postgres.new_database())), replace(SHORT, call_s=30))
    ids = [str(number) for number in range(60)]

    async def run():
        assert all(await asyncio.gather(*[store.put(record(id)) for id in ids]))
        assert len(await store.get(ids)) == len(ids)

    asyncio.run(run())


def test_a_write_that_nobody_waits_for_any_more_is_rolled_back(url):
    def slowly(connection):
        objects.create(connection, Object("late", "kind", "ada", NEVER))
        time.sleep(0.3)

    async def run():
        store = Store(StoreConfig(url=url))
        await store.get(())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.write(slowly), 0.1)
        await asyncio.to_thread(store._writing_threads.shutdown)
        assert await store.read(partial(objects.find, kind="kind", id="late", key=PYTHON)) is None

    asyncio.run(run())


@pytest.mark.parametrize("fault", ["commit", "answer", "reset"])
def test_usage_counts_once_whatever_becomes_of_its_commit(database, stack, fault):
    relay = stack.enter_context(Relay(database))
    store = store_at(relay.url)
    now = time.time()
    used = UsageRecord(now, "id", Group("ada", day_of(now), "chat", ""), Sums(1), "", False, None, 0, "ok", 200)

    async def run():
        recorder = Recorder(lambda: store)
        relay.strike(fault, b"raygate_usage_writers")
        recorder.add(used, is_urgent=True)
        while not recorder.is_in_doubt:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        relay.heal()
        await until(recorder.flush)
        return await store.read(partial(usage.recent_days, keys=["ada"], now=now))

    assert asyncio.run(run())["ada"][day_of(now)].requests == 1


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_no_node_goes_by_its_own_clock(database, monkeypatch, skew_s):
    store = store_at(database)
    true_time = time.time

    async def leased(id):
        new = Object(id, "kind", "ada", NEVER)
        lease = await Lease.create(store, new, partial(objects.create, new=new), undo=None)
        await lease.write()

    async def check():
        assert await store.read(objects.abandoned) == []
        for id in ("true", "skewed"):
            assert await store.write(partial(objects.claim, id=id, worker="thief")) is None
        assert await store.read(partial(objects.find, kind="kind", id="deleted", key=PYTHON)) is None

    async def run():
        await leased("true")
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: true_time() + skew_s)
            await leased("skewed")
            await leased("deleted")
            await store.write(partial(objects.delete, id="deleted"))
            await check()
        await check()

    asyncio.run(run())
