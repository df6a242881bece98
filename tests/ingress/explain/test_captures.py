"""What is captured, who can read it, and what a store in trouble does to it."""

import json
import random
import sqlite3
import time

import pytest

from deployments.captures import writer
from gateway.config.reading import read_live_config
from gateway.errors import ConfigError
from tests.ingress.explain.conftest import AGENT, KEYS, admin, captured, chat
from tests.ingress.guards.conftest import ADDRESS
from tests.support.keys import bearer, key
from tests.support.protocols import NAMES, asking, next_turn, send
from tests.support.scripted import script
from tests.support.server import eventually
from tests.support.upstream_replies import CALLS, TEXT, THOUGHT

TOOLS = {"read": {"type": "object", "properties": {"path": {"type": "string"}}}}
CALL = '<think>\nHm.\n</think>\n\nOne moment.\n<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'


def calls_in(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def problems(http):
    return " ".join(problem["message"] for problem in admin(http, "status")["problems"])


@pytest.fixture
def engine(server, monkeypatch):
    """The ids of each prompt that the engine has got, and the engine's tokenizer."""
    llm = server.handles[AGENT].target._engine._llm
    generate = llm.generate
    prompts = []

    def note(prompt, *arguments, **options):
        prompts.append(list(prompt["prompt_token_ids"]))
        return generate(prompt, *arguments, **options)

    monkeypatch.setattr(llm, "generate", note)
    return prompts, llm._tokenizer


@pytest.mark.parametrize("protocol", NAMES)
def test_a_local_capture_has_the_exact_ids_and_gives_the_same_prompt_again_as_a_chat(http, engine, protocol):
    prompts, tokenizer = engine
    http.headers.update(bearer("ada"))
    request = asking(protocol, script(CALL), TOOLS, max_tokens=999)
    first = send(http, protocol, AGENT, request).json()
    send(http, protocol, AGENT, next_turn(protocol, request, first), stream=True)

    lines = captured(http, "ada")
    assert [line["prompt_token_ids"] for line in lines] == prompts
    line = lines[1]
    assert tokenizer.decode(line["token_ids"]) == CALL + tokenizer.eos_token
    assert [message["role"] for message in line["messages"]] == ["user", "assistant", "tool", "assistant"]
    reply = line["messages"][-1]
    assert (reply["reasoning_content"].strip(), reply["content"].strip()) == ("Hm.", "One moment.")
    assert calls_in(reply) == [("read", {"path": "a"})]
    assert (line["finish_reason"], line["logprobs"]) == ("tool_calls", None)

    chat(http, "bob", AGENT, line["messages"][:-1], tools=line["tools"], **line["settings"])
    assert prompts[2] == prompts[1]


@pytest.mark.parametrize("upstream", NAMES)
@pytest.mark.parametrize("protocol", NAMES)
def test_a_relayed_capture_is_in_chats_form(http, protocol, upstream):
    http.headers.update(bearer("ada"))
    for streams in (False, True):
        assert send(http, protocol, upstream, asking(protocol, "Hi", TOOLS, max_tokens=9), streams).status_code == 200

    lines = captured(http)
    assert len(lines) == 2
    for line in lines:
        asked, reply = line["messages"]
        assert (asked, line["tools"][0]["function"]["name"]) == ({"role": "user", "content": "Hi"}, "read")
        assert (reply["reasoning_content"], reply["content"], calls_in(reply)) == (THOUGHT, TEXT, CALLS)
        assert line["token_ids"] is None


def test_each_choice_is_a_line_with_its_logprobs_and_a_stop_string_ends_its_ids(http, engine):
    _, tokenizer = engine
    body = {"model": AGENT, "prompt": script("one two three"), "n": 2, "logprobs": 1, "stop": "two", "echo": True}
    reply = http.post("/v1/completions", json=body, headers=bearer("ada")).json()

    lines = captured(http)
    assert [line["text"] for line in lines] == ["one "] * 2
    assert sum(len(line["token_ids"]) for line in lines) == reply["usage"]["completion_tokens"]
    assert tokenizer.decode(lines[0]["token_ids"]) == "one two"
    assert lines[0]["logprobs"] == [-1.0] * len(lines[0]["token_ids"])
    assert captured(http, only="conversations") == []
    assert captured(http, only="ids")[0].keys() >= {"prompt_token_ids", "token_ids", "logprobs"}


def test_a_conversation_for_fine_tuning_has_no_other_field_and_no_broken_reply(http):
    chat(http, "ada", AGENT, script("Yes"))
    failed = chat(http, "ada", AGENT, script("No", then="raise"))

    (line,) = captured(http, only="conversations")
    assert line == {"messages": [{"role": "user", "content": script("Yes")}, {"role": "assistant", "content": "Yes"}]}
    assert len(captured(http, unfinished="true")) == 2
    (broken,) = captured(http, request=failed)
    assert (broken["status"], broken["finish_reason"]) == (500, None)


@pytest.mark.parametrize("model", [AGENT, "anthropic"])
def test_a_capture_has_the_text_as_the_guards_left_it(server, http, mock, model):
    server.configure(guards=[{"name": "pii", "url": f"{mock.url('guard')}/check"}])
    chat(http, "ada", model, f"Write to {ADDRESS}.")
    chat(http, "ada", model, "forbidden")

    (line,) = captured(http, unfinished="true")
    assert line["messages"][0]["content"] == "Write to [EMAIL]."
    assert ADDRESS not in json.dumps(line)


def test_the_keys_setting_comes_before_its_teams_and_that_before_the_gateways(server, http):
    teams = [{"name": "on", "capture": True}, {"name": "off", "capture": False}]
    members = [key("cy", team="on"), key("di", team="on", capture=False), key("ed", team="off")]
    for is_on in (False, True):
        server.configure(keys=[*KEYS, *members], teams=teams, capture=is_on)
        for name in ("bob", "cy", "di", "ed"):
            chat(http, name, "scripted", script("a"))
    assert [line["key"] for line in captured(http)] == ["cy", "bob", "cy"]
    assert len(captured(http, team="on")) == 2


def test_only_an_admin_and_the_key_itself_read_a_capture(server, http):
    id = chat(http, "ada", "scripted", script("a"))
    assert len(captured(http, "ada")) == len(captured(http, "root", key="ada")) == 1
    assert captured(http, "bob") == captured(http, "bob", key="ada") == captured(http, "bob", request=id) == []
    assert http.get("/v1/captures").status_code == 401


def test_a_stored_key_does_not_read_what_an_earlier_key_of_its_name_has_left(http):
    def create():
        made = http.post("/admin/keys", json={"name": "cy", "capture": True}, headers=bearer("root")).json()
        return {"authorization": f"Bearer {made['key']}"}

    first = create()
    http.post("/v1/completions", json={"model": "scripted", "prompt": script("a")}, headers=first)
    assert http.get("/v1/captures", headers=first).text.count("\n") == 1
    http.delete("/admin/keys/cy", headers=bearer("root"))
    assert http.get("/v1/captures", headers=create()).text == ""


def test_an_open_gateway_shows_captures_only_on_loopback(server, http, monkeypatch):
    config = {name: value for name, value in server.user_config.items() if name != "keys"}
    server.run(server.service.configure(config | {"capture": True}))
    eventually(lambda: http.post("/v1/completions", json={"model": "scripted", "prompt": script("a")}).is_success, 5)
    assert http.get("/v1/captures").text.count("\n") == 1
    monkeypatch.setattr(server.replicas, "http_host", "0.0.0.0")
    assert http.get("/v1/captures").status_code == 403


def test_the_cap_deletes_the_oldest_and_says_so(server, http, monkeypatch):
    monkeypatch.setattr(server.service.accounting.captures, "_dropped_at", -1e9)
    server.configure(captures={"max_bytes": 20_000})
    ids = [chat(http, "ada", "chat", random.Random(seed).randbytes(4000).hex()) for seed in range(8)]

    kept = [line["id"] for line in captured(http)]
    assert 2 <= len(kept) <= 4
    assert kept == ids[-len(kept) :]
    assert "captures.max_bytes" in problems(http)


def test_lowering_the_time_deletes_older_captures(server, http):
    chat(http, "ada", "scripted", script("a"))
    assert captured(http)
    time.sleep(0.02)
    server.configure(captures={"ttl_s": 0.01})
    file = server.service.store.get().file
    eventually(lambda: sqlite3.connect(file).execute("select count(*) from raygate_capture_data").fetchone() == (0,))


def test_a_store_that_is_locked_holds_up_no_stream_and_the_drops_are_told(server, http, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_WAITING_BYTES", 40_000)
    assert captured(http) == []
    locker = sqlite3.connect(server.service.store.get().file, isolation_level=None)
    locker.execute("BEGIN IMMEDIATE")
    body = {"model": "scripted", "prompt": script("a"), "stream": True}
    replies = [http.post("/v1/completions", json=body, headers=bearer("ada")).text for _ in range(12)]
    assert all(reply.endswith("data: [DONE]\n\n") for reply in replies)
    assert "the store is too slow" in problems(http)

    locker.execute("ROLLBACK")
    id = eventually(lambda: captured(http) and chat(http, "ada", "scripted", script("a")))
    assert captured(http, request=id)


@pytest.mark.parametrize("setting", [{"capture": True}, {"keys": KEYS}, {"teams": [{"name": "a", "capture": True}]}])
def test_capture_needs_the_store(setting):
    with pytest.raises(ConfigError, match=r"capture.*needs the store"):
        read_live_config({"store": None} | setting, [])
