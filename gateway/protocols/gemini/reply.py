"""This module writes Gemini's replies, streamed and not, and its errors."""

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
    usual = "INTERNAL" if error.status >= 500 else "INVALID_ARGUMENT"
    status = _STATUSES.get(error.status, usual)
    body: Json = {"code": error.status, "message": error.message, "status": status}
    body |= error.own_fields
    details = objects_at(body, "details")
    if error.retry_after_s and not any("retryDelay" in detail for detail in details):
        # Gemini CLI reads the delay here, and not from Retry-After.
        delay = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{error.retry_after_s}s"}
        body["details"] = [*details, delay]
    return {"error": body}


def _failure(error: GatewayError, plan: ReplyPlan, has_output: bool) -> bytes:
    """Write a stream's error. In SSE it is bare JSON: Gemini CLI would lose a `data:` event, and exit with success."""
    body = json_line(error_body(error))
    if not plan.delivery.as_json_array:
        return body
    lead = b"," if has_output else b"["
    return lead + body + b"]"


def failure_event(error: GatewayError, plan: ReplyPlan, last_output: bytes) -> bytes:
    return _failure(error, plan, bool(last_output.strip()))


def _call_parts(part: Part, choice: WholeChoice) -> list[Json]:
    """Return a call as a part. Arguments are an object here, so a broken call can show only in the finish reason."""
    if part.call is None or part.is_cut_off:
        return []
    arguments = exact_arguments(part)
    if arguments is None:
        return []

    body: Json = {"functionCall": {"id": part.call.id, "name": part.call.name, "args": arguments}}
    is_first = part.call.index == 0
    reasoning = choice.joined("reasoning") if is_first else ""
    if is_first and (reasoning or choice.signatures):
        body["thoughtSignature"] = sign(reasoning, choice.signatures)
    elif part.signature:
        body["thoughtSignature"] = sign("", part.signature)
    return [body]


def _prose_parts(text: str, is_thought: bool, plan: ReplyPlan) -> list[Json]:
    if not is_thought:
        return [{"text": text}]
    if text and plan.delivery.show_reasoning:
        return [{"text": text, "thought": True}]
    return []


def _scored(token: bytes, logprob: float | None) -> Json:
    return {"token": token.decode(errors="backslashreplace"), "logProbability": logprob}


def _alternatives(chosen: Logprob) -> Json:
    return {"candidates": [_scored(token, logprob) for token, logprob in chosen.top]}


def _candidate(index: int, parts: list[Json], logprobs: list[Logprob] | None = None) -> Json:
    candidate: Json = {"content": {"role": "model", "parts": parts or [{"text": ""}]}, "index": index}
    if logprobs:
        candidate["logprobsResult"] = {
            "chosenCandidates": [_scored(chosen.token, chosen.logprob) for chosen in logprobs],
            "topCandidates": [_alternatives(chosen) for chosen in logprobs],
        }
    return candidate


def _finish_reason(choice: WholeChoice) -> str:
    if choice.reason == "length":
        return "MAX_TOKENS"
    if choice.reason == "content_filter":
        return "SAFETY"
    if choice.reason == "malformed_call" or any(part.call and part.arguments is None for part in choice.parts):
        return "MALFORMED_FUNCTION_CALL"
    return "STOP"


def _body(plan: ReplyPlan, candidates: list[Json], usage: Usage | None = None) -> Json:
    body: Json = {"candidates": candidates, "modelVersion": plan.model, "responseId": plan.id}
    if usage is not None:
        body["usageMetadata"] = usage_body(usage)
    return body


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
            if part.call:
                parts += _call_parts(part, choice)
            else:
                parts += _prose_parts(part.separator + part.text, part.kind == "reasoning", plan)
        candidate = _candidate(index, parts, choice.logprobs)
        candidate["finishReason"] = _finish_reason(choice)
        candidates.append(candidate)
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
            case Reasoning(text="") if self._ends_in_call(event.choice):
                # The signature came after its call, which has not gone out yet.
                self._choices[event.choice].parts[-1].signature += event.signature or ""
            case Text() | Reasoning() | CallStart():
                parts = self._open_call(event.choice)
                self._choices[event.choice].add(event)
                logprobs = None
                if isinstance(event, Text):
                    logprobs = event.logprobs
                    # Gemini's clients join all the parts of a text, with nothing between them.
                    parts += _prose_parts(event.separator + event.text, is_thought=False, plan=self._plan)
                elif isinstance(event, Reasoning):
                    parts += _prose_parts(event.text, is_thought=True, plan=self._plan)
                if parts:
                    candidate = _candidate(event.choice, parts, logprobs)
                    return [self._chunk(_body(self._plan, [candidate]))]
            case Arguments():
                self._choices[event.choice].add(event)
            case Finish():
                self._choices[event.choice].finish(event)
            case End():
                return [self._last_chunk(event.usage)]
            case Failure():
                return [_failure(event.error, self._plan, self._has_output)]
            case Start():
                pass
            case _:
                assert_never(event)
        return []

    def _ends_in_call(self, choice: int) -> bool:
        parts = self._choices[choice].parts
        return bool(parts and parts[-1].call)

    def _open_call(self, choice: int) -> list[Json]:
        """Return the call that a choice has been making, now that it has ended."""
        parts = self._choices[choice].parts
        if not parts:
            return []
        return _call_parts(parts[-1], self._choices[choice])

    def _last_chunk(self, usage: Usage) -> bytes:
        candidates = []
        for index, choice in enumerate(self._choices):
            candidate = _candidate(index, self._open_call(index))
            candidate["finishReason"] = _finish_reason(choice)
            candidates.append(candidate)
        chunk = self._chunk(_body(self._plan, candidates, usage))
        if self._plan.delivery.as_json_array:
            return chunk + b"]"
        return chunk

    def _chunk(self, body: Json) -> bytes:
        if not self._plan.delivery.as_json_array:
            return sse(body)
        lead = b"," if self._has_output else b"["
        self._has_output = True
        return b"%b%b\n" % (lead, json_line(body))
