"""What becomes of a request for each answer of its guard, and for none."""

import asyncio
import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
from google.genai.errors import ClientError

from examples.guard import RedactEmails
from tests.ingress.guards.conftest import ADDRESS, redact
from tests.ingress.guards.test_coverage import REDACTED, WITH_TOOLS
from tests.support.mock_upstream import HANG, RESET
from tests.support.protocols import NAMES, ask, send

MESSAGES = [{"role": "user", "content": "forbidden"}]


def handle_of(call):
    handle = SimpleNamespace(remote=lambda request: asyncio.ensure_future(call(request)))
    return SimpleNamespace(options=lambda **_: handle)


def test_a_block_is_each_sdks_own_400_and_reaches_no_fallback(sdk, claude, gemini, mock, guard):
    guard({"fallbacks": {"chat": "gemini"}}, models="chat")
    with pytest.raises(openai.BadRequestError, match="That word is forbidden"):
        sdk.chat.completions.create(model="chat", messages=MESSAGES, stream=True)
    with pytest.raises(openai.BadRequestError, match="That word is forbidden"):
        sdk.responses.create(model="chat", input=MESSAGES)
    with pytest.raises(anthropic.BadRequestError, match="That word is forbidden"):
        claude.messages.create(model="chat", messages=MESSAGES, max_tokens=9)
    with pytest.raises(ClientError, match="That word is forbidden"):
        gemini.models.generate_content(model="chat", contents="forbidden")
    assert not mock.received["chat"]
    assert not mock.received["gemini"]


def test_the_reason_is_not_logged(server, http):
    request = {"model": "chat", "messages": MESSAGES}
    http.post("/v1/chat/completions", json=request, headers={"x-request-id": "blocked"})

    assert "forbidden" not in str(server.logged("blocked"))


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (HANG, 200),
        (RESET, 200),
        ({"error": ADDRESS}, 500),
        ({"action": "NONE"}, 302),
        (b"<html>", 200),
        ([], 200),
        ({}, 200),
        ({"action": "ALLOW"}, 200),
        ({"action": "GUARDRAIL_INTERVENED"}, 200),
        ({"action": "GUARDRAIL_INTERVENED", "texts": ["a", "b"]}, 200),
        ({"action": "GUARDRAIL_INTERVENED", "texts": [None]}, 200),
        ({"action": "GUARDRAIL_INTERVENED", "texts": ["a"], "images": ["other"]}, 200),
        ({"action": "GUARDRAIL_INTERVENED", "texts": ["a"], "tools": [{"type": "web_search"}]}, 200),
    ],
)
def test_a_guard_that_fails_blocks_unless_it_is_set_to_pass(server, http, mock, guard, step, status):
    mock.answer("guard", step, status=status)
    guard(timeout_s=0.2)
    response = ask(http, "chat", "chat", ADDRESS)
    assert response.status_code == 503
    assert response.json()["error"]["code"] == "guard_failed"
    assert ADDRESS not in response.text
    assert not mock.received["chat"]

    guard(timeout_s=0.2, on_failure="pass")
    assert ask(http, "chat", "chat", ADDRESS).status_code == 200
    assert "The guard 'pii' fails" in http.get("/admin/status").text


def test_each_guard_sees_what_the_one_before_has_left_with_its_own_headers(server, http, mock, monkeypatch):
    monkeypatch.setenv("GUARD_KEY", "secret")
    mock.answer("second", {"action": "NONE"})
    second = {"headers": {"x-api-key": "${GUARD_KEY}"}, "params": {"level": 2}}
    guards = [{"name": name, "url": f"{mock.url(name)}/check"} for name in ("guard", "second")]
    server.configure(guards=[guards[0], guards[1] | second])

    assert ask(http, "chat", "chat", ADDRESS).status_code == 200

    (received,) = mock.received["second"]
    assert received.json["texts"] == ["[EMAIL]"]
    assert received.json["input_type"] == "request"
    assert received.json["additional_provider_specific_params"] == {"level": 2}
    assert received.headers["x-api-key"] == "secret"
    assert "x-api-key" not in mock.received["guard"][0].headers


def test_an_application_guards_once_it_is_there(server, http, mock, guard):
    async def crash(request):
        raise ValueError(request["texts"])

    guard(app="emails")
    assert "not find the application 'emails'" in ask(http, "chat", "chat", ADDRESS).json()["error"]["message"]

    server.apps["emails"] = handle_of(crash)
    response = ask(http, "chat", "chat", ADDRESS)
    assert response.status_code == 503
    assert ADDRESS not in response.text

    server.apps["emails"] = handle_of(RedactEmails.func_or_class())
    assert ask(http, "chat", "chat", f"I am {ADDRESS}.").status_code == 200
    assert mock.received["chat"][0].json["messages"] == [{"role": "user", "content": "I am [EMAIL]."}]


@pytest.mark.parametrize("protocol", NAMES)
def test_a_guard_may_read_and_change_only_the_structured_messages(http, mock, protocol):
    def redact_results(received):
        rows = received.json["structured_messages"]
        changed = [row | {"content": "[RESULT]"} if row["role"] == "tool" else row for row in rows]
        answer = {"action": "GUARDRAIL_INTERVENED", "structured_messages": changed, "texts": received.json["texts"]}
        return [answer], 200

    mock.answer_with("guard", redact_results)
    send(http, protocol, "chat", WITH_TOOLS[protocol]).raise_for_status()

    roles = [row["role"] for row in mock.received["guard"][0].json["structured_messages"]]
    assert set(roles) == {"system", "user", "assistant", "tool"}
    assert roles[-1] == "tool"
    changed = [message["role"] for message in mock.received["chat"][0].json["messages"] if "[RESULT]" in str(message)]
    assert changed == ["tool"]


@pytest.mark.parametrize("protocol", NAMES)
def test_a_guard_gets_the_tools_and_calls_in_chats_form_as_the_one_before_has_left_them(server, http, mock, protocol):
    def redact_and_repeat_tools(received):
        (answer,), status = redact(received)
        return [answer | {"tools": received.json["tools"]}], status

    mock.answer_with("guard", redact_and_repeat_tools)
    mock.answer("second", {"action": "NONE"})
    server.configure(guards=[{"name": name, "url": f"{mock.url(name)}/check"} for name in ("guard", "second")])

    send(http, protocol, "chat", WITH_TOOLS[protocol]).raise_for_status()

    (received,) = mock.received["second"]
    (tool,) = received.json["tools"]
    assert (tool["type"], tool["function"]["name"]) == ("function", "mail")
    assert tool["function"]["parameters"]["properties"]["to"]["description"] == REDACTED
    (call,) = received.json["tool_calls"]
    assert call["function"]["name"] == "mail"
    assert json.loads(call["function"]["arguments"]) == {"to": "Dear\n[EMAIL]", "[EMAIL]": True}


def test_a_guard_gets_the_type_of_a_hosted_tool_and_the_tools_of_a_namespace(http, mock):
    mock.answer("guard", {"action": "BLOCKED"})
    namespace = {"type": "namespace", "name": "mail", "tools": [{"type": "function", "name": "send"}]}
    send(http, "responses", "responses", {"input": "Hi", "tools": [{"type": "web_search"}, namespace]})
    send(http, "gemini", "gemini", {"contents": [{"parts": [{"text": "Hi"}]}], "tools": [{"googleSearch": {}}]})

    assert [received.json["tools"] for received in mock.received["guard"]] == [
        [{"type": "web_search"}, {"type": "function", "function": {"name": "send"}}],
        [{"type": "googleSearch"}],
    ]
