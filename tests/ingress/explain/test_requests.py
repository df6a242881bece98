"""What `/admin/requests` says of a request's way and its time."""

import sqlite3
from pathlib import Path

import httpx
import pytest
from ray.exceptions import ActorDiedError

from gateway.explain.texts import list_text, request_text
from tests.ingress.explain.conftest import AGENT, KEYS, admin, chat
from tests.support.keys import bearer, key, secret
from tests.support.replies import user
from tests.support.scripted import script


def ids(http, **query):
    return [request["id"] for request in admin(http, "requests", **query)["data"]]


def test_the_phases_cover_the_whole_time_and_a_wait_is_in_its_own(server, http, mock):
    mock.answer("guard", 0.2, {"action": "NONE"})
    server.configure(guards=[{"name": "slow", "url": f"{mock.url('guard')}/check"}])
    id = chat(http, "bob", "scripted", script(" a", repeat=5, wait_s=0.3, pace_s=0.1))

    request = admin(http, f"requests/{id}")
    phases = request["phases"]
    assert (request["key"], request["model"], request["outcome"]) == ("bob", "scripted", "ok")
    assert sum(phases.values()) == pytest.approx(request["total_s"], abs=0.001)
    assert phases["guards_s"] >= 0.2
    assert phases["queue_s"] + phases["prompt_s"] >= 0.29
    assert phases["generate_s"] >= 0.3
    assert phases["model_start_s"] == phases["failover_s"] == 0
    assert "waiting for guards" in request_text(request)


def test_time_in_the_engine_with_no_token_is_not_blamed_on_the_queue(server, http):
    chat(http, "bob", "scripted", script("a"))  # so that nothing is left to start
    body = {"model": "scripted", "messages": user(script("a", wait_s=60))}
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/chat/completions", json=body, headers=bearer("bob") | {"x-request-id": "left"}, timeout=2)

    request = admin(http, "requests/left")
    assert request["outcome"] == "cancelled"
    assert request["timeline"][-1]["phase"] == "engine"
    assert request["phases"]["engine_s"] > request["phases"]["queue_s"]


def test_a_failover_has_its_cause(server, http):
    server.handles["scripted"].failures.append(ActorDiedError())
    request = admin(http, f"requests/{chat(http, 'bob', 'scripted', script('a b', pace_s=0.01))}")

    (failover,) = request["failovers"]
    assert "replica was lost" in failover["cause"]
    assert request["outcome"] == "ok"
    assert "failover" in [span["phase"] for span in request["timeline"]]
    assert failover["cause"] in request_text(request)


def test_each_fallback_has_its_cause_and_no_upstreams_words(server, http, mock):
    mock.answer("chat", {"error": {"message": "Your secret prompt broke us."}}, status=500)
    server.configure(fallbacks={"chat": ["scripted-short", "anthropic"]}, aliases={"best": "chat"})
    chat(http, "bob", "scripted-short", "Hi")  # so that its window is known
    request = admin(http, f"requests/{chat(http, 'bob', 'best', 'word ' * 400)}")

    assert [(fallback["model"], fallback["cause"]) for fallback in request["fallbacks"]] == [
        ("chat", "The upstream failed with status 500."),
        ("scripted-short", "The prompt is too long for the model."),
    ]
    assert (request["asked"], request["model"], request["replica"]) == ("best", "anthropic", None)
    assert "127.0.0.1" in request["backend"]
    assert request["phases"]["failed_attempt_s"] > 0
    assert request["phases"]["upstream_s"] > 0


def test_the_list_filters_and_pages(server, http):
    keys = [*KEYS, key("flo", team="search", requests_per_minute=1)]
    server.configure(keys=keys, teams=[{"name": "search"}])
    slow = chat(http, "ada", "scripted", script("a", wait_s=1.5))
    relayed = chat(http, "flo", "chat", "Hi")
    limited = chat(http, "flo", "chat", "Hi")
    unknown = chat(http, "bob", "no\0such", "Hi")

    assert ids(http) == [unknown, limited, relayed, slow]
    assert ids(http, key="ada") == ids(http, model="scripted") == [slow]
    assert slow in ids(http, slower_than=1.4)
    assert slow in ids(http, first_token_slower_than=1.4)
    assert ids(http, slower_than=1000) == ids(http, until="1h") == []
    assert ids(http, team="search") == [limited, relayed]
    assert ids(http, outcome="rate_limited") == [limited]
    first = admin(http, "requests", limit=3)
    assert ids(http, before=first["next"]) == [slow]
    assert list_text(first["data"]).count("\n") == 4
    assert "\0" not in request_text(admin(http, f"requests/{unknown}"))


def test_a_clients_own_id_may_be_odd_and_may_repeat(http):
    for name in ("ada", "bob"):
        chat(http, name, "scripted", script("a"), id="job/7 'x'")
    latest = admin(http, "requests/job%2F7%20'x'")
    assert (latest["key"], latest["others_with_id"], latest["has_capture"]) == ("bob", 1, False)
    assert admin(http, "requests/job%2F7%20'x'", key="ada")["has_capture"]


def test_a_key_in_the_query_is_no_filter(http):
    id = chat(http, "bob", "scripted", script("a"))
    assert [
        request["id"] for request in http.get("/admin/requests", params={"key": secret("root")}).json()["data"]
    ] == [id]


@pytest.mark.parametrize(
    ("path", "name", "status", "words"),
    [
        ("requests", "ada", 403, "admin"),
        ("requests/a", "ada", 403, "admin"),
        ("cache_misses", "ada", 403, "admin"),
        ("requests/none", "root", 404, "x-request-id"),
        ("requests?outcome=fine", "root", 400, "outcome"),
        ("requests?slower_than=nan", "root", 400, "slower_than"),
        ("requests?since=yesterday", "root", 400, "since"),
        ("requests?modle=a", "root", 400, "modle"),
    ],
)
def test_a_refusal_says_why(http, path, name, status, words):
    response = http.get(f"/admin/{path}", headers=bearer(name))
    assert (response.status_code, words in response.text) == (status, True)


def test_with_no_store_the_routes_say_so_and_requests_are_served(server, http):
    server.configure(store=None, keys=[KEYS[0]])
    body = {"model": AGENT, "messages": [{"role": "user", "content": "word " * 99}]}
    assert http.post("/v1/chat/completions", json=body, headers=bearer("root")).status_code == 200
    for path in ("/admin/requests", "/v1/captures"):
        assert "store: null" in http.get(path, headers=bearer("root")).text


def test_without_capture_no_word_of_a_prompt_or_a_reply_is_stored(server, http):
    chat(http, "bob", AGENT, "marzipan " * 99 + script("nougat"))
    assert admin(http, "requests")["data"][0]["cache_miss"]["reason"] == "new"

    file = Path(server.service.store.get().file)
    stored = b"".join(path.read_bytes() for path in file.parent.glob("store.db*"))
    assert b"marzipan" not in stored
    assert b"nougat" not in stored
    assert sqlite3.connect(file).execute("select count(*) from raygate_capture_data").fetchone() == (0,)
