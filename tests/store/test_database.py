"""The store, on a SQLite file and on a real PostgreSQL server."""

import asyncio
import json
import logging
import random
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from deployments.store import captures, keys, objects, requests, response_sizes, segments, tables, turns, usage
from deployments.store import database as database_module
from deployments.store.database import Database
from deployments.store.deadlines import Deadlines
from deployments.store.store import Store
from deployments.store.tables import FORMAT_VERSION
from gateway import GatewayError
from gateway.access.keys import PYTHON
from gateway.config.live import StoreConfig
from gateway.config.reading import read_live_config
from gateway.conversation import MAX_MESSAGES
from gateway.errors import ConfigError
from gateway.explain.query import Filter
from gateway.protocols.responses.stored import Record, record_of
from gateway.usage.query import Query
from tests.support.keys import key
from tests.support.postgres import PASSWORD

SAMPLES = Path(__file__).with_name("formats")
ODD_TEXT = "'); drop table x; --\0 🦙"


def record(id="resp_1"):
    return Record({"id": id, "output": []}, [{"id": "a", "content": ODD_TEXT}])


def execute(url, *statements):
    engine = sql.create_engine(url, poolclass=sql.NullPool)
    with engine.begin() as connection:
        results = [connection.exec_driver_sql(statement) for statement in statements]
        return results[-1].scalar() if results[-1].returns_rows else None


def test_a_record_comes_back_whole_through_another_connection_until_deleted(url):
    Database(url).put(record(), 60)
    other = Database(url)
    assert other.get(["resp_1", ODD_TEXT]) == {"resp_1": record()}
    assert [other.delete(id) for id in (ODD_TEXT, "resp_1", "resp_1")] == [False, True, False]
    assert other.get(["resp_1"]) == {}


def test_an_upstreams_ids_find_their_response_unless_two_conversations_share_them(url):
    def relayed(id, item, text):
        return Record({"id": id, "output": [{"id": item}]}, [{"id": "a", "content": text}])

    database, long_id = Database(url), "r" * 300
    stored = [relayed(long_id, "only", "a"), relayed("r2", "shared", "b"), relayed("r3", "shared", "c")]
    assert [database.put(each, 60) for each in [*stored, stored[0]]] == [True] * 4
    assert database.get([], ["only", "shared"]) == {long_id: stored[0]}
    assert (database.put(relayed("r2", "other", "d"), 60), database.get(["r2"])) == (False, {})
    assert database.delete("r3")
    for taken in ("r2", "r3"):
        assert (database.put(relayed(taken, "third", "e"), 60), database.get([taken])) == (False, {})


def test_an_expired_record_is_gone_at_once_and_then_removed(url):
    database = Database(url)
    database.put(record("old"), -1)
    database.put(record("new"), 500)
    assert list(database.get(["old", "new"])) == ["new"]
    database.delete_expired()
    assert execute(url, "select count(*) from raygate_responses") == 1


def test_replicas_that_start_together_share_one_store(url):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda index: Database(url).put(record(str(index)), 60), range(8)))
    assert len(Database(url).get(list("01234567"))) == 8
    assert execute(url, "select version from raygate_format") == FORMAT_VERSION


def load_sample(url, version, tmp_path):
    """Returns its record, by its id."""
    (tmp_path / "a b").mkdir()
    dump = (SAMPLES / f"v{version}.{sql.make_url(url).get_backend_name()}.sql").read_text()
    execute(url, *dump.split(";\n")[:-1])
    expected = Record(**json.loads((SAMPLES / f"v{version}.json").read_text()))
    return {expected.response["id"]: expected}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens_whole_on_replicas_that_start_together(url, version, tmp_path):
    expected = load_sample(url, version, tmp_path)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: Database(url).get(expected), range(4))) == [expected] * 4
    database, options = Database(url), {"version_table": "raygate_alembic"}
    assert database.get([], ["msg_of_an_upstream"]) == expected
    assert (
        database.read(lambda at: compare_metadata(MigrationContext.configure(at, opts=options), tables.metadata)) == []
    )
    if version > 1:
        assert database.read(lambda at: objects.get(at, "file", "file-a", PYTHON)).state == {"filename": "a.jsonl"}
        assert database.read(lambda at: objects.read_all(at, "file-a", "content")) == [ODD_TEXT.encode()]
    for query in (Query(("key", "model")), Query(("user",)), Query(("day",), since=1, until=8)):
        rows = database.read(lambda at, query=query: usage.report(at, query))
        assert [(row["input_tokens"], row["cost"]) for row in rows] == [(100, 0.25)] * (version > 2)
        assert database.read(partial(usage.report, query=query._replace(key="ada"))) == rows
    if version > 2:
        assert database.read(partial(usage.recent_days, keys=["ada"], now=8))["ada"]["1970-01-01"].input_tokens == 100
        request = database.read(partial(requests.details, id="r1", wanted=Filter()))
        assert (request["key"], request["total_s"]) == ("ada", 2)
    if version > 5:
        bob, subject = database.read(partial(keys.changed_since, newest=None))
        assert bob.as_key().budget.tokens == 1000
        assert bob.as_key().sha256 == [key("bob")["sha256"]]
        assert subject.fields["team"] == "search"
        assert [change["by"] for change in database.read(lambda at: keys.changes(at, "bob", None, 9))] == ["ada"]
        assert request["cache_miss"]["message"] == 1
        assert request["failovers"][0]["pause_s"] == 0.5
        assert request["fallbacks"][0]["cause"] == "It failed."
        assert request["has_capture"]
        capture = captures.unpacked(database.read(lambda at: at.scalar(sql.select(tables.capture_data.c.data))))
        assert capture.request["messages"][0]["content"] == "Zoë\0"
        assert capture.choices[0].logprobs == [-0.5]
        assert database.read(partial(turns.find, ids=["f" * 24]))["f" * 24].hashes.text_bytes == 400


def test_a_migration_that_is_interrupted_leaves_the_older_format(url, tmp_path, monkeypatch):
    def interrupted(*arguments):
        migrate(*arguments)
        raise KeyboardInterrupt

    expected, migrate = load_sample(url, 1, tmp_path), database_module.migrate
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(database_module, "migrate", interrupted)
        Database(url).get(expected)
    names = sql.inspect(sql.create_engine(url, poolclass=sql.NullPool)).get_table_names()
    assert (len(names), execute(url, "select version from raygate_format")) == (3, 1)
    assert Database(url).get(expected) == expected


def conversation(turns, resends, chance):
    """Each turn's record. A client either names the previous response, or resends the history without ids."""
    history, instructions = [], chance.randbytes(2000).hex()
    for _ in range(turns):
        key, (question, answer) = chance.randbytes(16).hex(), (chance.randbytes(250).hex() for _ in range(2))
        reply = {"role": "assistant", "content": answer}
        response = {"id": f"resp_{key}", "instructions": instructions, "output": [reply | {"id": f"msg_{key}_0"}]}
        yield (made := record_of(response, sent := [*history, {"role": "user", "content": question}]))
        history = [*sent, reply] if resends else made.input + response["output"]


@pytest.mark.parametrize("resends", [False, True])
def test_a_conversation_grows_in_line_with_its_text(url, resends):
    database = Database(url)
    for each in conversation(100, resends, random.Random(0)):
        database.put(each, 60)
    sizes = [
        execute(url, f"select sum(length({name})) from raygate_{table}")
        for name, table in [("record", "responses"), ("data", "segments")]
    ]
    assert sum(sizes) < 2 * 100 * 1000


@pytest.mark.parametrize("seed", range(3))
def test_deleting_some_turns_leaves_the_others_whole_and_the_last_leaves_nothing(url, seed):
    database, chance = Database(url), random.Random(seed)
    kept = {each.response["id"]: each for resends in (False, True) for each in conversation(6, resends, chance)}
    assert all(database.put(each, 60) for each in kept.values())
    for id in chance.sample(list(kept), len(kept)):
        assert database.get(kept) == kept
        assert database.delete(kept.pop(id).response["id"])
    assert execute(url, "select count(*) from raygate_segments") == 0


@pytest.mark.parametrize("seed", range(3))
def test_an_owners_total_is_the_size_of_what_it_has_however_responses_go(url, seed):
    def stored_size():
        records = "select length(record) as size from raygate_responses where length(record) > 0"
        rows = f"{records} union all select length(data) from raygate_segments"
        return execute(url, f"select coalesce(sum(size + {segments.ROW_BYTES}), 0) from ({rows}) as counted")

    database = Database(url)
    chance = random.Random(seed)
    turns = [*conversation(6, False, chance), *conversation(6, True, chance)]
    for _ in range(60):
        turn = chance.choice(turns)
        match chance.randrange(6):
            case 0:
                database.delete(turn.response["id"])
            case 1:
                database.put(Record(turn.response, []), 60)  # another conversation with the same id
            case 2:
                execute(url, f"update raygate_responses set expires_at = 0 where id = '{turn.response['id']}'")
                database.delete_expired()
            case _:
                database.put(turn, 60)
        assert database.read(partial(response_sizes.total_of, owner=None)) == stored_size()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_deleting_a_response_of_any_format_leaves_its_owner_a_total_of_nothing(url, version, tmp_path):
    (id,) = load_sample(url, version, tmp_path)
    database = Database(url)
    assert database.delete(id)
    assert database.read(partial(response_sizes.total_of, owner="ada")) == 0


def test_the_most_ids_that_a_request_may_name_are_looked_up(url):
    database = Database(url)
    database.put(record(), 60)
    ids = [f"resp_{number}" for number in range(MAX_MESSAGES)]
    assert list(database.get(ids, items=ids)) == ["resp_1"]


@pytest.mark.parametrize(
    "statement",
    [
        tables.heirs.select().where(tables.heirs.c.name.in_([str(number) for number in range(260_000)])),
        tables.heirs.insert().values(name="a", heir=None),
    ],
    ids=["too many values", "a broken constraint"],
)
def test_the_error_of_one_statement_is_no_outage(url, statement):
    # Writing out so many values takes a busy machine longer than a transaction may be idle.
    patient = Deadlines(idle_s=120, statement_s=130, silence_s=140, call_s=150)
    store = Store(StoreConfig(url=url), patient)
    with pytest.raises(GatewayError) as raised:
        asyncio.run(store.write(lambda connection: connection.execute(statement)))
    assert raised.value.status == 500
    assert store.state == "ok"


def test_a_newer_format_is_left_alone(url):
    Database(url).put(record(), 60)
    execute(url, "update raygate_format set version = 99")
    store = Store(StoreConfig(url=url))
    with pytest.raises(GatewayError) as raised:
        asyncio.run(store.delete("resp_1"))
    assert (raised.value.status, "version 99" in store.problem) == (503, True)
    assert execute(url, "select count(*) from raygate_responses") == 1


def test_the_default_is_a_private_file_in_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    Database(None).put(record(), 60)
    assert [stat.S_IMODE((tmp_path / each).stat().st_mode) for each in ("raygate", "raygate/responses.db")] == [
        0o700,
        0o600,
    ]


def test_an_outage_is_logged_without_secrets_and_passes(postgres, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", True)
    store = Store(StoreConfig(url=postgres.new_database()))
    asyncio.run(store.put(record()))
    postgres.stop()
    try:
        with pytest.raises(GatewayError, match="is down"):
            asyncio.run(store.put(record("resp_2")))
    finally:
        postgres.start()
    assert ("is down" in caplog.text, PASSWORD in caplog.text, "drop table" in caplog.text) == (True, False, False)
    assert (list(asyncio.run(store.get(["resp_1"]))), store.problem) == (["resp_1"], None)
    assert store.state == "ok"


def test_a_store_that_takes_no_writes_is_down_although_it_can_be_read(postgres):
    store = Store(StoreConfig(url=postgres.new_database()))
    asyncio.run(store.get(()))

    def fill_disk(connection):
        connection.exec_driver_sql("DO $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left'; END $$")

    with pytest.raises(GatewayError, match="is down"):
        asyncio.run(store.put(record(), fill_disk))
    assert asyncio.run(store.get(["resp_1"])) == {}
    assert store.why_down == "No space left"
    asyncio.run(store.put(record()))
    assert store.state == "ok"


@pytest.mark.parametrize(
    "bad", ["mysql://u:hidden@h/d", "r.db", "sqlite://r.db", "sqlite:///:memory:", "postgres://u:hidden@h:x/d"]
)
def test_a_bad_url_is_named_and_not_shown(bad):
    with pytest.raises(ConfigError, match=r"^user_config\.store\.url: ") as raised:
        read_live_config({"store": {"url": bad}}, [])
    assert "hidden" not in str(raised.value)
