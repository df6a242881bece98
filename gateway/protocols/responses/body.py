"""A response and its output items."""

import time

import msgspec
import orjson

from gateway.conversation import Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.events import Logprob, Usage
from gateway.protocols.common.parts import Part, WholeChoice
from gateway.protocols.openai.logprobs import token_scores
from gateway.protocols.responses.conversations import own_conversation
from gateway.sse.payloads import object_at, objects_at

# The request's fields that a response repeats, with their defaults. Open Responses requires every one.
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
_LONGEST_PARSED = 4096  # a longer field, such as `tools`, is copied as it is
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "function": "fc", "free_text": "ctc", "tool_search": "tsc"}


def repeated_from(request: Json) -> Json:
    """Each object gets the members that a response must have."""
    given = {name: request[name] for name in _REPEATED if request.get(name) is not None}
    if "reasoning" in given:
        given["reasoning"] = {"effort": None, "summary": None} | object_at(given, "reasoning")
    if "text" in given:
        format = {"type": "text"} | object_at(given["text"], "format")
        blank = {"name": "response", "description": None, "strict": False} if format["type"] == "json_schema" else {}
        given["text"] = object_at(given, "text") | {"format": blank | format}
    if object_at(given, "tool_choice").get("type") == "allowed_tools":
        given["tool_choice"] = {"mode": "auto"} | given["tool_choice"]
    function = {"type": "function", "description": None, "parameters": None, "strict": False}
    tools = [
        function | tool if tool.get("type", "function") == "function" else tool for tool in objects_at(given, "tools")
    ]
    conversation = own_conversation(request.get("conversation"))
    return given | {"tools": tools} | ({"conversation": {"id": conversation}} if conversation else {})


def response_to(request: Json, id: str, model: str) -> Json:
    """An empty one, for work that the gateway does itself."""
    return open_body(ReplyPlan("", id, int(time.time()), model, [0])) | repeated_from(request)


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
    return plan.opened.response_id if plan.opened else f"resp_{plan.id}"


def item_id(plan: ReplyPlan, part: Part) -> str:
    """It holds the response's id, which is how an `item_reference` finds it."""
    return f"{_ID_PREFIXES[part.call.kind if part.call else part.kind]}_{plan.id}_{part.index}"


def is_summary(plan: ReplyPlan, part: Part) -> bool:
    """A client that asks for a summary gets the reasoning there, since that is all that it shows."""
    return part.kind == "reasoning" and plan.delivery.reasoning_as_summary


def has_item(part: Part) -> bool:
    """A tool search's arguments are an object, so one that was cut off cannot be shown."""
    return not (part.call and part.call.kind == "tool_search" and part.arguments is None)


def content_body(plan: ReplyPlan, part: Part, text: str, logprobs: list[Logprob]) -> Json:
    if part.kind == "reasoning":
        return {"type": "summary_text" if is_summary(plan, part) else "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": token_scores(logprobs)}


def item_body(plan: ReplyPlan, part: Part, is_opening: bool = False) -> Json:
    status = "in_progress" if is_opening else "incomplete" if part.is_cut_off else "completed"
    item: Json = {"id": item_id(plan, part), "status": status}
    text = "" if is_opening else part.text
    if (call := part.call) is None:
        if part.signature and not is_opening:
            item["encrypted_content"] = part.signature
        content = [] if is_opening else [content_body(plan, part, text, part.logprobs)]
        if is_summary(plan, part):
            return item | {"type": "reasoning", "summary": content}
        item["content"] = content
        return item | (
            {"type": "message", "role": "assistant"} if part.kind == "text" else {"type": "reasoning", "summary": []}
        )
    item["call_id"] = call.id
    if call.kind == "tool_search":
        arguments = {} if is_opening else part.arguments
        return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    item |= {"name": call.name, "namespace": call.namespace} if call.namespace else {"name": call.name}
    if call.kind == "free_text":
        return item | {"type": "custom_tool_call", "input": text}
    return item | {"type": "function_call", "arguments": text}


def open_body(plan: ReplyPlan) -> Json:
    head = {"id": response_id(plan), "object": "response", "created_at": plan.created, "model": plan.model}
    state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "output": [], "usage": None}
    fields = msgspec.json.decode(plan.delivery.repeated_fields, type=dict[str, msgspec.Raw])
    repeated = {
        name: (orjson.Fragment if len(text) > _LONGEST_PARSED else orjson.loads)(bytes(text))
        for name, text in fields.items()
    }
    defaults = {name: value for name, value in plan.sampling_defaults.items() if name in _REPEATED}
    state |= {"completed_at": None, "background": False, "service_tier": "default"}
    return head | state | _REPEATED | defaults | repeated


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> Json:
    (choice,) = choices
    reason = "max_output_tokens" if choice.reason == "length" else choice.reason
    return open_body(plan) | {
        "status": "incomplete" if choice.is_cut_off else "completed",
        "completed_at": None if choice.is_cut_off else int(time.time()) if plan.completed is None else plan.completed,
        "incomplete_details": {"reason": reason} if choice.is_cut_off else None,
        "output": [item_body(plan, part) for part in choice.parts if has_item(part)],
        "usage": usage_body(usage),
    }


def as_failed(response: Json, error: GatewayError) -> Json:
    # Codex acts on these codes: it compacts, retries, or gives up.
    code = "server_error" if error.status >= 500 or error.status == 408 else "invalid_prompt"
    code = "rate_limit_exceeded" if error.status == 429 else code
    failure = {"code": error.code if error.code == "context_length_exceeded" else code, "message": error.message}
    return response | {
        "status": "failed",
        "error": failure,
        "incomplete_details": None,
        "completed_at": None,
        "store": False,
    }
