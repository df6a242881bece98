"""This module writes a response and its output items."""

import time
from typing import Any

import msgspec
import orjson

from gateway.conversation import CacheComparison, Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.events import CallStart, Logprob, Usage
from gateway.protocols.common.parts import Part, WholeChoice
from gateway.protocols.common.wire import json_text
from gateway.protocols.openai.logprobs import token_scores
from gateway.protocols.responses.conversations import own_conversation
from gateway.sse.payloads import object_at, objects_at

# A response repeats these fields of its request, or else has these defaults. Open Responses requires every one.
_REPEATED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "max_tool_calls", "previous_response_id", "reasoning"]),
    **dict.fromkeys(["prompt_cache_key", "safety_identifier"]),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_logprobs"], 0),
    **dict.fromkeys(["temperature", "top_p"], 1),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": False,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_MISS_REASONS = {
    **dict.fromkeys(["system_changed", "messages_changed", "template"], "input_changed"),
    "model_changed": "model_changed",
    "tools_changed": "tools_changed",
    "effort_changed": "reasoning_effort_changed",
}
_LONGEST_PARSED = 4096  # a longer field, such as `tools`, is copied as it is
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "function": "fc", "free_text": "ctc", "tool_search": "tsc"}


def repeated_from(request: Json) -> Json:
    """Return the fields that a response repeats, with each member that it must have."""
    given = {name: request[name] for name in _REPEATED if request.get(name) is not None}
    if "reasoning" in given:
        given["reasoning"] = {"effort": None, "summary": None} | object_at(given, "reasoning")
    if "text" in given:
        given["text"] = object_at(given, "text") | {"format": _whole_format(object_at(given["text"], "format"))}
    if object_at(given, "tool_choice").get("type") == "allowed_tools":
        given["tool_choice"] = {"mode": "auto"} | given["tool_choice"]
    given["tools"] = [_whole_tool(tool) for tool in objects_at(given, "tools")]
    conversation = own_conversation(request.get("conversation"))
    if conversation:
        given["conversation"] = {"id": conversation}
    return given


def also_repeating(plan: ReplyPlan, fields: Json) -> ReplyPlan:
    """Return the plan of a response that repeats these fields, in place of any of the same names."""
    if not fields:
        return plan
    repeated = msgspec.json.decode(plan.delivery.repeated_fields, type=dict[str, msgspec.Raw])
    repeated |= {name: msgspec.Raw(json_text(value)) for name, value in fields.items()}
    delivery = msgspec.structs.replace(plan.delivery, repeated_fields=msgspec.json.encode(repeated))
    return msgspec.structs.replace(plan, delivery=delivery)


def _whole_format(given: Json) -> Json:
    format = {"type": "text"} | given
    if format["type"] != "json_schema":
        return format
    return {"name": "response", "description": None, "strict": False} | format


def _whole_tool(tool: Json) -> Json:
    if tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "description": None, "parameters": None, "strict": False} | tool


def response_to(request: Json, id: str, model: str) -> Json:
    """Return an empty response, for work that the gateway does itself."""
    plan = ReplyPlan(operation="", id=id, created=int(time.time()), model=model, prompt_lengths=[0])
    return open_body(plan) | repeated_from(request)


def usage_body(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_writes},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


def as_completed(response: Json, output: list[Json], usage: Usage) -> Json:
    return response | {
        "status": "completed",
        "completed_at": int(time.time()),
        "output": output,
        "usage": usage_body(usage),
    }


def response_id(plan: ReplyPlan) -> str:
    if plan.opened:
        return plan.opened.response_id
    return f"resp_{plan.id}"


def kind_of(part: Part) -> str:
    """Return the kind of a call's tool, or the part's own kind if it is no call."""
    if part.call:
        return part.call.kind
    return part.kind


def item_id(plan: ReplyPlan, part: Part) -> str:
    """Return an item's id. It holds the response's id, which is how an `item_reference` finds the item."""
    return f"{_ID_PREFIXES[kind_of(part)]}_{plan.id}_{part.index}"


def is_summary(plan: ReplyPlan, part: Part) -> bool:
    """Return whether reasoning goes out as a summary. A client that asks for one shows nothing else."""
    return part.kind == "reasoning" and plan.delivery.reasoning_as_summary


def has_item(part: Part) -> bool:
    """Return whether a part can be shown. A tool search's arguments are an object, so one that was cut off cannot."""
    return not (part.call and part.call.kind == "tool_search" and part.arguments is None)


def content_body(plan: ReplyPlan, part: Part, text: str, logprobs: list[Logprob]) -> Json:
    if is_summary(plan, part):
        return {"type": "summary_text", "text": text}
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": token_scores(logprobs)}


def item_body(plan: ReplyPlan, part: Part, is_opening: bool = False) -> Json:
    if is_opening:
        status = "in_progress"
    elif part.is_cut_off:
        status = "incomplete"
    else:
        status = "completed"
    item = {"id": item_id(plan, part), "status": status}
    if part.call:
        return item | _call_fields(part, part.call, is_opening)
    return item | _prose_fields(plan, part, is_opening)


def _prose_fields(plan: ReplyPlan, part: Part, is_opening: bool) -> Json:
    fields: Json = {}
    content = []
    if not is_opening:
        if part.signature:
            fields["encrypted_content"] = part.signature
        content.append(content_body(plan, part, part.text, part.logprobs))

    if is_summary(plan, part):
        return fields | {"type": "reasoning", "summary": content}
    if part.kind == "reasoning":
        return fields | {"content": content, "type": "reasoning", "summary": []}
    return fields | {"content": content, "type": "message", "role": "assistant"}


def _call_fields(part: Part, call: CallStart, is_opening: bool) -> Json:
    fields: Json = {"call_id": call.id}
    if call.kind == "tool_search":
        arguments = {} if is_opening else part.arguments
        return fields | {"type": "tool_search_call", "execution": "client", "arguments": arguments}

    fields["name"] = call.name
    if call.namespace:
        fields["namespace"] = call.namespace
    text = "" if is_opening else part.text
    if call.kind == "free_text":
        return fields | {"type": "custom_tool_call", "input": text}
    return fields | {"type": "function_call", "arguments": text}


def open_body(plan: ReplyPlan) -> Json:
    defaults = {name: value for name, value in plan.sampling_defaults.items() if name in _REPEATED}
    fields = msgspec.json.decode(plan.delivery.repeated_fields, type=dict[str, msgspec.Raw])
    repeated = {name: _repeated_value(bytes(text)) for name, text in fields.items()}
    return {
        "id": response_id(plan),
        "object": "response",
        "created_at": plan.created,
        "model": plan.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "completed_at": None,
        "background": False,
        "service_tier": "default",
        **_REPEATED,
        **defaults,
        **repeated,
    }


def _repeated_value(text: bytes) -> Any:
    if len(text) > _LONGEST_PARSED:
        return orjson.Fragment(text)
    return orjson.loads(text)


def output_items(plan: ReplyPlan, choice: WholeChoice) -> list[Json]:
    return [item_body(plan, part) for part in choice.parts if has_item(part)]


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> Json:
    (choice,) = choices
    ending: Json
    if choice.is_cut_off:
        reason = "max_output_tokens" if choice.reason == "length" else choice.reason
        ending = {"status": "incomplete", "completed_at": None, "incomplete_details": {"reason": reason}}
    else:
        completed_at = int(time.time()) if plan.completed is None else plan.completed
        ending = {"status": "completed", "completed_at": completed_at, "incomplete_details": None}
    if plan.cache_comparison:
        ending["prompt_cache_diagnostics"] = _cache_diagnostics(plan.cache_comparison, usage)
    return open_body(plan) | ending | {"output": output_items(plan, choice), "usage": usage_body(usage)}


def _cache_diagnostics(comparison: CacheComparison, usage: Usage) -> Json:
    if comparison.kind in _MISS_REASONS:
        return {
            "type": "cache_miss",
            "reason": _MISS_REASONS[comparison.kind],
            "cache_missed_tokens": comparison.missed_tokens,
            "comparison_reusable_tokens": comparison.reusable_tokens,
        }
    if comparison.kind == "not_found":
        return {"type": "comparison_response_not_found"}
    if comparison.kind == "unchanged" and usage.cached_tokens >= comparison.sure_tokens:
        return {"type": "cache_hit"}
    return {"type": "unavailable"}  # the protocol has no reason for blocks that are gone


def as_failed(response: Json, error: GatewayError) -> Json:
    return response | {
        "status": "failed",
        "error": {"code": _failure_code(error), "message": error.message},
        "incomplete_details": None,
        "completed_at": None,
        "store": False,
    }


def _failure_code(error: GatewayError) -> str:
    """Return one of the codes that Codex acts on: it compacts, retries, or gives up."""
    if error.code == "context_length_exceeded":
        return "context_length_exceeded"
    if error.status == 429:
        return "rate_limit_exceeded"
    if error.status >= 500 or error.status == 408:
        return "server_error"
    return "invalid_prompt"
