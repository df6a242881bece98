"""The scripted engine caches nothing, so a turn that has not changed counts as evicted."""

import anthropic
import openai
import pytest

from tests.ingress.explain.conftest import AGENT, KEYS, admin, chat
from tests.support.keys import bearer, key, secret

SYSTEM = "Be brief. " * 20
TOOL = {"name": "read", "description": "Read a file."}
HISTORY = [
    {"role": "user", "content": "first " * 30},
    {"role": "assistant", "content": "one " * 90},
    {"role": "user", "content": "second " * 40},
    {"role": "assistant", "content": "two " * 200},
    {"role": "user", "content": "third"},
]
NEXT = [{"role": "assistant", "content": "three"}, {"role": "user", "content": "fourth"}]
EDITED = [{"role": "user", "content": "cleared"}, *HISTORY[1:]]


def miss_of(http, name="bob", system=SYSTEM, history=HISTORY, later=NEXT, tool=TOOL, **fields):
    messages = [{"role": "system", "content": system}, *history, *later]
    id = chat(http, name, AGENT, messages, tools=[{"type": "function", "function": tool}], max_tokens=2, **fields)
    return id, admin(http, f"requests/{id}")["cache_miss"]


@pytest.mark.parametrize(
    ("change", "reason", "message"),
    [
        ({}, "evicted", None),
        ({"system": f"It is noon. {SYSTEM}"}, "system_changed", None),
        ({"tool": TOOL | {"name": "open"}}, "tools_changed", None),
        ({"history": EDITED}, "messages_changed", 1),
        ({"reasoning_effort": "low"}, "template", None),
    ],
)
def test_a_turn_says_why_it_was_read_again(http, change, reason, message):
    first_id, first = miss_of(http, later=[])
    _, second = miss_of(http, **change)

    assert first["reason"] == "new"
    assert (second["reason"], second["message"], second["previous_request"]) == (reason, message, first_id)


def test_only_keys_that_share_a_cache_are_compared(server, http):
    members = [key("cy", team="search"), key("di", team="search"), key("ed", team="search", private_cache=True)]
    server.configure(keys=[*KEYS, *members], teams=[{"name": "search"}])
    miss_of(http, "cy", later=[])
    assert [miss_of(http, name)[1]["reason"] for name in ("bob", "ed", "di")] == ["new", "new", "evicted"]


def test_the_waste_is_ranked_by_key_and_reason(http):
    miss_of(http, "ada", later=[])
    _, once = miss_of(http, "ada")
    misses = [miss_of(http, system=f"It is {hour}. {SYSTEM}") for hour in range(3)]

    tokens = sum(miss["tokens"] for _, miss in misses[1:])
    first, second = admin(http, "cache_misses")["data"]
    assert first == {
        "key": "bob",
        "reason": "system_changed",
        "requests": 2,
        "tokens": tokens,
        "example": misses[-1][0],
    }
    assert (second["key"], second["reason"], second["tokens"]) == ("ada", "evicted", once["tokens"])
    assert len(admin(http, "requests", cache_miss="system_changed")["data"]) == 2


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_sdk_reads_its_diagnostics(server, streams):
    def ask(earlier, name="bob", **changes):
        request = {"model": AGENT, "system": SYSTEM, "messages": HISTORY, "max_tokens": 2} | changes
        messages = anthropic.Anthropic(base_url=server.url, api_key=secret(name)).beta.messages
        if not streams:
            return messages.create(**request, diagnostics={"previous_message_id": earlier})
        with messages.stream(**request, diagnostics={"previous_message_id": earlier}) as stream:
            return stream.get_final_message()

    first = ask(None)
    assert first.diagnostics is None
    assert ask(first.id, messages=HISTORY + NEXT).diagnostics is None
    changes = {
        "system_changed": {"system": "Be long."},
        "tools_changed": {"tools": [TOOL | {"input_schema": {"type": "object"}}]},
        "messages_changed": {"messages": EDITED},
        "model_changed": {"model": "scripted"},
    }
    for kind, change in changes.items():
        reason = ask(first.id, **change).diagnostics.cache_miss_reason
        assert reason.type == kind
        assert 0 < reason.cache_missed_input_tokens <= first.usage.input_tokens
    assert ask(first.id, "ada").diagnostics.cache_miss_reason.type == "previous_message_not_found"


def test_openais_sdk_reads_its_diagnostics_also_at_an_ingress_that_did_not_see_the_turn(server, http):
    responses = openai.OpenAI(base_url=f"{server.url}/v1", api_key=secret("bob")).responses

    def diagnose(earlier, **changes):
        request = {"model": AGENT, "instructions": SYSTEM, "input": HISTORY, "store": False} | changes
        reply = responses.create(**request, prompt_cache_options={"comparison_response_id": earlier})
        return reply.prompt_cache_diagnostics

    first = responses.create(model=AGENT, instructions=SYSTEM, input=HISTORY)
    assert first.prompt_cache_diagnostics is None
    admin(http, "requests")
    server.service.pipeline._preparer._local._comparisons._recent.clear()

    changed = diagnose(first.id, instructions="Be long.")
    assert (changed.type, changed.reason) == ("cache_miss", "input_changed")
    assert changed.comparison_reusable_tokens == first.usage.input_tokens
    assert diagnose(first.id, tools=[TOOL | {"type": "function"}]).reason == "tools_changed"
    assert diagnose(first.id).type == "unavailable"  # nothing has changed, and yet nothing was cached
    assert diagnose("resp_none").type == "comparison_response_not_found"


def test_an_upstream_of_another_protocol_is_said_to_drop_the_question(http):
    body = {"model": "chat", "messages": HISTORY, "max_tokens": 9, "diagnostics": {"previous_message_id": "msg_a"}}
    assert "diagnostics" in http.post("/v1/messages", json=body, headers=bearer("bob")).headers["x-raygate-dropped"]
