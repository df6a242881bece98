"""This module reads the events of an upstream that speaks Messages."""

from gateway.conversation import Json
from gateway.events import FinishReason
from gateway.protocols.upstream.ordering import OrderedReply
from gateway.protocols.upstream.reader import Reader
from gateway.sse.payloads import count_at, dump, encodable, object_at, text_at

_ANSWER = "answer"  # in place of the type of a call that stands for JSON mode
_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "content_filter",
}


class AnthropicReader(Reader):
    def __init__(self, reply: OrderedReply) -> None:
        super().__init__(reply)
        self._choice = reply.choice()
        self._blocks: dict[int | None, tuple[Json, list[str]]] = {}  # the open ones, with their thinking or JSON

    def take(self, event: Json) -> None:
        index = count_at(event, "index")
        match text_at(event, "type"):
            case "content_block_delta":
                self._extend(index, object_at(event, "delta"))
            case "content_block_start":
                self._open(index, object_at(event, "content_block"))
            case "content_block_stop":
                self._close(index)
            case "message_delta":
                self._finish(object_at(event, "delta"))

    def _open(self, index: int | None, block: Json) -> None:
        self._blocks[index] = (block, [])
        if block.get("type") == "tool_use":
            name = text_at(block, "name")
            if name == self._reply.plan.answer_tool:
                block["type"] = _ANSWER
            else:
                block["key"] = object()
                self._choice.call(block["key"], text_at(block, "id"), name, ends_text=True)
        self._extend(index, block | {"signature": ""})

    def _finish(self, delta: Json) -> None:
        reason = text_at(delta, "stop_reason")
        if reason:
            self._choice.reason = _REASONS.get(reason, "stop")
            self._choice.stop_string = encodable(text_at(delta, "stop_sequence")) or None

    def _extend(self, index: int | None, delta: Json) -> None:
        block, pieces = self._blocks.get(index, ({}, []))
        self._choice.text(text_at(delta, "text"))
        thought = text_at(delta, "thinking")
        if thought:
            pieces.append(thought)
            self._choice.reasoning(thought)
        signature = text_at(delta, "signature")
        if signature:
            block["signature"] = text_at(block, "signature") + signature

        kind = block.get("type")
        if kind not in ("tool_use", _ANSWER):
            return
        arguments = text_at(delta, "partial_json")
        if not arguments:
            return
        pieces.append(arguments)
        if kind == _ANSWER:
            self._choice.text(arguments)
        else:
            self._choice.call(block["key"], arguments=arguments)

    def _close(self, index: int | None) -> None:
        block, pieces = self._blocks.pop(index, ({}, []))
        kind = block.get("type")
        if kind == "tool_use":
            if not pieces and object_at(block, "input"):
                self._choice.call(block["key"], arguments=dump(block["input"]).decode())
            self._choice.end_call(block["key"])
        elif kind == _ANSWER and not pieces:
            self._choice.text(dump(object_at(block, "input")).decode())
        elif kind == "redacted_thinking":
            self._choice.reasoning("", self._signer.pack("anthropic", block))
        elif kind == "thinking" and block.get("signature"):
            whole = block | {"thinking": "".join(pieces)}
            self._choice.reasoning("", self._signer.pack("anthropic", whole))
