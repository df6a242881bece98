"""Responses count against their key's `stored_bytes`, and an operator hears of a disk that is nearly full."""

import shutil
from types import SimpleNamespace

import openai
import pytest

from deployments.store import current
from tests.ingress.responses.test_background import ended, start
from tests.support.scripted import script
from tests.support.server import eventually
from tests.support.stored_work import sdk_for


@pytest.fixture
def small_store(server, tmp_path):
    server.configure(store={"url": f"sqlite:///{tmp_path}/store.db"}, limits={"stored_bytes": 4000})


def fill(sdk):
    """Return the ids of the responses that are stored, and the first response that is not."""
    ids = []
    for number in range(200):
        response = sdk.responses.create(model="scripted", input=script(str(number)))
        if not response.store:
            return ids, response
        ids.append(response.id)
    pytest.fail("Every response was stored.")


def test_past_the_limit_a_response_is_answered_and_says_that_it_is_not_stored(server, sdk, small_store):
    ids, unstored = fill(sdk)
    assert unstored.output_text == str(len(ids))
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(unstored.id)
    *_, last = sdk.responses.create(model="scripted", input=script("a"), stream=True)
    assert last.response.store is False
    assert server.service.store.state == "ok"
    assert sdk_for(server, "bob").responses.create(model="scripted", input=script("a")).store

    for id in ids:
        sdk.responses.delete(id)
    assert len(fill(sdk)[0]) >= len(ids) - 1 > 0


def test_responses_that_nobody_asked_to_keep_leave_room_for_files(server, sdk, tmp_path):
    server.configure(store={"url": f"sqlite:///{tmp_path}/store.db"}, limits={"stored_bytes": 30_000})
    assert "stored_bytes" not in (server.service.store.room_for_responses.warning or "")
    fill(sdk)
    assert "key 'ada' are not stored" in server.service.store.warning
    assert sdk.files.create(file=b"a" * 500, purpose="user_data").bytes == 500


def test_what_must_be_stored_is_refused_before_a_model_runs(server, sdk, small_store):
    conversation = sdk.conversations.create().id
    with pytest.raises(openai.APIStatusError):
        for _ in range(20):
            sdk.responses.create(model="scripted", input=script("a"), store=True)
    engine = server.handles["scripted"].target
    served = server.run(engine.probe())["served"]
    for demand in ({"store": True}, {"background": True}, {"conversation": conversation}):
        with pytest.raises(openai.APIStatusError) as raised:
            sdk.responses.create(model="scripted", input=script("a"), **demand)
        assert raised.value.code == "storage_full"
    assert server.run(engine.probe())["served"] == served
    with pytest.raises(openai.APIStatusError, match="may take up to 4000 bytes"):
        sdk.files.create(file=b"a", purpose="user_data")


def test_the_events_of_a_background_response_count_too(sdk, small_store):
    id = ended(sdk, start(sdk, pace_s=0.002).id).id
    assert fill(sdk)[0] == []
    sdk.responses.delete(id)
    assert fill(sdk)[0] != []


def test_too_many_item_references_are_refused_and_are_no_outage(server, sdk):
    references = [{"id": f"msg_{number:032x}_0"} for number in range(70_000)]
    with pytest.raises(openai.BadRequestError, match="up to 16384 stored items"):
        sdk.post("/responses", body={"model": "scripted", "input": references}, cast_to=object)
    assert server.service.store.state == "ok"


def test_the_warning_names_a_disk_that_is_nearly_full(server, tmp_path, monkeypatch):
    disk = SimpleNamespace(total=100 << 30, free=5 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(current, "_FIRST_UPKEEP_PAUSE_S", 0.02)
    monkeypatch.setattr(current, "_UPKEEP_PERIOD_S", 0.02)
    server.configure(store={"url": f"sqlite:///{tmp_path}/store.db"})
    assert f"5.0 GiB are free in {tmp_path}" in eventually(lambda: server.service.store.warning)
    disk.free = 50 << 30
    eventually(lambda: server.service.store.warning is None)


def test_the_warning_says_why_the_store_is_down(server, tmp_path):
    (tmp_path / "store.db").write_text("This is no database. " * 100)
    server.configure(store={"url": f"sqlite:///{tmp_path}/store.db"})
    eventually(lambda: server.service.store.warning == "The store is down: file is not a database.")
