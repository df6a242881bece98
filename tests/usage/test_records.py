"""What a request leaves in the store, and the routes that report it."""

import csv
import io
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sql

from deployments.store import tables
from deployments.usage import recorder
from gateway.relay.usage import UsageCounter
from gateway.usage.days import day_of
from tests.support.protocols import NAMES, ask, asking, send
from tests.support.replies import user
from tests.support.scripted import script
from tests.support.server import eventually
from tests.support.upstream_replies import DONE, chunk, reply, sse, stream, values_in
from tests.usage.conftest import rows_of

SAY = script("one two three")


def records_in(server):
    server.run(server.service.accounting.recorder.flush())
    return server.run(server.service.store.get().read(lambda at: at.execute(sql.select(tables.usage)).mappings().all()))


def test_totals_are_what_clients_were_told_in_every_protocol(as_):
    told = []
    for protocol in NAMES:
        for streams in (False, True):
            request = asking(protocol, SAY) | ({"stream_options": {"include_usage": True}} if streams else {})
            answer, counter = send(as_("ada"), protocol, "mini", request, streams).raise_for_status(), UsageCounter()
            for value in values_in(answer.content) if streams else [answer.json()]:
                counter.read(value)
            told.append(counter.usage)
    embedded = as_("bob").post("/v1/embeddings", json={"model": "embed", "input": ["a b", "c"]}).json()["usage"]
    inputs, outputs = sum(each.prompt_tokens for each in told), sum(each.output_tokens for each in told)
    assert [tuple(row.values()) for row in rows_of(as_("ops"), "key,model")] == [
        ("ada", "scripted", 8, 0, inputs, 0, outputs, 0, pytest.approx((inputs + 2 * outputs) / 1000), 0),
        ("bob", "embed", 1, 0, embedded["prompt_tokens"], 0, 0, 0, 0, 0),
    ]


def test_a_record_has_its_backend_outcome_and_times_and_no_text(server, as_, mock):
    body = reply("chat", text="a private answer")[1]
    mock.answer("cloud", body | {"usage": body["usage"] | {"completion_tokens_details": {"reasoning_tokens": 7}}})
    request = {"model": "cloud", "messages": user("a private question"), "user": "lin"}
    as_("ada").post("/v1/chat/completions", json=request, headers={"x-request-id": "r1"}).raise_for_status()
    ask(as_("ada"), "chat", "scripted", script("a", then="raise"), stream=True)
    ask(as_("ada"), "chat", "no-such-model")
    for unrecorded in (as_("ada").get("/v1/models"), as_("ada").post("/tokenize", json={"prompt": "a"})):
        unrecorded.raise_for_status()
    assert ask(as_("stranger"), "chat", "cloud").status_code == 401
    first, failed, refused = map(dict, records_in(server))
    assert (abs(first.pop("time") - time.time()) < 30, 0 < first.pop("total_s") < 30) == (True, True)
    assert first == first | {
        "request_id": "r1",
        "key": "ada",
        "end_user": "lin",
        "model": "cloud",
        "outcome": "ok",
        "status": 200,
        "input_tokens": 100,
        "cached_tokens": 64,
        "output_tokens": 20,
        "reasoning_tokens": 7,
        "failures": 0,
        "backend": mock.url("cloud").split("/")[2],
        "cost": pytest.approx((36 * 10 + 64 + 20 * 100) / 1e6),
    }
    assert (failed["outcome"], failed["output_tokens"], failed["first_token_s"] > 0) == ("error", 1, True)
    assert (refused["outcome"], refused["model"], refused["failures"]) == ("refused", "", 1)
    files = Path(server.user_config["store"]["url"].removeprefix("sqlite:///")).parent.glob("store.db*")
    stored = b"".join(file.read_bytes() for file in files)
    assert (b"lin" in stored, b"private" in stored) == (True, False)


def test_the_end_user_comes_from_the_protocols_field_unless_the_header_names_one(server, as_):
    server.configure(usage={"user_header": "X-User"})
    http, named = as_("ada"), [("chat", {"user": " a "}), ("responses", {"safety_identifier": "b", "user": "no"})]
    for protocol, fields in [*named, ("anthropic", {"metadata": {"user_id": "c"}}), ("gemini", {})]:
        send(http, protocol, "scripted", asking(protocol, SAY) | fields).raise_for_status()
    for name in ("Zoë".encode(), b""):
        request = {"model": "scripted", "prompt": SAY, "user": "d"}
        http.post("/v1/completions", json=request, headers={"x-user": name}).raise_for_status()
    assert [row["user"] for row in rows_of(as_("ops"), "user")] == [None, "Zoë", "a", "b", "c", "d"]


def test_a_name_stays_text_in_json_csv_and_a_table(as_):
    names = ["=1+1", "@SUM(A1)", "-2", "+3", 'a,"b";=c', "x\r\n=y\0\x1b[2J", "'); drop table x; --", "é" * 9000]
    for name in names:
        as_("ada").post("/v1/completions", json={"model": "scripted", "prompt": SAY, "user": name}).raise_for_status()
    ops, shown = as_("ops"), [row["user"] for row in rows_of(as_("ops"), "user")]
    assert ({*names[:5], names[6]} < {*shown}, len(shown), max(map(len, shown))) == (True, len(names), 256)
    text = ops.get("/admin/usage?by=user", headers={"accept": "text/csv"}).text
    assert [row["requests"] for row in csv.DictReader(io.StringIO(text))] == ["1"] * len(names)
    for separator in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))] == []
    lines = ops.get("/admin/usage?by=user&format=table").text.split("\n")
    assert (len(lines), all(map(str.isprintable, lines)), lines[-2].split()[:2]) == (11, True, ["(total)", "8"])


def test_an_ordinary_key_reads_only_its_own_rows(as_):
    for name in ("ada", "bob", "bob"):
        ask(as_(name), "chat", "scripted", SAY)
    assert [as_("ada").get(f"/admin/{name}").status_code for name in ("usage", "traffic", "status")] == [403] * 3
    for since in ("7d", "1h"):
        own = rows_of(as_("ada"), "key,day", "/v1/usage", key="bob", since=since)
        assert [(row["key"], row["day"], row["requests"]) for row in own] == [("ada", day_of(time.time()), 1)]
    assert [row["requests"] for row in rows_of(as_("ops"), "")] == [3]


@pytest.mark.parametrize(
    "query", ["by=key_id", "since=soon", "until=2027-02-30", "since=1h&until=2h", "format=xml", "model=a"]
)
def test_a_bad_query_names_its_parameter(as_, query):
    answer = as_("ops").get(f"/admin/usage?{query}")
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, query.partition("=")[0])


def test_a_client_that_leaves_is_charged_for_what_was_made(server, as_):
    request = {"model": "scripted", "prompt": script("a b c", group=3, then="hang"), "stream": True}
    with as_("ada").stream("POST", "/v1/completions", json=request) as answer:
        assert next(lines := answer.iter_lines()) and lines
    (record,) = eventually(lambda: records_in(server))
    assert (record["outcome"], record["failures"], record["output_tokens"]) == ("cancelled", 0, 3)


@pytest.fixture
def claude(server, mock):
    """An upstream that says how long its prompt is before it has any output."""
    settings = {"protocol": "anthropic", "base_url": mock.url("claude"), "rest_s": 0}
    server.configure(upstreams=server.user_config["upstreams"] | {"claude": settings}, fallbacks={"claude": "cloud"})
    return reply("anthropic", thought="", calls=[])[0]


def test_a_fallback_is_not_charged_for_the_attempt_before_it(as_, mock, claude):
    mock.answer("claude", sse(claude[0], {"type": "error", "error": {"type": "overloaded_error"}}, named=True))
    mock.answer("cloud", stream("chat"))
    ask(as_("ada"), "anthropic", "claude", stream=True)
    assert [tuple(row.values())[:6] for row in rows_of(as_("ops"), "model")] == [("cloud", 1, 0, 100, 64, 20)]


def test_output_that_an_upstream_did_not_count_is_estimated(server, as_, mock, claude):
    mock.answer("claude", sse(*claude[:3], *claude[3:4] * 300, named=True))
    ask(as_("ada"), "anthropic", "claude", stream=True)
    mock.answer("cloud", reply("chat", thought="", text="word" * 300, calls=[])[1] | {"usage": None})
    ask(as_("ada"), "chat", "cloud")
    assert [(each["estimated"], 300 <= each["output_tokens"] < 400) for each in records_in(server)] == [
        (True, True)
    ] * 2


def test_a_cancelled_background_response_is_no_failure(server, as_):
    request = {"model": "scripted", "input": script(" a", repeat=999, pace_s=0.02), "background": True}
    made = as_("ada").post("/v1/responses", json=request).json()
    as_("ada").post(f"/v1/responses/{made['id']}/cancel").raise_for_status()
    assert [each["outcome"] for each in eventually(lambda: records_in(server))] == ["cancelled"]


def test_a_report_says_that_records_wait_for_a_store_that_takes_no_writes(server, as_, monkeypatch):
    monkeypatch.setattr(recorder, "_FLUSH_S", 0.2)
    assert as_("ops").get("/admin/usage").json()["incomplete"] is False
    with closing(sqlite3.connect(server.user_config["store"]["url"].removeprefix("sqlite:///"))) as other:
        other.execute("BEGIN IMMEDIATE")
        assert ask(as_("ada"), "chat", "scripted", SAY).is_success
        assert as_("ops").get("/admin/usage").json()["incomplete"] is True


def test_a_clean_stop_loses_no_record(server, new_ingress, as_, mock, monkeypatch):
    monkeypatch.setattr(recorder, "_PERIOD_S", 3600)
    mock.answer("cloud", stream("chat"))
    with new_ingress(store=server.user_config["store"]) as other:
        ask(as_("ada", other), "chat", "cloud", stream=True)
        assert (other.run(other.service.drain()), len(rows_of(as_("ops")))) == (0, 1)
        other.service.pipeline._is_draining = False
        ask(as_("bob", other), "chat", "cloud", stream=True)
        assert len(rows_of(as_("ops"))) == 1
    assert len(rows_of(as_("ops"))) == 2


def test_records_wait_in_a_bounded_queue_while_the_store_is_down(server, as_, mock, postgres, monkeypatch):
    monkeypatch.setattr(recorder, "_MAX_RECORDS", 5)
    monkeypatch.setattr(recorder, "_BATCH_RECORDS", 2)
    server.configure(store={"url": postgres.new_database()})
    mock.answer("cloud", stream("chat"))
    assert rows_of(ops := as_("ops")) == []
    postgres.stop()
    try:
        assert [ask(ops, "chat", "cloud", stream=True).status_code for _ in range(9)] == [200] * 9
        assert (ops.get("/admin/usage").status_code, ops.get("/health").json()["store"]) == (503, "down")
        assert len(server.service.accounting.recorder) == 5
    finally:
        postgres.start()
    assert ([(row["requests"], row["output_tokens"]) for row in rows_of(ops)], len(records_in(server))) == (
        [(9, 180)],
        5,
    )


def test_an_upstreams_absurd_count_blocks_no_record(server, as_, mock):
    usage = {"prompt_tokens": 2**53 - 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 2**53 - 1}}
    mock.answer("cloud", sse(chunk({"content": "a"}, "stop") | {"usage": usage}) + DONE)
    ask(as_("ada"), "chat", "cloud", stream=True)
    assert [(row["input_tokens"], row["cost"] > 0) for row in rows_of(as_("ops"))] == [(2**32, True)]


def test_records_expire_and_their_sums_stay(server, as_):
    ask(as_("ada"), "chat", "scripted", SAY)
    assert len(records_in(server)) == 1
    server.configure(usage={"ttl_s": 0})
    eventually(lambda: not records_in(server))
    assert [row["requests"] for since in ("30d", "1m") for row in rows_of(as_("ops"), since=since)] == [1, 1]


def test_with_the_store_off_requests_are_served_and_the_report_says_why_not(server, as_):
    server.configure(store=None)
    assert ask(as_("ada"), "chat", "scripted", SAY).status_code == 200
    assert "store: null" in as_("ops").get("/admin/usage").json()["error"]["message"]


def test_traffic_has_streams_that_are_still_open(server, as_):
    def figures():
        return as_("ops").get("/admin/traffic").json()["models"].get("scripted", {})

    server.service.accounting.traffic.__init__()
    http, request = as_("ada"), {"model": "scripted", "stream": True, "max_tokens": 99}
    server.configure(heartbeat_s=0.05)
    with (
        http.stream("POST", "/v1/completions", json=request | {"prompt": script(" a", repeat=50, then="hang")}),
        http.stream("POST", "/v1/completions", json=request | {"prompt": script("a", wait_s=60)}),
    ):
        now = eventually(lambda: (now := figures()).get("output_tokens_per_s") and now)
    assert (now["waiting"], now["requests_per_s"], now["first_token_p50_s"] > 0) == (1, 0, True)
