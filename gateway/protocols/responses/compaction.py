"""Compaction items, which stand for the history before them, and the prompt that asks a model for one."""

import base64
import re
import uuid
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any, Literal

import orjson
from pydantic import Field

from gateway.conversation import INSTRUCTING_ROLES, Json, Message
from gateway.errors import GatewayError
from gateway.protocols.common.json_limits import check_shape
from gateway.protocols.common.wire import WireModel, to_json
from gateway.sse.payloads import objects_at, text_at

_PREFIX = "raygate.summary."
_TRIGGER = "compaction_trigger"
_INTRODUCTION = "The conversation so far was too long, so this summary has replaced it:"
_REQUEST = (
    "Summarize the conversation above for an assistant that will continue it and cannot see it. Keep the user's goals "
    "and constraints, what was done and learned, exact names and values, and what is left to do. Put what matters "
    "most first, and use at most {words} words. Write only the summary."
)
_CUT_OFF = "[The summary was cut off here.]"
_WHOLE_SENTENCES = re.compile(r".*(?:[.!?](?=\s|$)|[。！？\n])", re.DOTALL)
_LEAST_KEPT_BYTES = 512


class _Compaction(WireModel):
    type: Literal["compaction"]
    compact_threshold: int | None = Field(None, ge=1)


class CompactionFields(WireModel):
    context_management: list[_Compaction] = []
    input: Any = []

    @property
    def is_triggered(self) -> bool:
        return isinstance(self.input, list) and any(text_at(each, "type") == _TRIGGER for each in self.input[-1:])


def compaction_item(summary: str, recent: list[Json]) -> Json:
    """It is encoded, and not encrypted: the client has seen all that is in it."""
    content = base64.urlsafe_b64encode(orjson.dumps({"summary": summary, "recent": recent})).decode()
    return {"type": "compaction", "id": f"cmp_{uuid.uuid4().hex}", "encrypted_content": _PREFIX + content}


def with_summaries(items: Any) -> Any:
    """The last compaction item of ours as a message. The history that it stands for goes, if the client has kept it.

    A client that has pruned its history leaves only the user's messages ahead of the item, and those stay.
    """
    own = (place for place in reversed(range(len(items))) if _is_own(items[place])) if isinstance(items, list) else ()
    if (place := next(iter(own), None)) is None:
        return items
    earlier = items[:place]
    if not all(is_instruction(each) or is_users(each) for each in earlier):
        earlier = [each for each in earlier if is_instruction(each)]
    return [*earlier, *_unpacked(items[place]), *items[place + 1 :]]


def is_instruction(item: Any) -> bool:
    return text_at(item, "role") in INSTRUCTING_ROLES or text_at(item, "type") == "additional_tools"


def is_users(item: Any) -> bool:
    return text_at(item, "role") == "user"


def history_in(items: list[Any]) -> list[Any]:
    """What a summary replaces."""
    return [each for each in with_summaries(items) if not is_instruction(each) and text_at(each, "type") != _TRIGGER]


def unanswered(history: list[Any]) -> list[Json]:
    return [*takewhile(is_users, reversed(history))][::-1]


def newest_turn(history: list[Any], room: int) -> list[Json]:
    """Returns the items from the user's last message on.

    If they have over `room` bytes, it returns that message and the latest steps that fit. No result loses its call.
    """
    asked = max((place for place, item in enumerate(history) if is_users(item)), default=-1)
    question = history[max(asked, 0) : asked + 1]
    if len(to_json(question)) > room:
        question = []
    room -= len(to_json(question))
    start = len(history)
    for place in reversed(range(asked + 1, len(history))):
        room -= len(to_json(history[place]))
        if room < 0:
            break
        starts_step = place == asked + 1 or (_is_result(history[place - 1]) and not _is_result(history[place]))
        if starts_step:
            start = place
    return question + history[start:]


def _is_result(item: Any) -> bool:
    return text_at(item, "type").endswith("_output")


def kept_beside_summary(items: list[Any]) -> list[Json]:
    """The instructions, and as many of the user's latest messages as make up an eighth of the history."""
    messages = [each for each in items[::-1] if is_users(each)]
    room = max(len(to_json(history_in(items))) // 8, _LEAST_KEPT_BYTES)
    count = sum(size <= room for size in accumulate(len(to_json(each)) for each in messages))
    return [*filter(is_instruction, items), *messages[:count][::-1]]


def transcript(messages: list[Message]) -> str:
    """As plain text, so that any model can read it and none is tempted to call a tool."""

    def lines(message: Message) -> list[str]:
        said = " ".join(each if isinstance(each, str) else "[an image]" for each in message.pieces)
        calls = [f"assistant called {call.name}: {call.arguments}" for call in message.tool_calls]
        return [f"{message.role}: {said}"] * bool(said) + calls

    return "\n\n".join(line for message in messages for line in lines(message))


def summary_request(model: str, text: str, tokens: int, words: int) -> Json:
    asked = f"<conversation>\n{text}\n</conversation>\n\n{_REQUEST.format(words=max(words, 1))}"
    settings = {"max_output_tokens": tokens, "reasoning": {"effort": "none"}, "store": False}
    return {"model": model, "input": [{"role": "user", "content": asked}]} | settings


def summary_in(response: Json) -> str:
    """A model that cannot stop reasoning may have used the whole limit for that."""
    parts = (
        [
            part
            for item in objects_at(response, "output")
            if item.get("type") == kind
            for part in objects_at(item, "content")
        ]
        for kind in ("message", "reasoning")
    )
    return next(filter(None, ("".join(text_at(part, "text") for part in each).strip() for each in parts)), "")


def as_cut_off(summary: str) -> str:
    """Returns a summary that has reached its limit without its last half sentence, which could say something false."""
    whole = _WHOLE_SENTENCES.match(summary)
    if whole:
        summary = whole[0].rstrip()
    return f"{summary}\n{_CUT_OFF}"


def _is_own(item: Any) -> bool:
    return text_at(item, "type") == "compaction" and text_at(item, "encrypted_content").startswith(_PREFIX)


def _unpacked(item: Json) -> list[Json]:
    with suppress(ValueError, GatewayError):
        check_shape(text := base64.urlsafe_b64decode(item["encrypted_content"].removeprefix(_PREFIX)))
        content = orjson.loads(text)
        summary = {"type": "message", "role": "user", "content": f"{_INTRODUCTION}\n\n{text_at(content, 'summary')}"}
        return [summary, *objects_at(content, "recent")]
    return [item]
