"""A streamed response."""

import re
from typing import Any

from msgspec.structs import replace

from gateway.conversation import Json, Opened, ReplyPlan
from gateway.errors import GatewayError
from gateway.events import Arguments, Failure, Reasoning, Start, Text, Usage
from gateway.protocols.common.parts import Part, PartWriter
from gateway.protocols.common.wire import typed_sse
from gateway.protocols.openai.errors import error_body
from gateway.protocols.openai.logprobs import token_scores
from gateway.protocols.responses.body import (
    as_failed,
    content_body,
    has_item,
    is_summary,
    item_body,
    item_id,
    open_body,
    response_id,
    whole_body,
)
from gateway.sse.payloads import object_at, text_at, values_of

# Each kind of part's name in events, and the field that holds all of its text.
_STREAMED_AS = {
    "text": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "summary": ("response.reasoning_summary_text", "text"),
    "function": ("response.function_call_arguments", "arguments"),
    "free_text": ("response.custom_tool_call_input", "input"),
}
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number"\s*:\s*(\d{1,16})')


def failure_values(error: GatewayError, response: Json, number: int) -> list[Json]:
    """openai's SDK raises the nested form's message, its types describe the flat one, and Codex reads neither."""
    flat = {"code": error.code, "message": error.message, "param": error.param}
    return [
        {"type": "error", "sequence_number": number, **flat, **error_body(error)},
        {"type": "response.failed", "sequence_number": number + 1, "response": as_failed(response, error)},
    ]


def failure_events(error: GatewayError, response: Json, number: int) -> bytes:
    return b"".join(map(typed_sse, failure_values(error, response, number)))


def opened_by(plan: ReplyPlan, last_output: bytes) -> Opened | None:
    """How far the client's stream has come."""
    if not (numbers := _SEQUENCE_NUMBER.findall(last_output)):
        return plan.opened
    ids = (text_at(object_at(value, "response"), "id") for value in values_of(last_output))
    return Opened(next(filter(None, ids), response_id(plan)), int(numbers[-1]) + 1)


def failure_event(error: GatewayError, plan: ReplyPlan, last_output: bytes) -> bytes:
    return b"".join(ResponseStream(replace(plan, opened=opened_by(plan, last_output))).write(Failure(error)))


class ResponseStream(PartWriter):
    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan)
        self._sent = plan.opened.events if plan.opened else 0
        self._streamed_as: tuple[str, str] | None = None
        self._place: Json = {}
        self._part_event = ""

    def heartbeat(self) -> bytes:
        """Codex's idle timer counts only events."""
        return b"".join(self._opening() or [self._event("response.in_progress", response=open_body(self._plan))])

    def _opening(self) -> list[bytes]:
        if self._sent:
            return []
        response = open_body(self._plan)
        return [self._event(kind, response=response) for kind in ("response.created", "response.in_progress")]

    def _start(self, event: Start) -> list[bytes]:
        return self._opening()

    def _open(self, part: Part) -> list[bytes]:
        kind = "summary" if is_summary(self._plan, part) else part.kind
        self._streamed_as = _STREAMED_AS.get(part.call.kind if part.call else kind)
        if self._streamed_as is None:  # a tool search goes out whole, at its end
            return []
        self._place = {"item_id": item_id(self._plan, part), "output_index": part.index}
        wire = [self._item_added(part)]
        if part.call is None:
            self._part_event = "response.reasoning_summary_part" if kind == "summary" else "response.content_part"
            self._place["summary_index" if kind == "summary" else "content_index"] = 0
            blank = content_body(self._plan, part, "", [])
            wire.append(self._event(f"{self._part_event}.added", **self._place, part=blank))
        return wire

    def _item_added(self, part: Part) -> bytes:
        item = item_body(self._plan, part, is_opening=True)
        return self._event("response.output_item.added", output_index=part.index, item=item)

    def _delta(self, part: Part, event: Text | Reasoning | Arguments) -> list[bytes]:
        if self._streamed_as is None:
            return []
        scores = {"logprobs": token_scores(event.logprobs or [])} if isinstance(event, Text) else {}
        return [self._event(f"{self._streamed_as[0]}.delta", **self._place, delta=event.text, **scores)]

    def _close(self, part: Part) -> list[bytes]:
        if not has_item(part):
            return []
        wire = []
        item = item_body(self._plan, part)
        if self._streamed_as is None:
            wire.append(self._item_added(part))
        else:
            name, field = self._streamed_as
            whole: Json = {field: part.text}
            if part.kind == "text":
                whole["logprobs"] = token_scores(part.logprobs)
            elif part.call:
                whole["name"] = part.call.name
            wire.append(self._event(f"{name}.done", **self._place, **whole))
        if part.call is None:
            (content,) = item.get("content") or item["summary"]
            wire.append(self._event(f"{self._part_event}.done", **self._place, part=content))
        return [*wire, self._event("response.output_item.done", output_index=part.index, item=item)]

    def _end(self, usage: Usage) -> list[bytes]:
        response = whole_body(self._plan, [self._choice], usage)
        return [self._event(f"response.{response['status']}", response=response)]

    def _fail(self, error: GatewayError) -> list[bytes]:
        output = [item_body(self._plan, part) for part in self._choice.parts if has_item(part)]
        response = open_body(self._plan) | {"output": output}
        return [*self._opening(), failure_events(error, response, self._sent)]

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._sent += 1
        return typed_sse({"type": kind, "sequence_number": self._sent - 1, **fields})
