"""Whose a stored thing is and how long it stays, also when an older format has stored it."""

import json
import time
import zlib

import pytest
import sqlalchemy as sql

from deployments.store import heirs, objects, tables
from deployments.store.database import Database
from deployments.store.objects import Object
from deployments.store.records import DamagedRecord
from gateway.access.keys import ANYONE, PYTHON, Key, digest_of, key_of_flag
from gateway.protocols.responses.stored import Record
from tests.store.test_database import load_sample
from tests.support.keys import key

DAY_S = 86400
ADA = Key(**key("ada"))
BOB = Key(**key("bob"))
ADMIN = Key(**key("ops", admin=True))


def flag_key(secret, place=1):
    return Key(**key_of_flag(digest_of(secret), place))


def response(id, owner, text="a"):
    return Record({"id": id, "output": [{"id": "msg_up"}]}, [{"id": "a", "content": text}], owner)


def insert(url, table, **row):
    """It names only the row's columns, so it works on an older format."""
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        connection.execute(table.insert().values(row))


def old_object(url, id, kind="file", label="", owner="ada", age_days=1, ttl_days=30, state=b'{"a":1}', has_part=True):
    created_at = time.time() - age_days * DAY_S
    times = {"created_at": created_at, "expires_at": created_at + ttl_days * DAY_S}
    insert(url, tables.objects, id=id, kind=kind, label=label, key=owner, size=2, state=state, **times)
    if has_part:
        part = {"series": "content", "position": 0, "name": "", "size": 2, "data": zlib.compress(b"{}")}
        insert(url, tables.parts, object_id=id, **part)


def old_response(url, id, owner):
    record = {"response": {"id": id, "output": []}, "input": [], "owner": owner}
    insert(url, tables.responses, id=id, expires_at=time.time() + 60, record=zlib.compress(json.dumps(record).encode()))


def listed(database, reader, kind="file"):
    found, _ = database.read(lambda at: objects.page(at, kind, reader, None, 100, True))
    return {thing.id for thing in found} - {"file-a"}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("has_own_ttl", [False, True])
def test_an_upgrade_keeps_what_nobody_gave_an_expiry(url, tmp_path, version, has_own_ttl):
    load_sample(url, version, tmp_path)
    old_object(url, "talk", kind="conversation")
    old_object(url, "deleted talk", kind="conversation", age_days=30, state=b"{}")
    old_object(url, "notes", label="user_data")
    old_object(url, "overdue but whole", label="user_data", age_days=40)
    old_object(url, "half removed", label="user_data", age_days=40, has_part=False)
    old_object(url, "its owner's expiry", label="user_data", ttl_days=7)
    old_object(url, "lines", label="batch")
    old_object(url, "results", label="batch_output")
    database = Database(url, keeps_expiry=has_own_ttl)
    assert listed(database, ADA) >= {"notes", "its owner's expiry", "lines", "results"}
    after_400_days = tables.objects.update().values(expires_at=tables.objects.c.expires_at - 400 * DAY_S)
    database.write(lambda at: at.execute(after_400_days))
    while database.delete_expired():
        pass
    kept = listed(database, ADA) | listed(database, ADA, "conversation")
    assert kept == (set() if has_own_ttl else {"talk", "notes", "overdue but whole"})
    for id in kept:
        assert database.read(lambda at, id=id: objects.read_all(at, id, "content")) == [b"{}"]


def test_the_first_secret_of_a_flag_inherits_what_was_stored_in_its_place_and_no_later_one(url, tmp_path):
    load_sample(url, 3, tmp_path)
    old_object(url, "old", label="user_data", owner="key-1")
    old_response(url, "resp_old", "key-1")
    database = Database(url)
    # A config's key may have that name too. What it stores from now on is its own.
    database.write(lambda at: objects.create(at, Object("new", "file", "key-1", time.time() + 60)))
    database.put(response("resp_new", "key-1"), 60)
    first, later, second_in_line = flag_key("first"), flag_key("later"), flag_key("other", place=2)
    for claimant in (first, later, second_in_line, first):
        database.write(lambda at, claimant=claimant: heirs.claim(at, claimant))
    ids = ["resp_old", "resp_new"]
    assert listed(database, first) == {"old"}
    assert database.get(ids, key=first).keys() == {"resp_old"}
    for stranger in (later, second_in_line):
        assert listed(database, stranger) == set()
        assert database.get(ids, key=stranger) == {}
    assert listed(database, Key(**key("key-1"))) == {"old", "new"}


def test_what_was_stored_with_no_key_is_for_admins_and_python(url, tmp_path):
    load_sample(url, 3, tmp_path)
    old_object(url, "file", label="user_data", owner=ANYONE.name)
    old_response(url, "resp_old", None)
    database = Database(url)
    database.put(response("resp_new", None), 60)
    for reader in (ANYONE, ADMIN, PYTHON):
        assert database.get(["resp_old", "resp_new"], key=reader).keys() == {"resp_old", "resp_new"}
        assert listed(database, reader) == {"file"}
    assert database.get(["resp_old", "resp_new"], key=BOB) == {}
    assert listed(database, BOB) == set()


def test_an_upstream_that_repeats_its_ids_costs_another_key_nothing(url):
    database = Database(url)
    adas = response("resp_1", "ada")
    assert database.put(adas, 60)
    assert not database.put(response("resp_1", "bob", "other"), 60)
    assert database.put(response("resp_2", "bob"), 60)
    assert database.get([], ["msg_up"], key=ADA) == {"resp_1": adas}
    assert database.get(["resp_1"], key=BOB) == {}


def test_another_key_sees_neither_the_size_nor_the_damage_of_a_response(url):
    database = Database(url)
    database.put(response("resp_1", "ada", "a" * 1000), 60)
    assert database.get(["resp_1"], body_bytes=10, key=BOB) == {}
    database.write(lambda at: at.execute(tables.responses.update().values(record=b"damaged")))
    assert database.get(["resp_1"], key=BOB) == {}
    with pytest.raises(DamagedRecord):
        database.get(["resp_1"], key=ADA)
