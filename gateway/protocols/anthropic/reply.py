"""Anthropic's replies, streamed and not, and its errors."""

from gateway.conversation import Json, ReplyPlan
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
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: GatewayError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    kind = "overloaded_error" if error.code == "overloaded" else kind
    return {"type": "error", "error": {"type": kind, "message": error.message} | error.own_fields}


def failure_event(error: GatewayError, *_: object) -> bytes:
    return typed_sse(error_body(error))


def _block(part: Part, is_opening: bool = False) -> Json:
    if part.call:
        arguments = {} if is_opening else exact_arguments(part)
        return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": arguments}
    text = "" if is_opening else part.text
    return (
        {"type": "text", "text": text}
        if part.kind == "text"
        else {"type": "thinking", "thinking": text, "signature": "" if is_opening else part.signature}
    )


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


def _message(plan: ReplyPlan, usage: Usage) -> Json:
    head = {"id": f"msg_{plan.id}", "type": "message", "role": "assistant", "model": plan.model}
    return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> Json:
    (choice,) = choices
    # A call's input is an object, so one that was cut off shows only in the stop reason.
    content = [_block(part) for part in choice.parts if not part.call or part.arguments is not None]
    return _message(plan, usage) | {"content": content} | _stop(choice)


class MessageStream(PartWriter):
    """A call opens with its first arguments. One that was cut off before any would read as a call with none."""

    def heartbeat(self) -> bytes:
        return typed_sse({"type": "ping"})

    def _start(self, event: Start) -> list[bytes]:
        usage = Usage(self._plan.prompt_lengths[0], event.cached_tokens, 0, cache_writes=event.cache_writes)
        return [typed_sse({"type": "message_start", "message": _message(self._plan, usage)})]

    def _open(self, part: Part) -> list[bytes]:
        return [] if part.call else self._block_start(part)

    def _block_start(self, part: Part) -> list[bytes]:
        block = _block(part, is_opening=True)
        return [typed_sse({"type": "content_block_start", "index": part.index, "content_block": block})]

    def _delta(self, part: Part, event: Text | Reasoning | Arguments) -> list[bytes]:
        kind, field = _DELTAS[part.kind]
        delta = {"type": kind, field: event.text}
        opening = self._block_start(part) if part.call and len(part.pieces) == 1 else []
        return [*opening, typed_sse({"type": "content_block_delta", "index": part.index, "delta": delta})]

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
