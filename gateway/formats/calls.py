"""This module has the table of the formats in which model families write tool calls."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gateway.conversation import Json

NAME = "NAME"


@dataclass(frozen=True)
class Layout:
    """A layout gives the text around a format's calls, from which raygate builds their grammar.

    A reply has `opening`, then `begin`, the arguments and `end` for each call, and last `closing`.
    `NAME` stands for the tool's name. Where a text has a line break, a model may write a little whitespace or none.
    """

    begin: str
    end: str = ""
    opening: str = ""
    closing: str = ""
    separator: str = "\n"
    arguments: str = "json"  # one of xgrammar's styles, or a syntax of `literals`
    lead: str = ""  # what may come ahead of `opening`
    call_id: str = ""  # a regex of what may follow the name, or else the arguments
    id_follows_name: bool = False


@dataclass(frozen=True)
class RemarkPlace:
    """This says where a model writes text beside its calls, for a template that does not put it there."""

    ahead_of: str  # what opens the turn's first call
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class CallFormat:
    """This says how to recognize one family's calls in a template, and what else is special about them."""

    parser: str  # vLLM's name for it, where vLLM has one
    marks: tuple[str, ...]  # all of these are in a call that the template writes
    layout: Layout | None = None  # given where vLLM has no grammar, or one that refuses what the template writes
    end_tokens: tuple[str, ...] = ()  # they end a turn, though a model's generation config may lack them
    follows_padding: bool = False  # whitespace comes ahead of a call, and vLLM's grammar has no room for it
    numbers_calls: bool = False
    efforts: tuple[str, ...] = ()  # the levels that its models know, though the template takes any word
    write: Callable[[list[Json]], str] | None = None  # for a template that leaves a history's calls out
    remarks: RemarkPlace | None = None
    opening_words: tuple[str, ...] | None = None  # given where the tokens of its first mark have other uses too

    def words_that_open(self, added: Iterable[str]) -> list[str]:
        """Return what the model cannot begin a call without. `added` are its tokenizer's added tokens."""
        if self.opening_words is not None:
            return list(self.opening_words)
        if not self.marks:
            return []
        return [token for token in added if token.strip() and token in self.marks[0]]


def _json_list(opening: str, closing: str = "", call_id: str = "") -> Layout:
    return Layout(
        begin='{"name": "NAME", "arguments": ',
        end="}",
        opening=f"{opening}\n[\n",
        closing=f"\n]\n{closing}",
        separator=",\n",
        call_id=call_id,
    )


def _xml(tag: str) -> Layout:
    return Layout(begin=f"<{tag}>\n<function=NAME>\n", end=f"\n</function>\n</{tag}>", arguments="qwen_xml")


def _deepseek(begin: str, end: str = "") -> Layout:
    return Layout(
        begin=f"<｜tool▁call▁begin｜>{begin}",
        end=f"{end}<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>\n",
        closing="\n<｜tool▁calls▁end｜>",
    )


_M3 = "]<]minimax[>["
_MISTRAL = Layout("[TOOL_CALLS]NAME[ARGS]", separator="", call_id=r"\[CALL_ID\][a-zA-Z0-9]{9}", id_follows_name=True)
_MISTRAL_LIST = _json_list("[TOOL_CALLS]", call_id=r', "id": "[a-zA-Z0-9]{9}"')

# A template shows the format that its model was taught, which the architecture does not: Qwen3 and Qwen3-Coder
# share one. The first row whose marks are all there wins.
_FORMATS = [
    CallFormat(
        "openai",
        ("<|channel|>", "to=functions."),
        end_tokens=("<|call|>", "<|return|>"),
        efforts=("low", "medium", "high"),
        opening_words=("to=functions",),
        remarks=RemarkPlace("<|start|>", "<|start|>assistant<|channel|>commentary<|message|>", "<|end|>"),
    ),
    CallFormat(
        "kimi_k3",
        ("<|open|>tools<|sep|>",),
        Layout(
            begin='<|open|>call tool="NAME"<|sep|>',
            end="<|close|>call<|sep|>",
            opening="<|open|>tools<|sep|>",
            closing="<|close|>tools<|sep|><|close|>message<|sep|>",
            separator="",
            arguments="kimi_k3_xml",
            lead="<|close|>response<|sep|>",
            call_id=r'" index="[0-9]{1,4}',
            id_follows_name=True,
        ),
        end_tokens=("<|end_of_msg|>",),
        opening_words=("<|open|>tools",),
    ),
    CallFormat("seed_oss", ("<seed:tool_call>",), _xml("seed:tool_call")),
    CallFormat("minimax_m2", ("<minimax:tool_call>",), follows_padding=True),
    CallFormat(
        "minimax_m3",
        (f"{_M3}<tool_call>",),
        Layout(
            begin=f'{_M3}<invoke name="NAME">',
            end=f"{_M3}</invoke>",
            opening=f"{_M3}<tool_call>\n",
            closing=f"\n{_M3}</tool_call>",
            arguments="minimax_m3_xml",
        ),
    ),
    CallFormat("qwen3_coder", ("<tool_call>", "<function=", "<parameter="), _xml("tool_call")),
    CallFormat(
        "glm45",
        ("<tool_call>", "<arg_key>"),
        Layout("<tool_call>NAME", "\n</tool_call>", arguments="glm_xml"),
        end_tokens=("<|observation|>",),
    ),
    CallFormat(
        "hermes", ("<tool_call>", "arguments"), Layout('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>")
    ),
    CallFormat(
        "gemma4",
        ("<|tool_call>call:",),
        Layout("<|tool_call>call:NAME", "<tool_call|>", separator="", arguments="gemma"),
        end_tokens=("<|tool_response>",),
        remarks=RemarkPlace("<|tool_call>"),
    ),
    CallFormat("mistral", ("[TOOL_CALLS]",), _MISTRAL, remarks=RemarkPlace("[TOOL_CALLS]")),
    CallFormat("kimi_k2", ("<|tool_call_argument_begin|>",), follows_padding=True, numbers_calls=True),
    CallFormat("deepseek_v32", ("<｜DSML｜function_calls>",)),
    CallFormat("deepseek_v4", ("<｜DSML｜tool_calls>",)),
    CallFormat("deepseek_v41", ("<｜DSML｜ calls>",)),
    CallFormat(
        "deepseek_v3",
        ("<｜tool▁calls▁begin｜>", "```json"),
        _deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```"),
    ),
    CallFormat("deepseek_v31", ("<｜tool▁calls▁begin｜>",), _deepseek("NAME<｜tool▁sep｜>")),
    CallFormat("nemotron_json", ("<TOOLCALL>",), _json_list("<TOOLCALL>", "</TOOLCALL>")),
    CallFormat(
        "granite",
        ("<|tool_call|>",),
        _json_list("<|tool_call|>"),
        write=lambda calls: "<|tool_call|>" + json.dumps(calls, ensure_ascii=False),
    ),
    CallFormat(
        "llama4_json",
        ("<|header_start|>", '"parameters"'),
        Layout('{"name": "NAME", "parameters": ', "}", lead="<|python_start|><|python_end|>"),
        opening_words=(),
    ),
    CallFormat("llama3_json", ('{"name": "NAME", "parameters"',), remarks=RemarkPlace('{"name": "', after="\n")),
    CallFormat(
        "llama4_pythonic",
        ("[NAME(a=",),
        Layout("NAME(", ")", opening="[", closing="]", separator=",\n", arguments="python"),
    ),
]
# vLLM has these other names for the same parsers.
_ALIASES = {
    "qwen3_xml": "qwen3_coder",
    "qwen4": "qwen3_coder",
    "step5": "qwen3_coder",
    "qwen3_json": "hermes",
    "granite4": "hermes",
    "glm47": "glm45",
}


def call_format_in(written: str) -> CallFormat | None:
    for call_format in _FORMATS:
        if all(mark in written for mark in call_format.marks):
            return call_format
    return None


def call_format_named(parser: str, vocabulary: dict[str, int]) -> CallFormat:
    """Return the format that a parser reads. A parser of vLLM's that is not in the table is used as it is."""
    if parser == "mistral" and "[ARGS]" not in vocabulary:
        return CallFormat("mistral", ("[TOOL_CALLS]",), _MISTRAL_LIST)

    name = _ALIASES.get(parser, parser)
    for call_format in _FORMATS:
        if call_format.parser == name:
            return call_format
    return CallFormat(parser, marks=())
