"""This module writes Anthropic's replies, streamed and not, and its errors."""

from gateway.conversation import CacheComparison, Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.events import Arguments, Reasoning, Start, Text, Usage
from gateway.protocols.common.arguments import exact_arguments
from gateway.protocols.common.parts import Part, PartWriter, WholeChoice
from gateway.protocols.common.wire import typed_sse

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_CHANGES = ("model_changed", "system_changed", "tools_changed", "messages_changed")
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _error_type(error: GatewayError) -> str:
    if error.code == "overloaded":
        return "overloaded_error"
    if error.status in _ERROR_TYPES:
        return _ERROR_TYPES[error.status]
    if error.status >= 500:
        return "api_error"
    return "invalid_request_error"


def error_body(error: GatewayError) -> Json:
    body = {"type": _error_type(error), "message": error.message}
    return {"type": "error", "error": body | error.own_fields}


def failure_event(error: GatewayError, *_: object) -> bytes:
    return typed_sse(error_body(error))


def _empty_block(part: Part) -> Json:
    if part.call:
        return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": {}}
    if part.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _whole_block(part: Part) -> Json | None:
    """Return a part's block. A call's input is an object, so a call that was cut off shows only in the stop reason."""
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": part.signature}
    arguments = exact_arguments(part)
    if arguments is None:
        return None
    return _empty_block(part) | {"input": arguments}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens - usage.cache_writes,
        "cache_creation_input_tokens": usage.cache_writes,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }


def _stop(choice: WholeChoice) -> Json:
    reason = "stop_sequence" if choice.stop_string else _STOP_REASONS[choice.reason]
    return {"stop_reason": reason, "stop_sequence": choice.stop_string}


def _diagnostics(comparison: CacheComparison) -> Json | None:
    if comparison.kind == "unchanged":
        return None
    reason: Json = {"type": "unavailable"}
    if comparison.kind in _CHANGES:
        reason = {"type": comparison.kind, "cache_missed_input_tokens": comparison.missed_tokens}
    elif comparison.kind == "not_found":
        reason = {"type": "previous_message_not_found"}
    return {"cache_miss_reason": reason}


def _message(plan: ReplyPlan, usage: Usage) -> Json:
    head: Json = {"id": f"msg_{plan.id}", "type": "message", "role": "assistant", "model": plan.model}
    if plan.cache_comparison:
        head["diagnostics"] = _diagnostics(plan.cache_comparison)
    return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> Json:
    (choice,) = choices
    blocks = [_whole_block(part) for part in choice.parts]
    content = [block for block in blocks if block]
    return _message(plan, usage) | {"content": content} | _stop(choice)


class MessageStream(PartWriter):
    """A call opens with its first arguments. One that was cut off before any would read as a call with none."""

    def heartbeat(self) -> bytes:
        return typed_sse({"type": "ping"})

    def _start(self, event: Start) -> list[bytes]:
        usage = Usage(self._plan.prompt_lengths[0], event.cached_tokens, 0, cache_writes=event.cache_writes)
        return [typed_sse({"type": "message_start", "message": _message(self._plan, usage)})]

    def _open(self, part: Part) -> list[bytes]:
        if part.call:
            return []
        return self._block_start(part)

    def _block_start(self, part: Part) -> list[bytes]:
        block = _empty_block(part)
        return [typed_sse({"type": "content_block_start", "index": part.index, "content_block": block})]

    def _delta(self, part: Part, event: Text | Reasoning | Arguments) -> list[bytes]:
        kind, field = _DELTAS[part.kind]
        delta = {"type": kind, field: event.text}
        wire = []
        if part.call and len(part.pieces) == 1:
            wire = self._block_start(part)
        wire.append(typed_sse({"type": "content_block_delta", "index": part.index, "delta": delta}))
        return wire

    def _close(self, part: Part) -> list[bytes]:
        if part.call and not part.pieces:
            return []
        stop = typed_sse({"type": "content_block_stop", "index": part.index})
        if not part.signature:
            return [stop]
        delta = {"type": "signature_delta", "signature": part.signature}
        return [typed_sse({"type": "content_block_delta", "index": part.index, "delta": delta}), stop]

    def _end(self, usage: Usage) -> list[bytes]:
        delta = {"type": "message_delta", "delta": _stop(self._choice), "usage": _usage(usage)}
        return [typed_sse(delta), typed_sse({"type": "message_stop"})]

    def _fail(self, error: GatewayError) -> list[bytes]:
        return [failure_event(error)]
