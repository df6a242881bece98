"""Gemini, whose stream has no terminal event: it is whole if every candidate has a finish reason."""

from typing import Any

from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.repair import Repair
from gateway.sse.framing import Frame
from gateway.sse.payloads import Payload, count_at, dump, object_at, objects_at, text_at


class GeminiRepair(Repair):
    def __init__(self, plan: RelayPlan) -> None:
        super().__init__(plan)
        self._finished: dict[int, bool] = {}

    def close(self, said_done: bool) -> list[Payload]:
        self.is_over = bool(self._finished) and all(self._finished.values())
        return super().close(said_done)

    def repair_body(self, body: Payload) -> None:
        self._repair_event(body)
        if self._finished:
            self.close(said_done=False)

    def as_stream(self, body: Any) -> list[Any]:
        return body if isinstance(body, list) else [body]

    def _repair_event(self, payload: Payload) -> list[Payload]:
        self.has_output = True
        for candidate in objects_at(payload.value, "candidates"):
            index = count_at(candidate, "index") or 0
            self._finished[index] = self._finished.get(index) or bool(text_at(candidate, "finishReason"))
        if text_at(object_at(payload.value, "promptFeedback"), "blockReason"):
            self._finished[0] = True
        if (frame := payload.frame) and frame.data and frame.raw.strip(b"\r\n") != b"data: " + frame.data:
            # Google's SDK takes every other line for JSON.
            line = dump(payload.value) if b"\n" in frame.data else frame.data
            payload.frame = Frame(b"data: %b%b" % (line, 2 * frame.line_end))
        return [payload]

    def _is_own_error(self, payload: Payload) -> bool:
        return False  # from a `data:` event, Gemini CLI would lose it
