"""Anthropic's Messages."""

from typing import Any

from gateway.protocols.upstream.errors import cut_off
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.repair import Repair
from gateway.sse.framing import Frame
from gateway.sse.payloads import Payload, count_at, dump, object_at, objects_at, text_at

_BLANK_BLOCKS = {
    "text_delta": {"type": "text", "text": ""},
    "thinking_delta": {"type": "thinking", "thinking": "", "signature": ""},
}


class AnthropicRepair(Repair):
    def __init__(self, plan: RelayPlan) -> None:
        super().__init__(plan)
        self._has_started = False
        self._has_stop_reason = False
        self._opened_blocks: set[int | None] = set()

    def close(self, said_done: bool) -> list[Payload]:
        if self._has_stop_reason and not self.is_over:
            return self._repair_event(Payload({"type": "message_stop"}))
        return super().close(said_done)

    def may_repeat(self, taken: Payload) -> bool:
        return text_at(taken.value, "type") == "content_block_delta"

    def repair_body(self, body: Payload) -> None:
        if text_at(body.value, "type") == "message" and body.value.get("stop_reason", "") is None:
            raise cut_off()

    def as_stream(self, body: Any) -> list[Any]:
        if not text_at(body, "stop_reason"):
            raise cut_off()
        opening = body | {"content": [], "stop_reason": None, "stop_sequence": None}
        opening["usage"] = object_at(body, "usage") | {"output_tokens": 0}
        events: list[Any] = [{"type": "message_start", "message": opening}]
        for index, block in enumerate(objects_at(body, "content")):
            blank, deltas = _as_deltas(block)
            events.append({"type": "content_block_start", "index": index, "content_block": block | blank})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        stop = {name: body.get(name) for name in ("stop_reason", "stop_sequence")}
        return [*events, {"type": "message_delta", "delta": stop, "usage": object_at(body, "usage")}]

    def _repair_event(self, payload: Payload) -> list[Payload]:
        kind = text_at(payload.value, "type")
        if kind not in ("message_start", "ping"):
            self.has_output = True
        if kind == "message_start":
            self._has_started = True
        if kind == "message_delta":
            if text_at(object_at(payload.value, "delta"), "stop_reason"):
                self._has_stop_reason = True
        elif kind == "message_stop":
            if not self._has_started:
                raise cut_off()
            self.is_over = True
        if (frame := payload.frame) and not frame.name and kind.isascii() and kind.isidentifier():
            # Clients do not see an event that has no name.
            payload.frame = Frame(b"event: %b%b%b" % (kind.encode(), frame.line_end, frame.raw.lstrip(b"\r\n")))
        return [*self._missing_start(kind, payload.value), payload]

    def _missing_start(self, kind: str, event: Any) -> list[Payload]:
        if not kind.startswith("content_block_") or (index := count_at(event, "index")) in self._opened_blocks:
            return []
        self._opened_blocks.add(index)
        blank = _BLANK_BLOCKS.get(text_at(object_at(event, "delta"), "type"))
        return [Payload({"type": "content_block_start", "index": index, "content_block": dict(blank)})] if blank else []

    def _is_own_error(self, payload: Payload) -> bool:
        return super()._is_own_error(payload) and payload.frame is not None and payload.frame.name == b"error"


def _as_deltas(block: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """What a block's opening leaves out, and the deltas that bring it."""
    match block:
        case {"type": "text", "text": text}:
            return {"text": ""}, [{"type": "text_delta", "text": text}]
        case {"type": "thinking", "thinking": text}:
            signed = {"type": "signature_delta", "signature": text_at(block, "signature")}
            return {"thinking": "", "signature": ""}, [{"type": "thinking_delta", "thinking": text}, signed]
        case {"input": arguments}:
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": dump(arguments).decode()}]
    return {}, []
