"""vLLM's tool parsers, corrected where they misread what a family's own template writes."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from vllm.parser.engine.adapters import make_adapters
from vllm.parser.engine.events import EventType
from vllm.parser.engine.parser_engine import ParserEngine
from vllm.parser.engine.parser_engine_config import ParserEngineConfig, ParserState, Transition
from vllm.parser.gemma4 import Gemma4Parser, _gemma4_arg_converter
from vllm.parser.granite import granite_config
from vllm.parser.mistral import mistral_config
from vllm.parser.qwen3 import Qwen3Parser
from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser
from vllm.tool_parsers.utils import extract_types_from_schema, find_tool_properties

from gateway.formats.calls import MISTRAL_BEFORE_V11
from gateway.formats.literals import GEMMA_QUOTE
from gateway.formats.python_values import python_value

OWN_NAMES = ["nemotron_json"]  # NVIDIA's name for a parser that it ships as a plug-in
_CONTENT, _NAME, _ARGS, _BETWEEN = (ParserState[name] for name in ("CONTENT", "TOOL_NAME", "TOOL_ARGS", "TOOL_BETWEEN"))
_QUOTED = "\ufdd0"  # a code point that is reserved for a program's own use


class _Gemma4(Gemma4Parser):  # type: ignore[misc]
    """vLLM reads every value as a string, and restores only the types that the tool's schema spells out."""

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self._arg_converter = self._typed_arguments

    def _fix_arg_types(self, args_json: str, func_name: str) -> str:
        return args_json

    @classmethod
    def _typed_arguments(cls, written: str, partial: bool) -> str:
        pieces = written.split(GEMMA_QUOTE)
        pieces[1::2] = [_QUOTED + piece for piece in pieces[1::2]]
        untyped = json.loads(_gemma4_arg_converter(GEMMA_QUOTE.join(pieces), partial))
        return json.dumps(cls._typed(untyped), ensure_ascii=False)

    @classmethod
    def _typed(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {key.removeprefix(_QUOTED): cls._typed(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(cls._typed, value)]
        if value.startswith(_QUOTED):
            return value[1:]
        try:
            return json.loads("null" if value == "None" else value, parse_constant=str)
        except ValueError:
            return value


def _configured(config: Any) -> type:
    """A parser that is only a table of markers and states."""

    class Configured(ParserEngine):  # type: ignore[misc]
        def __init__(self, *args: Any, **named: Any) -> None:
            super().__init__(*args, parser_engine_config=config, **named)

        def _handle_arg_chunk(self, event: Any, deltas: list[Any]) -> None:
            # vLLM sends the name in place of the first piece of the arguments, unless that piece is empty.
            if not self._tool_slots[event.tool_index].name_sent:
                super()._handle_arg_chunk(replace(event, value=""), deltas)
            super()._handle_arg_chunk(event, deltas)

        def _extract_args_json(self, raw_args: str, func_name: str) -> str:
            return raw_args.strip() or "{}"

    return Configured


def _mistral() -> type:
    """Tokenizer v11 writes a call's id after its name, and vLLM takes it for part of the name."""
    usual = mistral_config(reasoning_encoding="none")
    skip_id = {(_NAME, "CALL_ID"): Transition(_BETWEEN), (_BETWEEN, "ARGS"): Transition(_ARGS)}
    terminals = usual.terminals | {"CALL_ID": "[CALL_ID]"}
    return _configured(replace(usual, terminals=terminals, transitions=usual.transitions | skip_id))


def _json_list(start: str, end: str | None = None) -> type:
    """Granite's parser of a JSON list of calls, with other markers."""
    transitions = {(_CONTENT, start): Transition(_ARGS)} | ({(_CONTENT, end): Transition(_CONTENT)} if end else {})
    terminals = {marker: marker for _, marker in transitions}
    return _configured(replace(granite_config(), terminals=terminals, token_id_terminals={}, transitions=transitions))


def _deepseek(is_fenced: bool) -> type:
    """vLLM's parsers lose a call whose JSON has a line break. V3 and R1 write a type, and a fence around the JSON."""
    calls_begin, calls_end, begin, end, separator = (
        f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
    )
    starts_call, ends_call = (EventType.TOOL_CALL_START,), (EventType.TOOL_CALL_END,)
    transitions = {(_CONTENT, calls_begin): Transition(_BETWEEN), (_BETWEEN, calls_end): Transition(_CONTENT)}
    transitions[_ARGS, end] = Transition(_BETWEEN, ends_call)
    if is_fenced:
        transitions[_BETWEEN, separator] = Transition(_NAME, starts_call)
        transitions[_NAME, "```json"] = Transition(_ARGS)
        # The whole end, since a string in the arguments may have a fence too.
        transitions[_ARGS, f"```{end}"] = Transition(_BETWEEN, ends_call)
    else:
        transitions[_BETWEEN, begin] = Transition(_NAME, starts_call)
        transitions[_NAME, separator] = Transition(_ARGS)
    terminals = {marker: marker for _, marker in transitions}
    return _configured(ParserEngineConfig("deepseek", terminals, transitions=transitions))


class _Qwen3(Qwen3Parser):  # type: ignore[misc]
    """The templates write some arguments as Python does, such as `None`."""

    def _fix_arg_types(self, args_json: str, func_name: str) -> str:
        arguments = json.loads(super()._fix_arg_types(args_json, func_name))
        schemas = find_tool_properties(self._tools, func_name)
        for name, value in arguments.items():
            kinds = extract_types_from_schema(schemas.get(name))
            if isinstance(value, str) and ("string" not in kinds or ("null" in kinds and value.strip() == "None")):
                arguments[name] = python_value(value)
        return json.dumps(arguments, ensure_ascii=False)


class _Hermes(Hermes2ProToolParser):  # type: ignore[misc]
    """vLLM ends a call at the first `</tool_call>`, even inside one of its strings."""

    _JSON = r'(?:[^"<]++|"(?:[^"\\\n]++|\\.)*+"?)*+'  # up to the first `<` that is not in a string
    _CALL = re.compile(f"(?<=<tool_call>){_JSON}")
    tool_call_regex = re.compile(f"<tool_call>({_JSON})</tool_call>|<tool_call>(.*)", re.DOTALL)

    def _extract_tool_call_jsons(self, text: str) -> list[tuple[str, bool]]:
        masked = self._CALL.sub(lambda call: call[0].replace("<", _QUOTED), text)
        return [(call.replace(_QUOTED, "<"), is_whole) for call, is_whole in super()._extract_tool_call_jsons(masked)]


_CORRECTED: dict[str, Callable[[], type]] = {
    "gemma4": lambda: _Gemma4,
    "qwen3_coder": lambda: _Qwen3,
    "mistral": _mistral,
    MISTRAL_BEFORE_V11: lambda: _json_list("[TOOL_CALLS]"),  # vLLM's garbles arguments that have spaces around them
    "nemotron_json": lambda: _json_list("<TOOLCALL>", "</TOOLCALL>"),
    "deepseek_v3": lambda: _deepseek(is_fenced=True),
    "deepseek_v31": lambda: _deepseek(is_fenced=False),
}


@cache
def corrected_tool_parser(format: str) -> Any:
    """The class that replaces vLLM's for a format of calls, if any does."""
    if format == "hermes":
        return _Hermes
    if format not in _CORRECTED:
        return None
    _, parser = make_adapters(_CORRECTED[format]())
    return parser
