"""This module reads the chunks of an upstream that speaks Gemini."""

import re

from gateway.conversation import Json
from gateway.events import FinishReason
from gateway.protocols.common.signed_reasoning import Signer
from gateway.protocols.upstream.errors import ended_badly
from gateway.protocols.upstream.ordering import OrderedChoice
from gateway.protocols.upstream.reader import Reader, has_media
from gateway.sse.payloads import count_at, dump, object_at, objects_at, text_at

_REASONS: dict[str, FinishReason] = {
    "MALFORMED_FUNCTION_CALL": "malformed_call",
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
}
# Any other reason is a filter's. Google keeps adding those.
_FAILURE = re.compile(r"MALFORMED|TOOL_CALL|MISSING|OTHER|UNSPECIFIED|NO_IMAGE|DISABLED")


class GeminiReader(Reader):
    def take(self, event: Json) -> None:
        for candidate in objects_at(event, "candidates"):
            choice = self._reply.choice(count_at(candidate, "index"))
            for part in objects_at(object_at(candidate, "content"), "parts"):
                _take_part(choice, part, self._signer)
            reason = text_at(candidate, "finishReason")
            if reason:
                _finish(choice, reason)
        if text_at(object_at(event, "promptFeedback"), "blockReason"):
            self._reply.choice().reason = "content_filter"


def _finish(choice: OrderedChoice, reason: str) -> None:
    if reason == "MALFORMED_FUNCTION_CALL":
        choice.has_unreadable_call = True
    elif _FAILURE.search(reason):
        raise ended_badly(reason)
    choice.reason = _REASONS.get(reason, "content_filter")


def _take_part(choice: OrderedChoice, part: Json, signer: Signer) -> None:
    call = object_at(part, "functionCall")
    if call:
        signature = text_at(part, "thoughtSignature")
        if signature:
            choice.reasoning("", signer.pack("gemini", {"thoughtSignature": signature}))
        key = object()
        arguments = dump(object_at(call, "args")).decode()
        choice.call(key, text_at(call, "id"), text_at(call, "name"), arguments, ends_text=True)
        choice.end_call(key)
    elif part.get("thought"):
        choice.reasoning(text_at(part, "text"))
    elif part.get("inlineData") or part.get("fileData"):
        raise has_media()
    else:
        choice.text(text_at(part, "text"))
