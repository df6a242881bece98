"""No model gets a text that its guard has not seen, by whichever way the text comes."""

import base64
import json

import pytest

from deployments.ingress.handle_calls import HandleCalls
from gateway.protocols.responses.compaction import compaction_item
from tests.ingress.guards.conftest import ADDRESS, KEYS
from tests.support.keys import bearer
from tests.support.pictures import picture
from tests.support.protocols import NAMES, ask, send
from tests.support.server import eventually

SAID = f"Write to {ADDRESS} today."
REDACTED = "Write to [EMAIL] today."
FILE = base64.b64encode(SAID.encode()).decode()
SCHEMA = {"type": "object", "properties": {"to": {"type": "string", "description": SAID}}}
ARGUMENTS = {"to": f"Dear\n{ADDRESS}", ADDRESS: True}
WITH_TOOLS = {
    "chat": {
        "messages": [
            {"role": "system", "content": SAID},
            {"role": "user", "content": [{"type": "file", "file": {"filename": "a.txt", "file_data": FILE}}]},
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "c1", "type": "function", "function": {"name": "mail", "arguments": json.dumps(ARGUMENTS)}}
                ],
            },
            {"role": "tool", "tool_call_id": "c1", "content": SAID},
        ],
        "tools": [{"type": "function", "function": {"name": "mail", "description": SAID, "parameters": SCHEMA}}],
        "user": ADDRESS,
    },
    "responses": {
        "instructions": SAID,
        "input": [
            compaction_item(SAID, [{"role": "user", "content": SAID}]),
            {"role": "user", "content": [{"type": "input_file", "file_data": f"data:text/plain;base64,{FILE}"}]},
            {"type": "function_call", "call_id": "c1", "name": "mail", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c1", "output": SAID},
        ],
        "tools": [{"type": "function", "name": "mail", "parameters": SCHEMA, "strict": False}],
        "metadata": {"id": ADDRESS},
    },
    "anthropic": {
        "max_tokens": 50,
        "system": [{"type": "text", "text": SAID}],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": SAID}}],
            },
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "mail", "input": ARGUMENTS}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": SAID}]},
        ],
        "tools": [{"name": "mail", "input_schema": SCHEMA}],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": SAID}]},
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "text/plain", "data": FILE}}]},
            {"role": "model", "parts": [{"functionCall": {"name": "mail", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "mail", "response": {"id": ADDRESS}}}]},
        ],
        "tools": [{"functionDeclarations": [{"name": "mail", "parametersJsonSchema": SCHEMA}]}],
    },
}


def assert_redacted(mock, upstream):
    assert mock.received[upstream]
    for received in mock.received[upstream]:
        assert b"example.com" not in received.body
        assert FILE.encode() not in received.body
    assert b"[EMAIL]" in mock.received[upstream][-1].body


@pytest.mark.parametrize("upstream", NAMES)
@pytest.mark.parametrize("protocol", NAMES)
def test_instructions_files_calls_results_and_tools_are_redacted(http, mock, protocol, upstream):
    response = send(http, protocol, upstream, WITH_TOOLS[protocol])

    assert response.status_code == 200, response.text
    assert_redacted(mock, upstream)
    assert b"Dear\\" in mock.received[upstream][0].body


@pytest.mark.parametrize("upstream", NAMES)
@pytest.mark.parametrize("protocol", NAMES)
def test_a_guard_that_changes_every_text_breaks_no_request(http, mock, protocol, upstream):
    def mark(received):
        return [{"action": "GUARDRAIL_INTERVENED", "texts": [f"{text}!" for text in received.json["texts"]]}], 200

    mock.answer_with("guard", mark)

    assert send(http, protocol, upstream, WITH_TOOLS[protocol], stream=True).status_code == 200
    assert b'"mail"' in mock.received[upstream][0].body


def test_a_field_that_only_the_upstream_knows_is_redacted(http, mock):
    send(http, "chat", "chat", {"messages": [{"role": "user", "content": "Hi"}], "novel": [{"type": ADDRESS}]})

    assert mock.received["chat"][0].json["novel"] == [{"type": "[EMAIL]"}]


def test_a_local_model_gets_the_changed_prompt(http, mock):
    request = {"model": "scripted", "prompt": SAID, "echo": True, "max_tokens": 1}
    assert http.post("/v1/completions", json=request).json()["choices"][0]["text"].startswith(REDACTED)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"model": "scripted", "prompt": ["Hi", "forbidden"]}),
        ("/infill", {"input_prefix": "a", "input_extra": [{"filename": "a", "text": "forbidden"}]}),
        ("/invocations", {"model": "scripted", "messages": [{"role": "user", "content": "forbidden"}]}),
        ("/v1/embeddings", {"model": "embed", "input": "forbidden"}),
        ("/v1beta/models/embed:embedContent", {"content": {"parts": [{"text": "forbidden"}]}}),
        ("/v1/responses/input_tokens", {"model": "scripted", "input": "forbidden"}),
        ("/v1/responses/compact", {"model": "scripted", "input": "forbidden"}),
        ("/v1/responses", {"model": "scripted", "input": "forbidden", "background": True}),
    ],
)
def test_every_route_of_a_local_model_is_guarded(http, path, fields):
    response = http.post(path, json=fields)

    assert response.status_code == 400
    assert "That word is forbidden." in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "upstream", "fields"),
    [
        ("/v1/embeddings", "chat", {"input": [SAID]}),
        ("/v1/rerank", "chat", {"query": SAID, "documents": [{"text": SAID}]}),
        ("/v1/images/generations", "chat", {"prompt": SAID}),
        ("/v1/messages/count_tokens", "anthropic", {"messages": [{"role": "user", "content": SAID}]}),
        ("/v1/responses/input_tokens", "gemini", {"input": SAID}),
        ("/v1/responses/compact", "chat", {"input": SAID}),
    ],
)
def test_every_relayed_route_is_guarded(http, mock, path, upstream, fields):
    assert http.post(path, json=fields | {"model": upstream}).status_code == 200
    assert_redacted(mock, upstream)


def test_a_form_is_redacted_and_keeps_its_image(http, mock):
    image = picture("red")
    files = {"image": (f"{ADDRESS}.png", image, "image/png")}

    assert http.post("/v1/images/edits", data={"model": "chat", "prompt": SAID}, files=files).status_code == 200

    assert_redacted(mock, "chat")
    assert REDACTED.encode() in mock.received["chat"][0].body
    assert image in mock.received["chat"][0].body
    assert mock.received["guard"][0].json["images"] == [f"data:image/png;base64,{base64.b64encode(image).decode()}"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"model": "scripted", "prompt": [1, 2]}),
        ("/v1/embeddings", {"model": "chat", "input": [[1, 2]]}),
    ],
)
def test_token_ids_are_refused_since_no_guard_can_read_them(http, mock, path, fields):
    response = http.post(path, json=fields)

    assert response.status_code == 400
    assert "as text" in response.json()["error"]["message"]
    assert not mock.received["chat"]


@pytest.mark.parametrize("upstream", ["chat", "responses"])
def test_history_that_a_local_model_got_whole_is_redacted_for_the_cloud(sdk, mock, guard, upstream):
    guard(models=[upstream])
    first = sdk.responses.create(model="scripted", input=SAID, max_output_tokens=16)
    conversation = sdk.conversations.create(items=[{"role": "user", "content": SAID}])
    (item,) = sdk.responses.input_items.list(first.id).data
    assert not mock.received["guard"]

    for history in [
        {"previous_response_id": first.id, "input": "Go on."},
        {"conversation": conversation.id, "input": "Go on."},
        {"input": [{"type": "item_reference", "id": item.id}]},
    ]:
        sdk.responses.create(model=upstream, **history)
        assert_redacted(mock, upstream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["scripted", "chat", "responses"])
def test_a_response_keeps_the_clients_own_metadata_which_no_upstream_gets(sdk, mock, model, stream):
    metadata = {"owner": ADDRESS}
    response = sdk.responses.create(model=model, input=SAID, metadata=metadata, max_output_tokens=16, stream=stream)
    if stream:
        response = list(response)[-1].response

    assert response.metadata == metadata
    assert sdk.responses.retrieve(response.id).metadata == metadata
    if model != "scripted":
        assert_redacted(mock, model)


def test_a_background_response_is_redacted(sdk, mock):
    response = sdk.responses.create(model="chat", input=SAID, background=True)

    eventually(lambda: sdk.responses.retrieve(response.id).status == "completed")
    assert_redacted(mock, "chat")


def test_a_batch_redacts_one_line_and_fails_another(claude, mock):
    def line(id, text):
        params = {"model": "chat", "max_tokens": 9, "messages": [{"role": "user", "content": text}]}
        return {"custom_id": id, "params": params}

    batch = claude.messages.batches.create(requests=[line("a", SAID), line("b", "forbidden")])

    eventually(lambda: claude.messages.batches.retrieve(batch.id).processing_status == "ended")
    results = {line.custom_id: line.result for line in claude.messages.batches.results(batch.id)}
    assert results["a"].type == "succeeded"
    assert "That word is forbidden." in results["b"].error.error.message
    assert_redacted(mock, "chat")


def test_what_a_websocket_has_only_remembered_is_redacted(sdk, mock):
    with sdk.responses.connect() as socket:
        socket.send({"type": "response.create", "model": "chat", "input": SAID, "generate": False})
        first = next(event for event in socket if event.type == "response.completed").response
        socket.send({"type": "response.create", "model": "chat", "input": "Go on.", "previous_response_id": first.id})
        next(event for event in socket if event.type == "response.completed")

    assert_redacted(mock, "chat")


def test_a_python_call_is_redacted(server, mock):
    request = {"model": "chat", "messages": [{"role": "user", "content": SAID}]}
    server.run(HandleCalls(server.service).whole("chat", request))

    assert_redacted(mock, "chat")


@pytest.mark.parametrize("name", ["smart", "gpt-4o", "split", "anthropic"])
def test_a_models_guard_applies_through_an_alias_or_a_fallback(http, mock, guard, name):
    aliases = {"smart": "chat", "gpt-*": "chat", "split": {"chat": 1, "gemini": 0}}
    guard({"aliases": aliases, "fallbacks": {"anthropic": "chat"}}, models="chat")
    mock.answer("anthropic", status=503)

    assert ask(http, "chat", name, SAID).status_code == 200
    assert_redacted(mock, "chat")
    assert [received.json["model"] for received in mock.received["guard"]] == ["chat"]


def test_a_fallback_that_is_blocked_gives_way_to_the_next_or_ends_the_request(http, mock, guard):
    mock.answer("anthropic", status=503)
    guard({"fallbacks": {"anthropic": ["chat", "gemini"]}}, models="chat")
    assert ask(http, "chat", "anthropic", "forbidden").status_code == 200

    guard({"fallbacks": {"anthropic": "chat"}}, models="chat")
    response = ask(http, "chat", "anthropic", "forbidden", stream=True)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "guard_blocked"
    assert not mock.received["chat"]


def test_a_request_that_falls_back_to_a_model_that_has_just_been_removed_is_still_guarded(server, http, mock, guard):
    def fail_after_the_change(_):
        others = {name: upstream for name, upstream in server.user_config["upstreams"].items() if name != "chat"}
        server.configure(upstreams=others)
        return [], 503

    guard({"fallbacks": {"anthropic": "chat"}}, models="chat")
    mock.answer_with("anthropic", fail_after_the_change)

    assert ask(http, "chat", "anthropic", SAID).status_code == 200
    assert_redacted(mock, "chat")


def test_a_guard_for_one_key_leaves_the_others_alone(http, mock, guard):
    guard({"keys": KEYS}, keys="ada")
    request = {"model": "chat", "messages": [{"role": "user", "content": "forbidden"}], "user": "u1"}

    assert http.post("/v1/chat/completions", json=request, headers=bearer("bob")).status_code == 200
    assert http.post("/v1/chat/completions", json=request, headers=bearer("ada")).status_code == 400
    (received,) = mock.received["guard"]
    assert received.json["request_data"] == {"user_api_key_alias": "ada", "user_api_key_end_user_id": "u1"}
