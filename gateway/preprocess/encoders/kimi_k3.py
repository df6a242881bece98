"""This module writes the chats of Kimi K3 and K3.1, in which every part is an element between control tokens."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from gateway.conversation import Ending, Json
from gateway.formats.schemas import json_type_of
from gateway.preprocess.encoders.pieces import Marker, PieceRenderer, text_of, thinks
from gateway.preprocess.renderer import Refused

_OPEN = Marker("<|open|>")
_CLOSE = Marker("<|close|>")
_SEPARATOR = Marker("<|sep|>")
_END = Marker("<|end_of_msg|>")

# The model was trained on exactly these words.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)


class KimiK3(PieceRenderer):
    """A reply has up to three elements: `think`, `response` and `tools`."""

    markers = (_OPEN, _CLOSE, _SEPARATOR, _END)
    efforts: tuple[str, ...] = ("low", "high", "max")

    def pieces(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> Iterator[str]:
        has_thoughts = thinks(variables)
        if tools:
            yield from _message([_TOOLS.format(_compact(tools, sort_keys=True))], role="system", type="tool-declare")
        if has_thoughts:
            effort = variables.get("thinking_effort") or variables.get("reasoning_effort") or "max"
            if effort not in self.efforts:
                raise Refused(f"its `thinking_effort` is one of {', '.join(self.efforts)}")
            yield from _message([_EFFORT.format(effort)], role="system", type="thinking-effort")

        if ending == "continue":
            yield from _history(messages[:-1], has_thoughts)
            yield from _opening("message", role="assistant")
            yield from _up_to_calls(messages[-1], has_thoughts)
            return

        yield from _history(messages, has_thoughts)
        if ending == "new_turn":
            yield from _opening("message", role="assistant")
            yield from _opening("think" if has_thoughts else "response")


class KimiK31(KimiK3):
    """It differs only in having one more effort."""

    efforts = ("low", "medium", "high", "max")


def _history(messages: list[Json], has_thoughts: bool) -> Iterator[str]:
    calls: dict[str, Json] = {}  # by id, the attributes of each call of the last reply
    for message in messages:
        role = message["role"]
        attributes = {"role": role}
        if role == "tool":
            if message.get("tool_call_id") not in calls:
                raise Refused("a tool's result must follow its call")
            attributes |= calls[message["tool_call_id"]]
        elif role not in ("system", "user", "assistant"):
            raise Refused("it has only the roles system, user, assistant and tool")
        elif message.get("name"):
            attributes["name"] = message["name"]

        if role == "assistant":
            numbered = enumerate(message.get("tool_calls", ()), 1)
            calls = {call["id"]: _attributes_of(call, number) for number, call in numbered}
            yield from _message(_reply(message, has_thoughts), **attributes)
        else:
            yield from _message([text_of(message)], **attributes)


def _up_to_calls(message: Json, has_thoughts: bool) -> Iterator[str]:
    """Yield a reply's thought and text, and leave its `response` open."""
    if has_thoughts:
        thought = message.get("reasoning", "")
        if thought.isspace():
            thought = ""
        yield from _element("think", [thought])
    yield from _opening("response")
    yield text_of(message)


def _reply(message: Json, has_thoughts: bool) -> Iterator[str]:
    yield from _up_to_calls(message, has_thoughts)
    yield from _closing("response")
    if "tool_calls" in message:
        yield from _opening("tools")
        for number, call in enumerate(message["tool_calls"], 1):
            yield from _element("call", _arguments(call["function"]["arguments"]), **_attributes_of(call, number))
        yield from _closing("tools")


def _attributes_of(call: Json, number: int) -> Json:
    return {"tool": call["function"]["name"], "index": str(number)}


def _arguments(arguments: Json) -> Iterator[str]:
    for key, value in arguments.items():
        text = value
        if not isinstance(value, str):
            text = _compact(value)
        yield from _element("argument", [text], key=key, type=json_type_of(value))


def _compact(value: Any, sort_keys: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)


def _message(content: Iterable[str], **attributes: str) -> Iterator[str]:
    yield from _element("message", content, **attributes)
    yield _END


def _element(tag: str, content: Iterable[str], /, **attributes: str) -> Iterator[str]:
    yield from _opening(tag, **attributes)
    yield from content
    yield from _closing(tag)


def _opening(tag: str, /, **attributes: str) -> Iterator[str]:
    yield from (_OPEN, tag)
    for name, value in attributes.items():
        escaped = value.replace("&", "&amp;").replace('"', "&quot;")
        yield from (f" {name}", '="', escaped, '"')
    yield _SEPARATOR


def _closing(tag: str) -> Iterator[str]:
    yield from (_CLOSE, tag, _SEPARATOR)
