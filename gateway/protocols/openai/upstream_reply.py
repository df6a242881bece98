"""Chat's chunks."""

from gateway.conversation import Json
from gateway.events import FinishReason, Usage
from gateway.protocols.upstream.reader import Reader, ended_badly
from gateway.sse.payloads import count_at, encodable, object_at, objects_at, text_at

_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "content_filter",
}


class ChatReader(Reader):
    def take(self, event: Json) -> None:
        for given in objects_at(event, "choices"):
            choice, delta = self._reply.choice(count_at(given, "index")), object_at(given, "delta")
            if thought := text_at(delta, "reasoning_content") or text_at(delta, "reasoning"):
                choice.reasoning(thought)
            choice.text(text_at(delta, "content") or text_at(delta, "refusal"))
            for part in objects_at(delta, "content"):  # Mistral's
                choice.reasoning("".join(text_at(each, "text") for each in objects_at(part, "thinking")))
                choice.text(text_at(part, "text"))
            for piece in objects_at(delta, "tool_calls"):
                function = object_at(piece, "function")
                choice.call(
                    piece["index"], text_at(piece, "id"), text_at(function, "name"), text_at(function, "arguments")
                )
            if reason := text_at(given, "finish_reason"):
                if reason in ("error", "abort", "insufficient_system_resource"):
                    raise ended_badly(reason)
                choice.reason = _REASONS.get(reason, "stop")
                choice.stop_string = _stop_string(given)
        if usage := object_at(event, "usage"):
            self._reply.usage = Usage(
                count_at(usage, "prompt_tokens") or 0,
                count_at(object_at(usage, "prompt_tokens_details"), "cached_tokens") or 0,
                count_at(usage, "completion_tokens") or 0,
                count_at(object_at(usage, "completion_tokens_details"), "reasoning_tokens") or 0,
            )


def _stop_string(choice: Json) -> str | None:
    """Only vLLM and SGLang say which one matched."""
    text = text_at(choice, "stop_reason") or text_at(choice, "matched_stop")
    return encodable(text) or None
