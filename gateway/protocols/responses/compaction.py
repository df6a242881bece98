"""A compaction item stands for the history before it. This module reads and writes one, and asks a model for one."""

import base64
import re
import uuid
from contextlib import suppress
from itertools import takewhile
from typing import Any, Literal

import orjson
from pydantic import Field

from gateway.conversation import INSTRUCTING_ROLES, Json, Message
from gateway.errors import GatewayError
from gateway.protocols.common.json_limits import check_shape
from gateway.protocols.common.wire import WireModel, to_json
from gateway.sse.payloads import objects_at, text_at

SUMMARY_PREFIX = "raygate.summary."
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
        if not isinstance(self.input, list) or not self.input:
            return False
        return text_at(self.input[-1], "type") == _TRIGGER


def compaction_item(summary: str, recent: list[Json]) -> Json:
    """Return a summary as an item. It is encoded, and not encrypted: the client has seen all that is in it."""
    content = base64.urlsafe_b64encode(orjson.dumps({"summary": summary, "recent": recent})).decode()
    return {"type": "compaction", "id": f"cmp_{uuid.uuid4().hex}", "encrypted_content": SUMMARY_PREFIX + content}


def with_summaries(items: Any) -> Any:
    """Turn our last compaction item into a message. The history that it stands for goes, if the client has kept it.

    A client that has pruned its history leaves only the user's messages ahead of the item, and those stay.
    """
    if not isinstance(items, list):
        return items
    own = [place for place, item in enumerate(items) if _is_own(item)]
    if not own:
        return items
    place = own[-1]
    earlier = items[:place]
    is_pruned = all(is_instruction(item) or is_users(item) for item in earlier)
    if not is_pruned:
        earlier = [item for item in earlier if is_instruction(item)]
    return [*earlier, *_unpacked(items[place]), *items[place + 1 :]]


def is_instruction(item: Any) -> bool:
    return text_at(item, "role") in INSTRUCTING_ROLES or text_at(item, "type") == "additional_tools"


def is_users(item: Any) -> bool:
    return text_at(item, "role") == "user"


def history_in(items: list[Any]) -> list[Any]:
    """Return the items that a summary replaces."""
    return [item for item in with_summaries(items) if not is_instruction(item) and text_at(item, "type") != _TRIGGER]


def unanswered(history: list[Any]) -> list[Json]:
    """Return the user's messages at the end of a history."""
    latest_first = list(takewhile(is_users, reversed(history)))
    return latest_first[::-1]


def newest_turn(history: list[Any], room: int) -> list[Json]:
    """Return the items from the user's last message on.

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
    """Return the instructions, and as many of the user's latest messages as make up an eighth of the history."""
    room = max(len(to_json(history_in(items))) // 8, _LEAST_KEPT_BYTES)
    latest_first = []
    for message in filter(is_users, reversed(items)):
        room -= len(to_json(message))
        if room < 0:
            break
        latest_first.append(message)
    return [*filter(is_instruction, items), *reversed(latest_first)]


def transcript(messages: list[Message]) -> str:
    """Return messages as plain text, so that any model can read them and none is tempted to call a tool."""
    lines = []
    for message in messages:
        said = " ".join(piece if isinstance(piece, str) else "[an image]" for piece in message.pieces)
        if said:
            lines.append(f"{message.role}: {said}")
        for call in message.tool_calls:
            lines.append(f"assistant called {call.name}: {call.arguments}")
    return "\n\n".join(lines)


def summary_request(model: str, text: str, tokens: int, words: int) -> Json:
    asked = f"<conversation>\n{text}\n</conversation>\n\n{_REQUEST.format(words=max(words, 1))}"
    settings = {"max_output_tokens": tokens, "reasoning": {"effort": "none"}, "store": False}
    return {"model": model, "input": [{"role": "user", "content": asked}]} | settings


def summary_in(response: Json) -> str:
    """Return a response's text, or else its reasoning. A model that cannot stop reasoning may write nothing else."""
    return _text_of(response, "message") or _text_of(response, "reasoning")


def _text_of(response: Json, item_type: str) -> str:
    texts = []
    for item in objects_at(response, "output"):
        if item.get("type") == item_type:
            texts += [text_at(part, "text") for part in objects_at(item, "content")]
    return "".join(texts).strip()


def as_cut_off(summary: str) -> str:
    """Return a summary that has reached its limit without its last half sentence, which could say something false."""
    whole = _WHOLE_SENTENCES.match(summary)
    if whole:
        summary = whole[0].rstrip()
    return f"{summary}\n{_CUT_OFF}"


def _is_own(item: Any) -> bool:
    return text_at(item, "type") == "compaction" and text_at(item, "encrypted_content").startswith(SUMMARY_PREFIX)


def _unpacked(item: Json) -> list[Json]:
    with suppress(ValueError, GatewayError):
        text = base64.urlsafe_b64decode(item["encrypted_content"].removeprefix(SUMMARY_PREFIX))
        check_shape(text)
        content = orjson.loads(text)
        summary = {"type": "message", "role": "user", "content": f"{_INTRODUCTION}\n\n{text_at(content, 'summary')}"}
        return [summary, *objects_at(content, "recent")]
    return [item]
