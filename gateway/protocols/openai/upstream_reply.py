"""Chat's chunks."""

from collections import defaultdict

from gateway.conversation import Json
from gateway.events import FinishReason
from gateway.protocols.upstream.ordering import OrderedChoice, OrderedReply
from gateway.protocols.upstream.reader import Reader, has_media
from gateway.sse.payloads import count_at, encodable, malformed, object_at, objects_at, text_at

_DETAIL_TEXTS = {"text", "summary"}
_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "content_filter"}


class _Unsigned:
    """What one choice has had of the fields that must go back to the upstream, since its last signature."""

    def __init__(self) -> None:
        self.fields: Json = {}
        self._details: list[Json] = []

    def take(self, delta: Json) -> None:
        """OpenRouter streams each detail in pieces, and wants it back whole."""
        for piece in objects_at(delta, "reasoning_details"):
            last = self._details[-1] if self._details else None
            if last and "data" not in piece and all(last.get(name) == piece.get(name) for name in ("type", "index")):
                last |= {name: value for name, value in piece.items() if value and name not in _DETAIL_TEXTS}
            else:
                self._details.append(last := piece | {name: [] for name in _DETAIL_TEXTS if name in piece})
            for name in _DETAIL_TEXTS & piece.keys():
                last.setdefault(name, []).append(text_at(piece, name))
        if extra := object_at(delta, "extra_content"):  # Gemini's
            self.fields["extra_content"] = extra
        for call in objects_at(delta, "tool_calls"):
            if extra := object_at(call, "extra_content"):
                self.fields.setdefault("calls", {})[str(call["index"])] = extra

    def block(self) -> Json:
        details = [each | {name: "".join(each[name]) for name in _DETAIL_TEXTS & each.keys()} for each in self._details]
        return self.fields | {"reasoning_details": details} if details else self.fields


class ChatReader(Reader):
    def __init__(self, reply: OrderedReply) -> None:
        super().__init__(reply)
        self._unsigned: defaultdict[OrderedChoice, _Unsigned] = defaultdict(_Unsigned)
        self._with_other_parts: set[OrderedChoice] = set()
        self._with_answer: set[OrderedChoice] = set()

    def take(self, event: Json) -> None:
        for given in objects_at(event, "choices"):
            choice, delta = self._reply.choice(count_at(given, "index")), object_at(given, "delta")
            has_image = any("image_url" in part for part in objects_at(delta, "content_parts"))
            if has_image or delta.get("images") or object_at(delta, "audio").get("data"):
                raise has_media()
            self._unsigned[choice].take(delta)
            if thought := text_at(delta, "reasoning_content") or text_at(delta, "reasoning"):
                choice.reasoning(thought)
            text = text_at(delta, "content") or text_at(delta, "refusal")
            if text or delta.get("tool_calls") or given.get("finish_reason"):
                self._sign(choice)
            choice.text(text)
            if text or delta.get("tool_calls"):
                self._with_answer.add(choice)
            elif delta.get("content_parts"):
                self._with_other_parts.add(choice)
            function = object_at(delta, "function_call")
            if any(function.values()) and not delta.get("tool_calls"):
                choice.call("legacy", "", text_at(function, "name"), text_at(function, "arguments"))
            for piece in objects_at(delta, "tool_calls"):
                function = object_at(piece, "function")
                choice.call(
                    piece["index"], text_at(piece, "id"), text_at(function, "name"), text_at(function, "arguments")
                )
            if reason := text_at(given, "finish_reason"):
                if choice in self._with_other_parts - self._with_answer:
                    raise malformed("its content cannot be read")
                choice.reason = _REASONS.get(reason, "stop")
            choice.stop_string = choice.stop_string or _stop_string(given)

    def _sign(self, choice: OrderedChoice) -> None:
        if block := self._unsigned.pop(choice).block():
            choice.reasoning("", self._signer.pack("chat", block))


def _stop_string(choice: Json) -> str | None:
    """Only vLLM and SGLang say which one matched."""
    text = text_at(choice, "stop_reason") or text_at(choice, "matched_stop")
    return encodable(text) or None
