"""Checks a reply against its SDK's own types, with no coercion, and reads what a client finds in it."""

import json
import warnings
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

import anthropic.types as claude
import openai.types.chat as chat
import openai.types.responses as responses
from google.genai import types as gemini
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import Field, TypeAdapter

from tests.support.upstream_replies import message_by_sdk, response_by_sdk, values_in

_BODIES = {
    "chat": TypeAdapter(chat.ChatCompletion),
    "responses": TypeAdapter(responses.Response),
    "anthropic": TypeAdapter(claude.Message),
    "gemini": TypeAdapter(gemini.GenerateContentResponse),
}
_EVENTS = {
    "chat": TypeAdapter(chat.ChatCompletionChunk),
    "responses": TypeAdapter(Annotated[responses.ResponseStreamEvent, Field(discriminator="type")]),
    "anthropic": TypeAdapter(claude.RawMessageStreamEvent),
    "gemini": _BODIES["gemini"],
}
_SDK_FOLDS = {"responses": response_by_sdk, "anthropic": message_by_sdk}


@dataclass
class Found:
    text: str = ""
    calls: list = field(default_factory=list)  # names and arguments
    call_ids: list = field(default_factory=list, compare=False)
    ending: str | None = field(default=None, compare=False)
    prompt_tokens: int = field(default=0, compare=False)
    output_tokens: int = field(default=0, compare=False)


def checked(protocol, output, streams):
    """Raises unless the body, or every event, fits. A stream is then folded by the SDK."""
    if not streams:
        _validate(protocol, _BODIES[protocol], json.loads(output))
        return _READERS[protocol](json.loads(output))
    events = [event for event in values_in(output.replace(b"\r\n", b"\n")) if event.get("type") != "ping"]
    for event in events:
        _validate(protocol, _EVENTS[protocol], event)
    if protocol == "gemini":
        return _in_gemini(*events)
    if protocol == "responses" and events[-1]["type"] == "response.incomplete":  # the SDK folds only a whole one
        return _in_response(events[-1]["response"])
    if protocol == "chat":
        state = ChatCompletionStreamState()
        for event in events:
            state.handle_chunk(chat.ChatCompletionChunk.model_validate(event))
        return _in_chat(state.current_completion_snapshot.model_dump(warnings=False))
    return _READERS[protocol](_SDK_FOLDS[protocol](output).model_dump(warnings=False))


def _validate(protocol, adapter, value):
    """Google's client leaves out the fields that it does not know before it validates. The others allow them."""
    if "createTime" in value:  # Google's own validator hands pydantic this string as if it had not come from JSON
        datetime.fromisoformat(value["createTime"])
        value = value | {"createTime": None}
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Google's enums only warn of a value that they lack
        adapter.validate_json(json.dumps(value), strict=True, extra="ignore" if protocol == "gemini" else None)


def _in_chat(body):
    (choice,) = body["choices"]
    assert choice["message"]["role"] == "assistant"
    found = Found(choice["message"].get("content") or "", ending=choice["finish_reason"])
    for call in choice["message"].get("tool_calls") or ():
        found.calls.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
        found.call_ids.append(call["id"])
    usage = body.get("usage") or {}
    found.prompt_tokens = usage.get("prompt_tokens", 0)
    found.output_tokens = usage.get("completion_tokens", 0)
    return found


def _in_response(body):
    found = Found(ending=body["status"])
    for item in body["output"]:
        if item["type"] == "message":
            if found.text and item.get("phase"):
                found.text += "\n\n"
            found.text += "".join(part["text"] for part in item["content"])
        elif item["type"] == "function_call":
            found.calls.append((item["name"], json.loads(item["arguments"])))
            found.call_ids.append(item["call_id"])
    found.prompt_tokens = body["usage"]["input_tokens"]
    found.output_tokens = body["usage"]["output_tokens"]
    return found


def _in_message(body):
    found = Found(ending=body["stop_reason"])
    for block in body["content"]:
        if block["type"] == "text":
            found.text += block["text"]
        elif block["type"] == "tool_use":
            found.calls.append((block["name"], block["input"]))
            found.call_ids.append(block["id"])
    found.prompt_tokens = sum(count or 0 for name, count in body["usage"].items() if name.endswith("input_tokens"))
    found.output_tokens = body["usage"]["output_tokens"]
    return found


def _in_gemini(*chunks):
    found = Found()
    for chunk in chunks:
        for candidate in chunk.get("candidates", ()):
            found.ending = candidate.get("finishReason")
            for part in candidate.get("content", {}).get("parts", ()):
                if call := part.get("functionCall"):
                    found.calls.append((call["name"], call["args"]))
                    found.call_ids.append(call.get("id"))
                elif not part.get("thought"):
                    found.text += part.get("text", "")
    usage = chunks[-1].get("usageMetadata", {})
    found.prompt_tokens = usage.get("promptTokenCount", 0)
    found.output_tokens = usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0)
    return found


_READERS = {"chat": _in_chat, "responses": _in_response, "anthropic": _in_message, "gemini": _in_gemini}
