"""Captures, stories and turns, on SQLite and on PostgreSQL."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import sqlalchemy as sql

from deployments.store import captures, requests, tables, turns, usage
from deployments.store.database import Database
from gateway.captures.capture import Capture, CapturedChoice
from gateway.captures.query import CaptureFilter
from gateway.config.live import CapturesConfig
from gateway.conversation import Dialogue, Message
from gateway.explain.misses import EndedTurn, SeenTurn
from gateway.explain.prompt_hashes import anchors_of, hashes_of
from gateway.explain.query import Filter
from gateway.explain.story import Story
from gateway.usage.records import Group, Sums, UsageRecord


def packed(id, text="", age_s=0):
    reply = CapturedChoice({"role": "assistant", "content": text}, "stop")
    return captures.packed(Capture(id, time.time() - age_s, "ada", "ada", None, "m", {"messages": []}, [reply]))


def ids_in(database):
    ids = []
    after = 0
    while found := database.read(partial(captures.page, wanted=CaptureFilter(), key_id="ada", after=after)):
        ids += [captures.unpacked(data).id for data in found.values()]
        after = max(found)
    return ids


def count(database, table):
    return database.read(lambda at: at.scalar(sql.select(sql.func.count()).select_from(table)))


def test_ingresses_that_write_together_lose_nothing_and_keep_within_the_cap(url):
    chance = random.Random(0)
    made = [packed(str(number), chance.randbytes(chance.randrange(60_000)).hex()) for number in range(80)]
    databases = [Database(url) for _ in range(4)]

    def write(number):
        databases[number % 4].write(partial(captures.add, added=[made[number]], config=CapturesConfig()))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(80)))
    database = databases[0]
    stored = ids_in(database)
    assert sorted(map(int, stored)) == list(range(80))

    while database.write(partial(captures.delete_beyond, max_bytes=500_000)):
        pass
    kept = ids_in(database)
    sizes = [made[int(id)].columns["size"] for id in stored]
    assert kept == stored[-len(kept) :]
    assert sum(sizes[-len(kept) :]) <= 500_000 < sum(sizes[-len(kept) - 1 :])
    assert count(database, tables.capture_data) == len(kept)


def test_an_expired_capture_is_gone_at_once_and_then_removed(url):
    database = Database(url)
    database.write(
        partial(captures.add, added=[packed("old", age_s=99), packed("new")], config=CapturesConfig(ttl_s=50))
    )
    assert ids_in(database) == ["new"]
    database.delete_expired()
    assert count(database, tables.capture_data) == count(database, tables.captures) == 1


def record(id, system, read_at):
    text = system + "word " * 400
    hashes = hashes_of(
        Dialogue([Message("system", system), Message("user", "a"), Message("assistant", "b")]), text, "m"
    )
    turn = EndedTurn(SeenTurn(hashes, 400, id, "a", read_at), anchors_of(hashes, None), None, read_at - 1, 0, 16)
    group = Group("ada", "1970-01-01", "m", "", "", "ada")
    return UsageRecord(read_at, id, group, Sums(1), "a", False, 0.5, 1, "ok", 200, Story("/", "m", []), turn)


def test_turns_are_compared_within_a_batch_and_across_and_go_with_the_records(url):
    database = Database(url)
    now = time.time()
    batches = [[record("r1", "A", now - 6), record("r2", "B", now - 4)], [record("r3", "B", now - 2)]]
    for number, records in enumerate(batches):
        batch = usage.UsageBatch("writer", number, records)
        batch.sums[records[0].group] += Sums(len(records))
        database.write(partial(usage.write, batch=batch))

    listed = database.read(partial(requests.listed, wanted=Filter(first_token_slower_than=0.1)))["data"]
    assert [request["cache_miss"]["reason"] for request in listed] == ["evicted", "system_changed", "new"]
    ranked = database.read(partial(requests.cache_misses, wanted=Filter()))["data"]
    assert [(row["example"], row["tokens"]) for row in ranked] == [("r2", 384), ("r3", 288)]

    database.write(partial(turns.delete_older_than, moment=0))
    assert count(database, tables.turns) == 1
    database.write(partial(usage.delete_older_than, moment=now))
    assert count(database, tables.turns) == 0
