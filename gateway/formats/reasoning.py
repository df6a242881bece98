"""This module knows the markers between which model families write their reasoning, and finds a template's."""

import re
from typing import NamedTuple

from gateway.conversation import Message
from gateway.preprocess.effort import THINKING_OFF, THINKING_ON
from gateway.preprocess.template import ANSWER, QUESTION, THOUGHT, THOUGHT_EXCHANGE, ChatTemplate

HARMONY = "openai_gptoss"
FROM_TEMPLATE = "template"  # the name of a format that vLLM has no parser for


class Channel(NamedTuple):
    """In some formats every answer stands in an element, which the prompt opens if there is to be no thought."""

    opening: str
    closing: str
    calls_opening: str  # of the element that follows it


class Markers(NamedTuple):
    """A model writes its thought between these markers."""

    start: str
    end: str
    answer_tags: tuple[str, ...] = ()  # around the answer that follows a thought
    is_optional: bool = False  # its models often skip their thought, even when they are asked for one
    may_hold_answer: bool = False  # a thought that its model never closes is the answer
    channel: Channel | None = None

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def is_closed_after(self, prompt: str) -> bool:
        if self.channel and prompt.endswith(self.channel.opening):
            return True
        return prompt.rstrip().endswith(self.end)

    def is_made_with(self, token: str) -> bool:
        """Say whether an added token is only a part of these markers, as `<|open|>` is in Kimi K3's."""
        return self.channel is not None and token in self.start + self.end


_THINK = Markers("<think>", "</think>")
# vLLM's parsers of these formats guess from the request's switches whether a reply begins with reasoning. The guess
# is wrong after a tool result, and for a model that ignores the switch. So only their markers are used.
_MARKERS = {
    "seed_oss": Markers("<seed:think>", "</seed:think>"),
    "minimax_m3": Markers("<mm:think>", "</mm:think>"),
    "gemma4": Markers("<|channel>thought", "<channel|>", is_optional=True, may_hold_answer=True),
    "mistral": Markers("[THINK]", "[/THINK]", is_optional=True),
    "qwen3": _THINK,
    "qwen4": _THINK,
    "step5": _THINK,
    "glm45": _THINK,
    "glm47": _THINK,
    "kimi_k2": _THINK,
    "minimax_m2": _THINK,
    "nemotron_v3": _THINK,
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "deepseek_v4": _THINK,
    "deepseek_v41": _THINK,
    "kimi_k3": Markers(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        channel=Channel("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|open|>tools<|sep|>"),
    ),
}
# With these parsers, an engine also ends a thought at the token that begins a call. It is None where there is none.
# This spares the import of vLLM, and a test holds it equal to each tested release.
CALL_THAT_ENDS_THOUGHT = {
    "seed_oss": "<seed:tool_call>",
    "minimax_m3": None,
    "gemma4": "<|tool_call>",
    "qwen3": "<tool_call>",
    "qwen4": "<tool_call>",
    "glm45": "<tool_call>",
    "glm47": "<tool_call>",
    "kimi_k2": "<|tool_calls_section_begin|>",
    "minimax_m2": "<minimax:tool_call>",
    "nemotron_v3": "<tool_call>",
    "deepseek_r1": None,
    "deepseek_v3": None,
    "deepseek_v4": "<｜DSML｜tool_calls>",
    "deepseek_v41": "<｜DSML｜ calls>",
}
# vLLM has many names for the `<think>` format. This gives the one that goes with each format of calls.
_THINK_NAMES = {
    "glm45": "glm45",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
    "deepseek_v3": "deepseek_r1",
    "deepseek_v31": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
}
_MARKER = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_AROUND_THOUGHT = re.compile(rf"({_MARKER})\s*{THOUGHT}\s*({_MARKER})")


def markers_named(parser: str | None) -> Markers | None:
    """Return a reasoning parser's markers, or None for a parser of vLLM's that is used as it is."""
    return _MARKERS.get(parser or "")


def find_reasoning(template: ChatTemplate, vocabulary: dict[str, int]) -> tuple[str | None, Markers | None]:
    """Return the name and the markers of the format that a template writes, opens, or tells the model to use."""
    tool_parser = template.call_format.parser if template.call_format else ""
    if tool_parser == "openai":
        return HARMONY, None

    question = Message("user", QUESTION)
    answer = Message("assistant", ANSWER, reasoning=THOUGHT)
    opening = template.probe([question], [], "new_turn", THINKING_ON)
    with_answer = template.probe([question, answer], [], "none", THINKING_ON)
    with_call = template.probe(THOUGHT_EXCHANGE, [], "none", THINKING_ON)
    written = "\n".join([opening, with_answer, with_call])

    for name, markers in _MARKERS.items():
        is_used = markers.start in written or markers.end in written or _cuts_at(template, markers.end)
        if is_used and markers == _THINK:
            return _think_format(template, vocabulary, opening, tool_parser)
        if is_used:
            return name, markers

    unknown_markers = _AROUND_THOUGHT.search(written)
    if unknown_markers:
        return FROM_TEMPLATE, Markers(unknown_markers[1], unknown_markers[2])
    if tool_parser == "mistral" and "[THINK]" in vocabulary:
        return "mistral", _MARKERS["mistral"]
    return None, None


def _think_format(
    template: ChatTemplate, vocabulary: dict[str, int], opening: str, tool_parser: str
) -> tuple[str, Markers]:
    """Pick among the many formats that use `<think>`. `opening` is a prompt that asks for a thought."""
    if "<response>" in opening:
        return FROM_TEMPLATE, _THINK._replace(answer_tags=("<response>", "</response>"))
    if _THINK.end not in vocabulary:
        return FROM_TEMPLATE, _THINK
    if tool_parser in _THINK_NAMES:
        return _THINK_NAMES[tool_parser], _THINK

    without_thinking = template.probe([Message("user", QUESTION)], [], "new_turn", THINKING_OFF)
    has_switch = "enable_thinking" in template.source or _THINK.is_closed_after(without_thinking)
    if _THINK.is_open_after(opening) and not has_switch:
        return "deepseek_r1", _THINK
    return "qwen3", _THINK


def _cuts_at(template: ChatTemplate, end: str) -> bool:
    """Return whether a template drops a past answer's text up to `end`. Some show in no other way that they reason."""
    if end not in template.source:
        return False
    question = Message("user", QUESTION)
    prompt = template.probe([question, Message("assistant", f"{THOUGHT}{end}{ANSWER}"), question])
    return ANSWER in prompt and THOUGHT not in prompt
