"""A request from arrival to accounting: what each stage refuses, and what is tried after a failure."""

import time

import pytest
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError

from tests.support.keys import bearer, key
from tests.support.protocols import NAMES, ask, seen_by_client, seen_whole
from tests.support.replies import user
from tests.support.scripted import script
from tests.support.server import eventually
from tests.support.upstream_replies import chunk, sse, stream

CHAT = "/v1/chat/completions"


def chat(http, text, model="scripted", headers=None, **fields):
    return http.post(CHAT, json={"model": model, "messages": user(text)} | fields, headers=headers)


def entry_of(server, reply):
    return server.logged(reply.headers["request-id"])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("protocol", NAMES)
def test_a_reply_is_generated_and_accounted_for(server, http, protocol, streamed):
    reply = ask(http, protocol, "scripted", script("one two three"), streamed)
    seen = seen_by_client(protocol, reply.content) if streamed else seen_whole(protocol, reply.json())
    assert seen.text == "one two three"
    entry = entry_of(server, reply)
    assert (entry["model"], entry["outcome"], entry["output_tokens"]) == ("scripted", "ok", 4)


def test_the_middle_of_a_scripted_reply_takes_the_fast_path(server, http):
    def fast_steps():
        return server.run(server.handles["scripted"].target.probe())["fast_steps"]

    before = fast_steps()
    assert chat(http, script(" tea", repeat=50)).json()["usage"]["completion_tokens"] == 51
    assert fast_steps() - before == 49  # all but the first and the last


@pytest.mark.parametrize(
    ("body", "status", "asked", "model"),
    [
        ({"model": 7}, 400, None, None),
        ({"model": "nobody"}, 404, "nobody", None),
        ({"model": "scripted", "messages": 7}, 400, "scripted", "scripted"),
        ({"model": "scripted", "messages": user("tea " * 3000)}, 400, "scripted", "scripted"),
    ],
    ids=["read", "route", "prepare", "fit"],
)
def test_a_refusal_is_logged_with_what_was_known_by_then(server, http, body, status, asked, model):
    entry = entry_of(server, http.post(CHAT, json=body))
    assert (entry["status"], entry["asked"], entry["model"]) == (status, asked, model)


def test_limits_come_before_the_body_is_parsed(server, http):
    server.configure(keys=[key("ann", requests_per_minute=1)])
    assert [http.post(CHAT, content=b"{", headers=bearer("ann")).status_code for _ in range(2)] == [400, 429]


def test_a_client_that_leaves_stops_the_engine_and_is_charged(server, http):
    request = {"model": "scripted", "messages": user(script("one two", then="hang")), "stream": True}
    with http.stream("POST", CHAT, json=request) as reply:
        lines = reply.iter_lines()
        assert any("two" in line for line in lines)
    eventually(lambda: server.run(server.handles["scripted"].target.probe())["running"] == 0)
    entry = entry_of(server, reply)
    assert (entry["outcome"], entry["output_tokens"]) == ("cancelled", 2)


def test_a_lost_replica_is_tried_again_and_a_full_queue_is_not(server, http):
    failures = server.handles["scripted"].failures
    failures.append(RayActorError())
    assert entry_of(server, chat(http, script("a")))["failovers"] == 1
    failures.append(BackPressureError(num_queued_requests=1, max_queued_requests=1))
    assert chat(http, script("a")).json()["error"]["code"] == "overloaded"


def test_max_failovers_bounds_the_retries(server, http):
    server.configure(max_failovers=0)
    server.handles["scripted"].failures.append(RayActorError())
    assert chat(http, script("a")).json()["error"]["code"] == "replica_lost"


def test_a_resumed_request_waits_for_room(server, http):
    full = BackPressureError(num_queued_requests=1, max_queued_requests=1)
    server.handles["scripted"].failures += [RayActorError(), full]
    assert chat(http, script("a")).json()["choices"][0]["message"]["content"] == "a"


@pytest.mark.parametrize(
    ("answer", "status", "answered_by", "cools_down"),
    [
        ({"error": {"message": "Bad."}}, 400, "cloud", False),
        ({"error": {"message": "Down."}}, 500, "scripted", True),
        ({"error": {"message": "Whose key?"}}, 401, "scripted", True),
        (sse(chunk(reason="error")), 200, "scripted", False),
    ],
    ids=["the caller's fault", "the model's", "the operator's", "one reply's"],
)
def test_whose_fault_it_is_decides_the_fallback(server, http, mock, answer, status, answered_by, cools_down):
    server.configure(fallbacks={"cloud": ["scripted"]})
    upstream = server.service.catalog.upstreams.named["cloud"]
    mock.answer("cloud", answer, status=status)
    try:
        reply = ask(http, "anthropic", "cloud", script("a"))
        assert (entry_of(server, reply)["model"], upstream.is_cooling_down) == (answered_by, cools_down)
    finally:
        upstream.pool.succeeded(*upstream.pool.backends, time.time())


def test_a_local_failure_falls_back_to_an_upstream(server, http, mock):
    server.configure(fallbacks={"scripted": ["cloud"]})
    mock.answer("cloud", stream("chat", calls=[]))
    entry = entry_of(server, chat(http, script(then="raise"), stream=True))
    assert (entry["asked"], entry["model"], entry["fallbacks"], entry["outcome"]) == ("scripted", "cloud", 1, "ok")
