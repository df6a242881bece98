"""This module writes Qwen4's chats."""

import json
from collections.abc import Iterator

from gateway.conversation import Ending, Json
from gateway.preprocess.encoders.pieces import Marker, PieceRenderer, text_of, thinks
from gateway.preprocess.renderer import Refused

_START = Marker("<|im_start|>")
_END = Marker("<|im_end|>")
_THINK = Marker("<think>")
_END_THINK = Marker("</think>")
_CALL = Marker("<tool_call>")
_END_CALL = Marker("</tool_call>")
_IMAGE = (Marker("<|vision_start|>"), Marker("<|image_pad|>"), Marker("<|vision_end|>"))

# The model was trained on exactly these words.
_BEFORE_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
)
_AFTER_TOOLS = "</tools>\n\nIf you choose to call a function, use exactly this format:\n"


class Qwen4(PieceRenderer):
    """Its first turn names the effort and the tools, and each of the assistant's turns has a thought, if only empty."""

    markers = (_START, _END, _THINK, _END_THINK, _CALL, _END_CALL)
    efforts = ("low", "high", "xhigh")
    takes_images = True

    def pieces(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> Iterator[str]:
        effort = "off"
        if thinks(variables):
            effort = variables.get("reasoning_effort") or "high"
        yield from _first_turn(effort, tools)

        first_with_thought = 0
        if variables.get("preserve_thinking") is False:
            questions = [place for place, message in enumerate(messages) if message["role"] == "user"]
            first_with_thought = max(questions, default=0)

        for place, message in enumerate(messages):
            is_continued = ending == "continue" and place == len(messages) - 1
            yield from (_START, f"{message['role']}\n")
            if message["role"] == "assistant":
                yield from _reply(message, has_thought=place >= first_with_thought, is_continued=is_continued)
            else:
                yield from _given(message)
            if not is_continued:
                yield from (_END, "\n")

        if ending == "new_turn":
            yield from (_START, "assistant\n", _THINK)
            if effort == "off":
                yield _END_THINK


def _first_turn(effort: str, tools: list[Json]) -> Iterator[str]:
    yield from (_START, "system\n", f"Reasoning effort is set to {effort}.")
    if tools:
        yield from ("\n\n", _BEFORE_TOOLS)
        for tool in tools:
            yield from (json.dumps(tool, ensure_ascii=False), "\n")
        yield _AFTER_TOOLS
        yield from _call("{function-name}", {"{parameter-name}": "{parameter-value}"})
    yield from (_END, "\n")


def _given(message: Json) -> Iterator[str]:
    """Yield the content of a message that is not the assistant's."""
    if message["role"] not in ("system", "user", "tool"):
        raise Refused("it has only the roles system, user, assistant and tool")

    content = message["content"]
    if isinstance(content, str):
        yield content
    else:
        for part in content:
            if part["type"] == "image":
                yield from _IMAGE
            else:
                yield part["text"]
    if message["role"] == "tool":
        yield "\n"


def _reply(message: Json, has_thought: bool, is_continued: bool) -> Iterator[str]:
    yield _THINK
    if has_thought:
        yield message.get("reasoning", "").strip()
    yield _END_THINK

    text = text_of(message)
    if is_continued:
        yield text.lstrip()
    else:
        yield text.strip()
    for call in message.get("tool_calls", ()):
        yield from _call(call["function"]["name"], call["function"]["arguments"])


def _call(name: str, arguments: Json) -> Iterator[str]:
    lines = [f"<function={name}>"]
    for key, value in arguments.items():
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False)
        lines += [f"<parameter={key}>", value, "</parameter>"]
    lines.append("</function>\n")
    yield from (_CALL, "\n", "\n".join(lines), _END_CALL)
