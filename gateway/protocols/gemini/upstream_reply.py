"""Gemini's chunks."""

from gateway.conversation import Json
from gateway.events import FinishReason, Usage
from gateway.protocols.common.signed_reasoning import pack_signature
from gateway.protocols.upstream.ordering import OrderedChoice
from gateway.protocols.upstream.reader import Reader, ended_badly
from gateway.sse.payloads import count_at, dump, object_at, objects_at, text_at

_FILTERS = ["SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"]
_REASONS: dict[str, FinishReason] = {"STOP": "stop", "MAX_TOKENS": "length"}
_REASONS |= dict.fromkeys(_FILTERS, "content_filter")


class GeminiReader(Reader):
    def take(self, event: Json) -> None:
        for candidate in objects_at(event, "candidates"):
            choice = self._reply.choice(count_at(candidate, "index"))
            for part in objects_at(object_at(candidate, "content"), "parts"):
                _take_part(choice, part)
            if reason := text_at(candidate, "finishReason"):
                if reason not in _REASONS:
                    raise ended_badly(reason)
                choice.reason = _REASONS[reason]
        if text_at(object_at(event, "promptFeedback"), "blockReason"):
            self._reply.choice().reason = "content_filter"
        if usage := object_at(event, "usageMetadata"):
            prompt, cached, answer, thoughts = (
                count_at(usage, f"{name}TokenCount") or 0
                for name in ("prompt", "cachedContent", "candidates", "thoughts")
            )
            self._reply.usage = Usage(prompt, cached, answer + thoughts, thoughts)


def _take_part(choice: OrderedChoice, part: Json) -> None:
    if call := object_at(part, "functionCall"):
        if signature := text_at(part, "thoughtSignature"):
            choice.reasoning("", pack_signature("gemini", {"thoughtSignature": signature}))
        key = object()
        choice.call(key, text_at(call, "id"), text_at(call, "name"), dump(object_at(call, "args")).decode())
        choice.end_call(key)
    elif part.get("thought"):
        choice.reasoning(text_at(part, "text"))
    else:
        choice.text(text_at(part, "text"))
