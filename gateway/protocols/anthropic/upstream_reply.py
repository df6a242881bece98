"""Anthropic's events."""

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
                block = object_at(event, "content_block")
                self._blocks[index] = (block, [])
                if block.get("type") == "tool_use" and text_at(block, "name") == self._reply.plan.answer_tool:
                    block["type"] = _ANSWER
                elif block.get("type") == "tool_use":
                    block["key"] = object()
                    self._choice.call(block["key"], text_at(block, "id"), text_at(block, "name"))
                self._extend(index, block | {"signature": ""})
            case "content_block_stop":
                self._close(index)
            case "message_delta":
                if reason := text_at(object_at(event, "delta"), "stop_reason"):
                    self._choice.reason = _REASONS.get(reason, "stop")
                    stop = text_at(object_at(event, "delta"), "stop_sequence")
                    self._choice.stop_string = encodable(stop) or None

    def _extend(self, index: int | None, delta: Json) -> None:
        block, pieces = self._blocks.get(index, ({}, []))
        self._choice.text(text_at(delta, "text"))
        if thought := text_at(delta, "thinking"):
            pieces.append(thought)
            self._choice.reasoning(thought)
        if signature := text_at(delta, "signature"):
            block["signature"] = text_at(block, "signature") + signature
        if block.get("type") == "tool_use" and (arguments := text_at(delta, "partial_json")):
            pieces.append(arguments)
            self._choice.call(block["key"], arguments=arguments)
        elif block.get("type") == _ANSWER and (arguments := text_at(delta, "partial_json")):
            pieces.append(arguments)
            self._choice.text(arguments)

    def _close(self, index: int | None) -> None:
        block, pieces = self._blocks.pop(index, ({}, []))
        if block.get("type") == "tool_use":
            if not pieces and object_at(block, "input"):
                self._choice.call(block["key"], arguments=dump(block["input"]).decode())
            self._choice.end_call(block["key"])
        elif block.get("type") == _ANSWER and not pieces:
            self._choice.text(dump(object_at(block, "input")).decode())
        elif block.get("type") == "redacted_thinking":
            self._choice.reasoning("", self._signer.pack("anthropic", block))
        elif block.get("type") == "thinking" and block.get("signature"):
            self._choice.reasoning("", self._signer.pack("anthropic", block | {"thinking": "".join(pieces)}))
