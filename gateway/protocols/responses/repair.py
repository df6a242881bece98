"""Responses: the opening, the ending and the sequence numbers, around the items' lifecycle."""

from typing import Any

from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols.openai.repair_fields import SERVICE_TIERS, repair_service_tier
from gateway.protocols.responses.body import open_body, usage_body
from gateway.protocols.responses.repair_calls import Calls
from gateway.protocols.responses.repair_fields import (
    repair_arguments,
    repair_contents,
    whole_usage,
    with_required_fields,
)
from gateway.protocols.responses.repair_lifecycle import ITEM_EVENTS, Lifecycle
from gateway.protocols.responses.repair_summaries import Summaries
from gateway.protocols.responses.stream import failure_values
from gateway.protocols.upstream.errors import ReportedFailure, cut_off, ended_badly, error_in, is_error, may_be_quoted
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.repair import Repair
from gateway.sse.payloads import Payload, count_at, object_at, objects_at, text_at

_CREATED, _IN_PROGRESS = "response.created", "response.in_progress"
_OPENINGS = (_CREATED, "response.queued", _IN_PROGRESS)
_ENDINGS = ("response.completed", "response.incomplete")
_NUMBERED = ITEM_EVENTS | {*_OPENINGS, *_ENDINGS, "response.failed", "error"}
_UNFINISHED: Json = {"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None}
_REQUIRED = ("created_at", "model", "parallel_tool_calls", "tool_choice", "tools")


class ResponsesRepair(Repair):
    def __init__(self, plan: RelayPlan) -> None:
        super().__init__(plan)
        self._lifecycle = Lifecycle(plan.reply.id)
        self._calls = Calls(self._call_ids, plan, self._refuse_call)
        self._summaries = Summaries(plan.signer) if plan.reply.delivery.reasoning_as_summary else None
        opened = plan.reply.opened
        self._response: Json | None = open_body(plan.reply) if opened else None  # as the client was first told of it
        self._next_number = opened.events if opened else 0
        self._keeps_numbers = opened is None
        self._reported: Payload | None = None

    def take(self, payload: Payload) -> list[Payload]:
        value = payload.value
        name = text_at(value, "type")
        if not name and isinstance(value, dict) and (name := _name_of(payload)) in _NUMBERED:
            payload.set(value, "type", name)
        response = object_at(value, "response")
        self.meter.take(object_at(response, "usage"))
        if name == "response.failed" or (name in _ENDINGS and response.get("status") == "failed"):
            raise self._failed(payload, response)
        if self._reported:
            raise self._failed()
        if name == "error" or (name not in _NUMBERED and not name.startswith("response.") and is_error(value)):
            self._reported, self.is_over = payload, True  # its `response.failed` may follow
            return []
        if not text_at(value, "type"):
            return []  # no client could tell what it is
        repair_contents(payload)
        repair_arguments(payload)
        if self.is_over:
            return [] if name in _NUMBERED else [payload]
        if name in _OPENINGS:
            return self._finished(self._take_opening(name, payload, response))
        if name.startswith("response."):
            self.has_output = True
        opening = self._opening(response or {"id": text_at(value, "response_id")})
        if name in _ENDINGS:
            return self._finished(opening + self._take_ending(name, payload, response))
        self._lifecycle.take(name, payload)
        return self._finished(opening + self._lifecycle.drain())

    def close(self, said_done: bool) -> list[Payload]:
        if self._reported:
            raise self._failed()
        if said_done and not self.is_over and not self._lifecycle.awaits_arguments:
            return self.take(Payload({"type": "response.completed"}))
        return super().close(said_done)

    def as_stream(self, body: Any) -> list[Any]:
        status = text_at(body, "status")
        if status == "failed":
            raise error_in(body)
        if not status and objects_at(body, "output"):
            status = "incomplete" if body.get("incomplete_details") else "completed"
        if f"response.{status}" not in _ENDINGS:
            raise cut_off()
        return [{"type": f"response.{status}", "response": body}]

    def as_body(self, events: list[Json]) -> Json:
        ending = next(event for event in reversed(events) if event.get("type") in _ENDINGS)
        return object_at(ending, "response")

    def heartbeat(self) -> list[Payload]:
        if self.is_over:
            return []
        return self._numbered(self._opening({}) or [Payload({"type": _IN_PROGRESS, "response": self._response})])

    def failure(self, error: GatewayError) -> list[Payload]:
        sent = self._opening({}) + self._lifecycle.drain(is_last=True)
        response = (self._response or {}) | {"output": self._lifecycle.output_so_far()}
        return self._finished(sent + [Payload(each) for each in failure_values(error, response, 0)])

    def _opening(self, known: Json) -> list[Payload]:
        if self._response is not None:
            return []
        said = {name: value for name, value in known.items() if value not in (None, "")}
        self._response = open_body(self._plan.reply) | said | _UNFINISHED
        self._repair_response(Payload(None), self._response)
        return [Payload({"type": name, "response": self._response}) for name in (_CREATED, _IN_PROGRESS)]

    def _take_opening(self, name: str, payload: Payload, response: Json) -> list[Payload]:
        if name == _CREATED and self._response is None and text_at(response, "id"):
            if response.get("output") != []:
                payload.set(response, "output", [])
            self._repair_response(payload, response)
            self._response = response | {"status": "in_progress"}
            return [payload]
        created = self._opening(response)[:1]
        if name == _CREATED:
            self._keeps_numbers = False
            return created
        self._identify(payload, response)
        return [*created, payload]

    def _take_ending(self, name: str, payload: Payload, response: Json) -> list[Payload]:
        if response.get("status") not in (None, "", "in_progress", "completed", "incomplete"):
            raise ended_badly(str(response["status"]))
        self.is_over = True
        response = self._identify(payload, response)
        if response.get("status") in (None, "", "in_progress"):
            payload.set(response, "status", name.removeprefix("response."))
        if response["status"] == "incomplete" and name == "response.completed":  # as vLLM ends a cut-off reply
            payload = Payload(payload.value | {"type": "response.incomplete"})
        if estimate := self._estimate_if_uncounted():
            payload.set(response, "usage", usage_body(estimate))
        self._lifecycle.finish(payload, response, "completed" if response["status"] == "completed" else "incomplete")
        return [*self._lifecycle.drain(is_last=True), payload]

    def _identify(self, payload: Payload, response: Json) -> Json:
        """The event's response, under the id that the client knows."""
        known = self._response or {}
        if not response:
            payload.value["response"] = response = dict(known)
            payload.is_changed = True
        payload.set(response, "id", known["id"])
        self._repair_response(payload, response)
        return response

    def _repair_response(self, payload: Payload, response: Json) -> None:
        for name, value in self._plan.lineage.items():
            payload.set(response, name, value)
        payload.set(response, "object", "response")
        for name in _REQUIRED:
            if response.get(name) is None:
                payload.set(response, name, (self._response or open_body(self._plan.reply))[name])
        if response.get("usage") is not None:
            payload.set(response, "usage", whole_usage(object_at(response, "usage")))
        repair_service_tier(payload, response, (*SERVICE_TIERS, "ultrafast"))
        for tool in objects_at(response, "tools") if self._plan.tool_names else ():
            if text_at(tool, "name") in self._plan.tool_names:
                payload.set(tool, "name", self._plan.tool_names[tool["name"]])

    def _failed(self, terminal: Payload | None = None, response: Json | None = None) -> ReportedFailure:
        """The upstream's own events pass if it sent both: openai's SDK raises only on one, and Codex on the other."""
        reported = self._reported
        error = error_in(response if object_at(response, "error") or reported is None else reported.value)
        is_whole = terminal and text_at(terminal.value, "type") == "response.failed" and object_at(response, "error")
        if not (terminal and is_whole and self._response and may_be_quoted(error)):
            return ReportedFailure(error, [])
        self._identify(terminal, response or {})
        if not (reported and text_at(reported.value, "type") == "error" and self._is_own_error(reported)):
            reported = Payload(failure_values(error, {}, 0)[0])
        return ReportedFailure(error, self._finished([*self._lifecycle.drain(is_last=True), reported, terminal]))

    def _finished(self, payloads: list[Payload]) -> list[Payload]:
        """Takes events whose order and ids are right through the stages that need those."""
        for payload in payloads:
            self._calls.take(with_required_fields(payload))
        ready = self._calls.drain()
        if self._summaries:
            ready = [shown for payload in ready for shown in self._summaries.take(payload)]
            self._keeps_numbers = False
        return self._numbered(ready)

    def _numbered(self, payloads: list[Payload]) -> list[Payload]:
        """The upstream's numbers stay for as long as they rise and nothing has been added or dropped."""
        for payload in payloads:
            value = payload.value
            given = count_at(value, "sequence_number")
            if given is None and text_at(value, "type") not in _NUMBERED:
                continue
            if payload.frame is None or given is None or given < self._next_number:
                self._keeps_numbers = False
            number = given if self._keeps_numbers and given is not None else self._next_number
            payload.set(value, "sequence_number", number)
            self._next_number = number + 1
        return payloads


def _name_of(payload: Payload) -> str:
    return payload.frame.name.decode(errors="replace") if payload.frame else ""
