"""The markers between which model families write their reasoning."""

import re
from typing import NamedTuple

from gateway.conversation import Message
from gateway.preprocess.effort import THINKING_ON
from gateway.preprocess.template import ANSWER, QUESTION, THOUGHT, THOUGHT_EXCHANGE, ChatTemplate

HARMONY = "openai_gptoss"
FROM_TEMPLATE = "template"  # the name of a format that vLLM has no parser for


class Markers(NamedTuple):
    start: str
    end: str
    answer_tags: tuple[str, ...] = ()  # around the answer that follows a thought
    is_optional: bool = False  # its models often skip their thought, even when they are asked for one
    may_hold_answer: bool = False  # a thought that its model never closes is the answer

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def is_closed_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.end)


_THINK = Markers("<think>", "</think>")
# vLLM's parsers of these formats guess from the request's switches whether a reply begins with reasoning. The guess
# is wrong after a tool result, and for a model that ignores the switch. So only their markers are used.
_MARKERS = {
    "seed_oss": Markers("<seed:think>", "</seed:think>"),
    "minimax_m3": Markers("<mm:think>", "</mm:think>"),
    "gemma4": Markers("<|channel>thought", "<channel|>", is_optional=True, may_hold_answer=True),
    "mistral": Markers("[THINK]", "[/THINK]", is_optional=True),
} | dict.fromkeys(
    [
        *("qwen3", "glm45", "glm47", "kimi_k2", "minimax_m2", "nemotron_v3"),
        *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"),
    ],
    _THINK,
)
# Among the names for `<think>`, the one that goes with a format of calls.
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
    """None for a parser of vLLM's that is used as it is."""
    return _MARKERS.get(parser or "")


def find_reasoning(template: ChatTemplate, vocabulary: dict[str, int]) -> tuple[str | None, Markers | None]:
    """The name and the markers of the format that the template writes, opens, or tells the model to use."""
    calls = template.call_format.parser if template.call_format else None
    if calls == "openai":
        return HARMONY, None
    question = Message("user", QUESTION)
    opening = template.probe([question], [], "new_turn", THINKING_ON)
    turns = [[question, Message("assistant", ANSWER, reasoning=THOUGHT)], THOUGHT_EXCHANGE]
    written = "\n".join([opening, *(template.probe(each, [], "none", THINKING_ON) for each in turns)])
    for name, markers in _MARKERS.items():
        if markers.start in written or markers.end in written or _cuts_at(template, markers.end):
            if markers != _THINK:
                return name, markers
            if "<response>" in opening:
                return FROM_TEMPLATE, _THINK._replace(answer_tags=("<response>", "</response>"))
            if markers.end not in vocabulary:
                return FROM_TEMPLATE, markers
            has_no_switch = markers.is_open_after(opening) and "enable_thinking" not in template.source
            return _THINK_NAMES.get(calls or "", "deepseek_r1" if has_no_switch else "qwen3"), markers
    if found := _AROUND_THOUGHT.search(written):
        return FROM_TEMPLATE, Markers(found[1], found[2])
    if calls == "mistral" and "[THINK]" in vocabulary:
        return "mistral", _MARKERS["mistral"]
    return None, None


def _cuts_at(template: ChatTemplate, end: str) -> bool:
    """Some templates show that their model reasons only by taking its thoughts out of the history."""
    if end not in template.source:
        return False
    question = Message("user", QUESTION)
    prompt = template.probe([question, Message("assistant", f"{THOUGHT}{end}{ANSWER}"), question])
    return ANSWER in prompt and THOUGHT not in prompt
