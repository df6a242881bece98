"""The store, on a SQLite file and on a real PostgreSQL server."""

import asyncio
import json
import logging
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sql

from deployments.store.database import FORMAT_VERSION, Database
from deployments.store.store import Store
from gateway import GatewayError
from gateway.config.live import StoreConfig, read_live_config
from gateway.errors import ConfigError
from gateway.protocols.responses.stored import Record
from tests.support.postgres import PASSWORD

SAMPLES = Path(__file__).parents[1] / "store_formats"
ODD_TEXT = "'); drop table x; --\0 🦙"


def record(id="resp_1"):
    return Record({"id": id, "output": []}, [{"id": "a", "content": ODD_TEXT}])


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    given = (
        f"sqlite:///{tmp_path}/a b/r.db"
        if request.param == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )
    return StoreConfig(url=given).url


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


def test_an_expired_record_is_gone_at_once_and_then_removed(url, monkeypatch):
    database, later = Database(url), time.time() + 100
    database.put(record("old"), 50)
    database.put(record("new"), 500)
    monkeypatch.setattr(time, "time", lambda: later)
    assert list(database.get(["old", "new"])) == ["new"]
    database.delete_expired()
    assert execute(url, "select count(*) from raygate_responses") == 1


def test_replicas_that_start_together_share_one_store(url):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda index: Database(url).put(record(str(index)), 60), range(8)))
    assert len(Database(url).get(list("01234567"))) == 8
    assert execute(url, "select version from raygate_format") == FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens_whole(url, version, tmp_path):
    (tmp_path / "a b").mkdir()
    dump = (SAMPLES / f"v{version}.{sql.make_url(url).get_backend_name()}.sql").read_text()
    execute(url, *dump.split(";\n")[:-1])
    expected = Record(**json.loads((SAMPLES / f"v{version}.json").read_text()))
    assert Database(url).get([expected.response["id"]]) == {expected.response["id"]: expected}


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


@pytest.mark.parametrize(
    "bad", ["mysql://u:hidden@h/d", "r.db", "sqlite://r.db", "sqlite:///:memory:", "postgres://u:hidden@h:x/d"]
)
def test_a_bad_url_is_named_and_not_shown(bad):
    with pytest.raises(ConfigError, match=r"^user_config\.store\.url: ") as raised:
        read_live_config({"store": {"url": bad}}, [])
    assert "hidden" not in str(raised.value)
