"""Gemini's replies, streamed and not, and its errors."""

from typing import assert_never

from gateway.conversation import Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.events import Arguments, CallStart, End, Event, Failure, Finish, Logprob, Reasoning, Start, Text, Usage
from gateway.protocols.common.arguments import exact_arguments
from gateway.protocols.common.parts import Part, WholeChoice
from gateway.protocols.common.wire import json_line, sse
from gateway.protocols.common.writer import Writer
from gateway.protocols.gemini.signatures import sign
from gateway.sse.payloads import objects_at

_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
    529: "UNAVAILABLE",
}


def error_body(error: GatewayError) -> Json:
    status = _STATUSES.get(error.status, "INTERNAL" if error.status >= 500 else "INVALID_ARGUMENT")
    body: Json = {"code": error.status, "message": error.message, "status": status}
    body |= error.own_fields
    details = objects_at(body, "details")
    if error.retry_after_s and not any("retryDelay" in detail for detail in details):
        # Gemini CLI reads the delay here, and not from Retry-After.
        delay = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{error.retry_after_s}s"}
        body["details"] = [*details, delay]
    return {"error": body}


def _failure(error: GatewayError, plan: ReplyPlan, has_output: bool) -> bytes:
    """In SSE it is bare JSON: from a `data:` event, Gemini CLI would lose it and exit with success."""
    body = json_line(error_body(error))
    return b"%b%b]" % (b"," if has_output else b"[", body) if plan.delivery.as_json_array else body


def failure_event(error: GatewayError, plan: ReplyPlan, last_output: bytes) -> bytes:
    return _failure(error, plan, bool(last_output.strip()))


def _call_parts(part: Part, choice: WholeChoice) -> list[Json]:
    """Arguments are an object here, so a call that is cut off or malformed can show only in the finish reason."""
    if part.call is None or part.is_cut_off or (arguments := exact_arguments(part)) is None:
        return []
    body: Json = {"functionCall": {"id": part.call.id, "name": part.call.name, "args": arguments}}
    if part.call.index == 0 and ((reasoning := choice.joined("reasoning")) or choice.signatures):
        body["thoughtSignature"] = sign(reasoning, choice.signatures)
    elif part.signature:
        body["thoughtSignature"] = sign("", part.signature)
    return [body]


def _prose_parts(text: str, is_thought: bool, plan: ReplyPlan) -> list[Json]:
    if not is_thought:
        return [{"text": text}]
    return [{"text": text, "thought": True}] if text and plan.delivery.show_reasoning else []


def _scored(token: bytes, logprob: float | None) -> Json:
    return {"token": token.decode(errors="backslashreplace"), "logProbability": logprob}


def _candidate(index: int, parts: list[Json], logprobs: list[Logprob] | None = None) -> Json:
    candidate: Json = {"content": {"role": "model", "parts": parts or [{"text": ""}]}, "index": index}
    if logprobs:
        candidate["logprobsResult"] = {
            "chosenCandidates": [_scored(each.token, each.logprob) for each in logprobs],
            "topCandidates": [{"candidates": [_scored(*other) for other in each.top]} for each in logprobs],
        }
    return candidate


def _finish(choice: WholeChoice) -> Json:
    if choice.is_cut_off:
        return {"finishReason": "MAX_TOKENS" if choice.reason == "length" else "SAFETY"}
    is_malformed = choice.reason == "malformed_call" or any(
        part.call and part.arguments is None for part in choice.parts
    )
    return {"finishReason": "MALFORMED_FUNCTION_CALL" if is_malformed else "STOP"}


def _body(plan: ReplyPlan, candidates: list[Json], usage: Usage | None = None) -> Json:
    body = {"candidates": candidates, "modelVersion": plan.model, "responseId": plan.id}
    return body if usage is None else body | {"usageMetadata": usage_body(usage)}


def usage_body(usage: Usage) -> Json:
    return {
        "promptTokenCount": usage.prompt_tokens,
        "cachedContentTokenCount": usage.cached_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "thoughtsTokenCount": usage.reasoning_tokens,
        "totalTokenCount": usage.prompt_tokens + usage.output_tokens,
    }


def whole_body(plan: ReplyPlan, choices: list[WholeChoice], usage: Usage) -> Json:
    candidates = []
    for index, choice in enumerate(choices):
        parts = []
        for part in choice.parts:
            parts += _call_parts(part, choice) if part.call else _prose_parts(part.text, part.kind == "reasoning", plan)
        candidates.append(_candidate(index, parts, choice.logprobs) | _finish(choice))
    return _body(plan, candidates, usage)


class ContentStream(Writer):
    """A call goes out whole. The last chunk has every candidate's finish reason, and the usage."""

    has_malformed_finish = True

    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan)
        self._choices = [WholeChoice() for _ in range(plan.choices)]
        self._has_output = False

    def heartbeat(self) -> bytes:
        return b"\n"

    def _encode(self, event: Event) -> list[bytes]:
        match event:
            case Reasoning(text="") if (made := self._choices[event.choice].parts) and made[-1].call:
                made[-1].signature += event.signature or ""  # it came after its call, which has not gone out yet
            case Text() | Reasoning() | CallStart():
                parts, logprobs = self._open_call(event.choice), None
                self._choices[event.choice].add(event)
                if not isinstance(event, CallStart):
                    parts += _prose_parts(event.text, isinstance(event, Reasoning), self._plan)
                    logprobs = event.logprobs if isinstance(event, Text) else None
                return [self._chunk(_body(self._plan, [_candidate(event.choice, parts, logprobs)]))] if parts else []
            case Arguments():
                self._choices[event.choice].add(event)
            case Finish():
                self._choices[event.choice].finish(event)
            case End():
                candidates = [
                    _candidate(index, self._open_call(index)) | _finish(choice)
                    for index, choice in enumerate(self._choices)
                ]
                return [
                    self._chunk(_body(self._plan, candidates, event.usage))
                    + (b"]" if self._plan.delivery.as_json_array else b"")
                ]
            case Failure():
                return [_failure(event.error, self._plan, self._has_output)]
            case Start():
                pass
            case _:
                assert_never(event)
        return []

    def _open_call(self, choice: int) -> list[Json]:
        parts = self._choices[choice].parts
        return _call_parts(parts[-1], self._choices[choice]) if parts else []

    def _chunk(self, body: Json) -> bytes:
        if not self._plan.delivery.as_json_array:
            return sse(body)
        lead, self._has_output = b"," if self._has_output else b"[", True
        return b"%b%b\n" % (lead, json_line(body))
