import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import sqlalchemy as sql

from deployments.ingress.handle_calls import HandleCalls
from deployments.store.store import Store
from deployments.usage import ledger
from gateway import GatewayError
from gateway.access.keys import digest_of, new_key
from tests.ingress.access.conftest import OPS, message_of
from tests.support.keys import key, secret
from tests.support.postgres import at_port
from tests.support.server import eventually, free_port


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return {"url": f"sqlite:///{tmp_path}/store.db"}
    return {"url": request.getfixturevalue("postgres").new_database()}


def go_down(monkeypatch):
    """Fail every call of any store, until the patch is undone."""

    async def fail(store, *_):
        raise store._judge(OSError("It is down."))

    monkeypatch.setattr(Store, "_run", fail)


def test_a_key_is_made_rotated_and_revoked_for_every_ingress_and_each_change_is_recorded(start, store):
    first = start(store=store)
    second = start(store=store)
    boss = first.create("boss", admin=True)
    old = first.create("ada", models=["cloud"], expires="30d")
    assert first.chat(old).status_code == 200
    eventually(lambda: second.chat(old).status_code == 200)
    assert second.chat(old, model="other").status_code == 404

    new = second.send(boss, "POST", "/admin/keys/ada/rotate").json()["key"]
    assert second.status_for(old) == 401
    eventually(lambda: first.status_for(old) == 401)
    assert first.status_for(new) == 200

    assert first.send(OPS, "DELETE", "/admin/keys/ada").json() == {"name": "ada", "revoked": True}
    assert first.status_for(new) == 401
    eventually(lambda: second.status_for(new) == 401)
    changes = second.send(OPS, "GET", "/admin/key_changes", name="ada").json()["data"]
    assert [(change["action"], change["by"]) for change in changes] == [
        ("revoke", "ops"),
        ("rotate", "boss"),
        ("create", "ops"),
    ]


def test_ingresses_that_make_keys_at_once_lose_none_and_share_no_name(start, store):
    gateways = [start(store=store), start(store=store)]

    def create(number):
        return gateways[number % 2].send(OPS, "POST", "/admin/keys", {"name": f"k{number // 2}"})

    with ThreadPoolExecutor(4) as threads:
        responses = list(threads.map(create, range(40)))

    assert sorted(response.status_code for response in responses) == [200] * 20 + [409] * 20
    secrets = [response.json()["key"] for response in responses if response.is_success]
    for gateway in gateways:
        eventually(lambda gateway=gateway: {gateway.status_for(made) for made in secrets} == {200})


def test_only_a_hash_is_kept_and_nothing_shows_it_or_the_secret_again(start, tmp_path, caplog):
    gateway = start()
    made = gateway.create("ada")
    gateway.chat(made)

    shown = gateway.send(OPS, "GET", "/admin/keys").text + gateway.send(OPS, "GET", "/admin/key_changes").text
    assert made not in shown + caplog.text
    assert digest_of(made) not in shown
    assert digest_of(OPS) not in shown
    saved = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*"))
    assert digest_of(made).encode() in saved
    assert made.encode() not in saved


def test_an_old_secret_lasts_for_its_grace_and_a_later_rotation_never_extends_it(start):
    gateway = start()

    def rotate(**body):
        return gateway.send(OPS, "POST", "/admin/keys/ada/rotate", body).raise_for_status().json()["key"]

    first = gateway.create("ada")
    conversation = gateway.send(first, "POST", "/v1/conversations", {}).json()["id"]
    second = rotate(grace=2)
    third = rotate(grace="1h")
    assert gateway.status_for(first) == 200
    eventually(lambda: gateway.status_for(first) == 401)
    assert gateway.status_for(second) == 200

    fourth = rotate()
    assert [gateway.status_for(made) for made in (second, third, fourth)] == [401, 401, 200]
    assert gateway.send(fourth, "GET", f"/v1/conversations/{conversation}").status_code == 200


@pytest.mark.parametrize(
    ("body", "status", "problem"),
    [
        ({}, 400, "'name': it is required"),
        ({"name": "a b"}, 400, "'name'"),
        ({"name": "ops"}, 409, "config file"),
        ({"name": "a", "team": "nobody"}, 400, "is not a team"),
        ({"name": "a", "models": ["clod"]}, 400, "is not a model"),
        ({"name": "a", "rpm": 5}, 400, "did you mean requests_per_minute"),
        ({"name": "a", "expires": "2020-01-01"}, 400, "in the past"),
        ({"name": "a", "budget": {"cost": 5, "per": "day"}}, 400, "needs a price"),
        ({"name": "a", "inherits": "key-1"}, 400, "only a key in the config file"),
        ({"name": "a", "sha256": "0" * 64}, 400, "only a key in the config file"),
    ],
)
def test_wrong_settings_make_no_key(start, body, status, problem):
    gateway = start()
    response = gateway.send(OPS, "POST", "/admin/keys", body)

    assert response.status_code == status
    assert problem in message_of(response)
    assert gateway.send(OPS, "GET", "/admin/key_changes").json()["data"] == []


def test_only_an_admin_manages_keys_and_never_those_of_the_file(start):
    gateway = start()
    ada = gateway.create("ada")
    for method, path in [
        ("GET", "/admin/keys"),
        ("POST", "/admin/keys"),
        ("POST", "/admin/keys/ada/rotate"),
        ("DELETE", "/admin/keys/ada"),
        ("GET", "/admin/key_changes"),
    ]:
        assert gateway.send(ada, method, path).status_code == 403
        assert gateway.send(None, method, path).status_code == 401
    assert gateway.send(OPS, "DELETE", "/admin/keys/ops").status_code == 409
    assert gateway.send(OPS, "POST", "/admin/keys/ops/rotate").status_code == 409
    assert gateway.send(OPS, "DELETE", "/admin/keys/no%00body").status_code == 404
    assert gateway.send(OPS, "POST", "/admin/keys/ada/rotate", {"grace": "soon"}).status_code == 400

    gateway.configure(keys=[])
    assert gateway.status_for(ada) == 200
    assert gateway.status_for(OPS) == 401


def test_the_list_has_both_kinds_in_pages(start):
    gateway = start()
    for name in ("zed", "ada", "bob"):
        gateway.create(name, requests_per_minute=5)

    first = gateway.send(OPS, "GET", "/admin/keys", limit=2).json()
    second = gateway.send(OPS, "GET", "/admin/keys", limit=2, after="bob").json()

    assert [first["has_more"], second["has_more"]] == [True, False]
    listed = [(key["name"], key["source"]) for key in first["data"] + second["data"]]
    assert listed == [("ada", "store"), ("bob", "store"), ("ops", "file"), ("zed", "store")]
    assert first["data"][0]["requests_per_minute"] == 5


def test_an_open_gateway_is_not_managed_over_http_and_its_first_key_closes_it_for_good(start):
    gateway = start(keys=...)
    assert gateway.send(None, "POST", "/admin/keys", {"name": "me", "admin": True}).status_code == 403
    assert gateway.status_for(None) == 200

    made = gateway.run(gateway.service.keys.create({"name": "ada"}, "a test"))["key"]
    assert [gateway.status_for(offered) for offered in (None, "anything", made)] == [401, 401, 200]
    assert gateway.send(None, "GET", "/admin/status").status_code == 401

    gateway.run(gateway.service.keys.revoke("ada", "a test"))
    assert gateway.status_for(None) == 401
    assert start(keys=...).status_for(None) == 401


@pytest.mark.parametrize("successor_is_in_file", [False, True])
def test_a_name_that_is_used_again_inherits_nothing(start, successor_is_in_file):
    gateway = start()
    limits = {"budget": {"tokens": 100, "per": "month"}, "requests_per_minute": 1}
    old = gateway.create("ada", **limits)
    conversation = gateway.send(old, "POST", "/v1/conversations", {}).json()["id"]
    response = gateway.send(old, "POST", "/v1/responses", {"model": "cloud", "input": "write 100"}).json()["id"]
    assert gateway.chat(old).status_code == 429
    gateway.send(OPS, "DELETE", "/admin/keys/ada")

    if successor_is_in_file:
        gateway.configure(keys=[key("ops", admin=True), key("ada", **limits)])
        new = secret("ada")
    else:
        new = gateway.create("ada", **limits)

    assert gateway.send(new, "GET", f"/v1/conversations/{conversation}").status_code == 404
    assert gateway.send(new, "GET", f"/v1/responses/{response}").status_code == 404
    own = gateway.usage(new, "/v1/usage")
    assert own["rows"] == []
    assert own["budgets"][0]["left_tokens"] == 100
    assert gateway.chat(new).status_code == 200


def test_a_stored_key_does_not_inherit_from_a_key_that_was_in_the_file(start):
    gateway = start(keys=[key("ops", admin=True), key("ada")])
    conversation = gateway.send(secret("ada"), "POST", "/v1/conversations", {}).json()["id"]
    gateway.configure(keys=[key("ops", admin=True)])

    assert gateway.send(gateway.create("ada"), "GET", f"/v1/conversations/{conversation}").status_code == 404


def test_a_revoked_keys_batch_stops_and_does_not_go_on_for_its_names_next_key(start, metered):
    gateway = start()
    old = gateway.create("ada", concurrent_requests=1)
    params = {"model": "cloud", "max_tokens": 9, "messages": [{"role": "user", "content": "slow 5"}]}
    lines = [{"custom_id": f"l{number}", "params": params} for number in range(100)]
    gateway.send(old, "POST", "/v1/messages/batches", {"requests": lines}).raise_for_status()
    eventually(lambda: metered.billed)

    gateway.send(OPS, "DELETE", "/admin/keys/ada")
    new = gateway.create("ada")
    eventually(lambda: not gateway.service.accounting.running)
    sent = len(metered.billed)
    time.sleep(1.5)

    assert len(metered.billed) == sent < 100
    assert gateway.send(new, "GET", "/v1/messages/batches").json()["data"] == []


def test_an_open_websocket_stops_with_its_key(start):
    gateway = start()
    sdk = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.create("ada"))
    with sdk, sdk.responses.connect() as socket:
        socket.send({"type": "response.create", "model": "cloud", "input": "write 5"})
        next(event for event in socket if event.type == "response.completed")
        gateway.send(OPS, "DELETE", "/admin/keys/ada")
        gateway.create("ada")

        socket.send({"type": "response.create", "model": "cloud", "input": "write 5"})
        assert socket.recv().status == 401


def test_wrong_keys_cause_no_query(start):
    gateway = start()
    gateway.create("ada")
    gateway.run(_stop_polling(gateway))
    statements = []
    engine = gateway.service.store.get()._database._engine
    sql.event.listen(engine, "before_cursor_execute", lambda _, __, statement, *___: statements.append(statement))

    assert {gateway.chat(new_key()).status_code for _ in range(200)} == {401}

    assert [statement for statement in statements if "raygate_keys" in statement] == []
    assert not len(gateway.service.accounting.recorder)
    assert len(statements) < 100


async def _stop_polling(gateway):
    async with gateway.service.catalog.access.stored._reading:
        gateway.service.catalog.access.stored.stop()


def test_known_keys_work_while_the_store_is_down_and_no_change_is_made(start, monkeypatch):
    gateway = start()
    plain = gateway.create("ada")
    budgeted = gateway.create("bob", budget={"tokens": 10**6, "per": "day"})
    books = gateway.service.accounting.budgets._ledger.books
    eventually(lambda: all(book.accounts["tokens"].owns_all for book in books.values()))

    with monkeypatch.context() as patch:
        go_down(patch)
        eventually(lambda: gateway.http.get("/health").json()["store"] == "down")
        assert [gateway.chat(made).status_code for made in (plain, budgeted, new_key())] == [200, 200, 401]
        assert gateway.send(OPS, "DELETE", "/admin/keys/ada").status_code == 503

    gateway.send(OPS, "DELETE", "/admin/keys/ada").raise_for_status()
    assert gateway.status_for(plain) == 401


def test_an_ingress_that_starts_while_the_store_is_down_does_not_open_a_closed_gateway(start, monkeypatch):
    first = start(keys=...)
    made = first.run(first.service.keys.create({"name": "ada"}, "a test"))["key"]

    with monkeypatch.context() as patch:
        go_down(patch)
        patch.setattr(Store, "get", _nothing)
        second = start(keys=...)
        with_file_keys = start()
        assert [second.status_for(offered) for offered in (None, made)] == [503, 503]
        assert [with_file_keys.status_for(offered) for offered in (None, OPS, made)] == [401, 200, 503]

    eventually(lambda: second.status_for(made) == 200)
    assert second.status_for(None) == 401


async def _nothing(*_):
    pass


def test_a_store_that_has_never_answered_leaves_a_gateway_open_only_on_loopback(start, monkeypatch):
    monkeypatch.setattr(Store, "get", _nothing)
    gateway = start(keys=..., store={"url": at_port("postgresql://raygate@127.0.0.1:1/none", free_port())})
    assert gateway.status_for(None) == 200

    gateway.replicas.http_host = "0.0.0.0"
    assert gateway.status_for(None) == 503


def test_a_restored_backup_is_noticed(start, tmp_path):
    gateway = start()
    kept = gateway.create("ada")
    with closing(sqlite3.connect(tmp_path / "store.db")) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        lost = gateway.create("bob")
        backup.backup(live)

    later = start().create("cy")  # which has the revision that the lost one had

    eventually(lambda: [gateway.status_for(made) for made in (kept, lost, later)] == [200, 401, 200])


def test_a_cost_budget_is_not_evaded_through_a_model_that_came_later_with_no_price(start):
    prices = {"cloud": {"input": 1, "output": 1}}
    gateway = start(prices=prices | {"other": prices["cloud"]})
    made = gateway.create("ada", budget={"cost": 5, "per": "day"})
    gateway.configure(prices=prices)

    assert gateway.chat(made).status_code == 200
    assert "lack a whole price for 'other'" in message_of(gateway.chat(made, model="other"))


def test_a_budget_holds_after_its_idle_book_was_closed(start, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_IDLE_BOOKS", 0)
    monkeypatch.setattr(ledger, "_IDLE_S", 0.1)
    gateway = start()
    made = gateway.create("ada", budget={"tokens": 200, "per": "month"})

    for expected in (200, 200, 429):
        assert gateway.chat(made, "write 60").status_code == expected
        eventually(lambda: not gateway.service.accounting.budgets._ledger.books)


def test_a_python_call_with_a_key_counts_as_that_keys(start):
    gateway = start(teams=[{"name": "data", "models": "cloud", "requests_per_minute": 2}])
    made = gateway.create("job", team="data")
    keyless = HandleCalls(gateway.service)
    request = {"model": "cloud", "messages": [{"role": "user", "content": "write 10"}]}
    gateway.run(keyless.whole("chat", request))
    calls = gateway.run(keyless.with_secret(made))

    gateway.run(calls.whole("chat", request))
    with pytest.raises(GatewayError, match="does not exist"):
        gateway.run(calls.whole("chat", request | {"model": "other"}))
    with pytest.raises(GatewayError, match="team 'data' has reached"):
        gateway.run(calls.whole("chat", request))
    rows = gateway.run(calls.usage({"by": "key,team"}))["rows"]
    assert [(row["key"], row["team"], row["output_tokens"]) for row in rows] == [("job", "data", 10)]
    for wrong in ("", "wrong"):
        with pytest.raises(GatewayError, match="not valid"):
            gateway.run(keyless.with_secret(wrong))


def refusal_of(gateway, **changes):
    gateway.run(gateway.service.configure(gateway.user_config | changes))
    return gateway.service.catalog.config_error


@pytest.mark.parametrize("is_turned_off", [False, True])
def test_a_change_of_the_store_does_not_open_a_gateway_that_its_keys_have_closed(start, tmp_path, is_turned_off):
    gateway = start(keys=...)
    made = gateway.run(gateway.service.keys.create({"name": "ada"}, "a test"))["key"]
    other = None if is_turned_off else {"url": f"sqlite:///{tmp_path}/other.db"}

    assert "Add `keys: []`" in refusal_of(gateway, store=other)
    assert [gateway.status_for(offered) for offered in (None, made)] == [401, 200]

    gateway.configure(store=other, keys=[])
    eventually(lambda: gateway.status_for(made) == 401)
    assert gateway.status_for(None) == 401


def test_a_gateway_whose_store_was_deleted_starts_closed_and_says_how_to_open_it(start, tmp_path, caplog):
    caplog.set_level("WARNING", "ray.serve")  # a test of the commands may have raised it
    first = start(keys=...)
    first.run(first.service.keys.create({"name": "ada"}, "a test"))
    first.configure(keys=[], store=None)
    for file in tmp_path.glob("store.db*"):
        file.unlink()

    assert start(keys=...).status_for(None) == 401

    (note,) = eventually(lambda: {record.args[0] for record in caplog.records if "lost its keys" in record.msg})
    note.unlink()
    assert start(keys=...).status_for(None) == 200


def test_a_misspelt_key_under_a_guard_is_refused_in_a_change_and_reported_after_a_start(start, mock):
    def guarding(*names):
        return [{"name": "pii", "url": mock.url("guard"), "keys": list(names)}]

    gateway = start()
    gateway.create("ada")
    gateway.create("gone")
    gateway.send(OPS, "DELETE", "/admin/keys/gone").raise_for_status()
    assert "guard 'pii': keys: no key is named 'adda'" in refusal_of(gateway, guards=guarding("ops", "adda"))
    assert "no key is named 'jwt:ada'" in refusal_of(gateway, guards=guarding("jwt:ada"))
    assert refusal_of(gateway, guards=guarding("ops", "ada", "gone", "(python)")) is None

    early = start(guards=guarding("bob"))
    eventually(lambda: "The guard 'pii' names 'bob', which is no key." in early.send(OPS, "GET", "/admin/status").text)
    assert refusal_of(early, aliases={}) is None
    early.create("bob")
    assert "which is no key" not in early.send(OPS, "GET", "/admin/status").text
