"""vLLM's tool and reasoning parsers, and the grammars of their call formats."""

import difflib
import logging
from functools import partial
from typing import Any

import orjson
from msgspec.structs import replace
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.abstract_parser import DelegatingParser, structured_outputs_to_format
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from gateway.conversation import Constraint, Json, Parsing, Tool, ToolChoice
from gateway.errors import ConfigError, unsupported
from gateway.formats import grammars, tags
from gateway.formats.calls import Layout, call_format_named
from gateway.formats.families import ModelFormat
from gateway.formats.llama4 import Llama4Parser
from gateway.formats.reasoning import FROM_TEMPLATE, HARMONY
from gateway.formats.vllm_corrections import OWN_NAMES, corrected_tool_parser
from gateway.formats.vllm_grammars import structured_outputs
from gateway.postprocess.parsed import CallPiece, Parsed, Parser
from gateway.postprocess.thoughts import MarkerIds, ThoughtParser
from gateway.preprocess.effort import THINKING_ON
from gateway.tokenizer import Tokenizer, special_ids

_LLAMA4 = ("llama4_json", "llama4_pythonic")

# They log every malformed call, some with the model's text.
for _name in ("vllm.parser", "vllm.reasoning", "vllm.tool_parsers"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


def check_parser_name(setting: str, name: str) -> None:
    if setting == "tool_parser":
        known = [*ToolParserManager.list_registered(), *OWN_NAMES]
    else:
        known = [*ReasoningParserManager.list_registered(), FROM_TEMPLATE]
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(known)}"
        raise ConfigError(f"{setting}: vLLM has no parser '{name}' ({hint})")


class Parsers:
    """One model's. Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, format: ModelFormat) -> None:
        for setting, name in [("tool_parser", format.tool_parser), ("reasoning_parser", format.reasoning_parser)]:
            if name:
                check_parser_name(setting, name)
        self.format = format
        self._tokenizer = get_cached_tokenizer(tokenizer)  # each parser asks for the whole vocabulary
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        self.calls = call_format_named(format.tool_parser, self._added) if format.tool_parser else None
        self._layout = self.calls.layout if self.calls and format.takes_tags else None
        # A class of vLLM's for replies that have calls, reasoning that vLLM reads, or both.
        self._classes = {
            (calls, reasons): self._class_for(calls, reasons) for calls in (False, True) for reasons in (False, True)
        }
        reasoner = self._reasoner(THINKING_ON) if self._classes[False, True] and not format.is_harmony else None
        self.reasoning_markers: list[str] = [*format.markers[:2]] if format.markers else []
        if reasoner and not format.markers:
            self.reasoning_markers = [reasoner.reasoning_start_str, reasoner.reasoning_end_str]
        start, end = (self._token_of(each) for each in self.reasoning_markers or (None, None))
        self.reasoning_ids = start, end
        # These are the tokens at which the engine ends a thought too.
        call_ids = frozenset(getattr(reasoner, "reasoning_end_token_ids", ())) - {end}
        self._marker_ids = MarkerIds(end, call_ids, start if start in special_ids(tokenizer) else None)
        self.call_markers: list[str] = tokenizer.convert_ids_to_tokens(sorted(call_ids))

    @property
    def engine_finds_end_of_reasoning(self) -> bool:
        return self.format.vllm_reasoning_parser is not None and self._marker_ids.end is not None

    def expects_reasoning(self, opening: list[int], switches: Json) -> bool:
        """What vLLM's parser assumes of a reply that follows `opening`."""
        return self._classes[False, True] is not None and not self._reasoner(switches).is_reasoning_end(opening)

    def start(self, parsing: Parsing) -> Parser:
        if self.format.is_harmony:
            return _HarmonyParser(self._classes[True, True], self._tokenizer, _request([], ToolChoice()), parsing)
        if (markers := self.format.markers) is None:
            return self._running(parsing, parsing.reasons)
        calls = self._running(parsing, False) if parsing.tools else None
        if calls and not (parsing.reasons or parsing.may_reason):
            return calls
        return ThoughtParser(markers, self._marker_ids, parsing, calls)

    def call_constraint(self, tools: list[Tool], choice: ToolChoice, answer: Constraint | None) -> Constraint | None:
        """The grammar of a reply that may call `tools`, and must match `answer` if it does not."""
        is_forced = choice.mode == "required"
        is_needed = bool(is_forced or answer or choice.among or any(tool.strict for tool in tools))
        if not (is_needed or not choice.parallel or any(tool.text_grammar for tool in tools)):
            return None
        tools = [grammars.pinned(tool) if is_forced or tool.strict or tool.text_grammar else tool for tool in tools]
        if self._layout:
            return tags.as_constraint(self._own_calls(self._layout, tools, choice, answer))
        return self._vllm_calls(tools, choice, answer, is_needed)

    def with_reasoning(self, constraint: Constraint, is_open: bool) -> Constraint:
        """A grammar of the whole reply, for an engine that does not hold `constraint` back."""
        if (markers := self.format.markers) is None:
            return tags.as_constraint(grammars.harmony_answer(_tag(constraint)))
        return tags.as_constraint(grammars.after_reasoning(_tag(constraint), markers, is_open, self.call_markers))

    def _own_calls(self, layout: Layout, tools: list[Tool], choice: ToolChoice, answer: Constraint | None) -> Json:
        if choice.mode == "auto" and not answer:
            return grammars.text_with_calls(layout, tools, choice.parallel, filter(None, self.reasoning_markers))
        calls = tags.sequence(tags.PADDING, grammars.forced_calls(layout, tools, choice.parallel))
        return tags.one_of(calls, _tag(answer)) if answer and choice.mode == "auto" else calls

    def _vllm_calls(
        self, tools: list[Tool], choice: ToolChoice, answer: Constraint | None, is_needed: bool
    ) -> Constraint | None:
        request = _request(tools, choice)
        parser = self._classes[True, False](self._tokenizer, request.tools)
        if choice.mode == "auto" and (answer or choice.among):
            # Otherwise the answer's grammar would rule out every call, and any tool could be named.
            parser.tool_strict_level = ToolStrictLevel.FUNCTION
            request.structured_outputs = structured_outputs(answer) if answer else None
        # Harmony's own method would wrap the answer in its channel a second time.
        adjust = partial(DelegatingParser.adjust_request, parser) if self.format.is_harmony else parser.adjust_request
        made = adjust(request).structured_outputs
        if made and made.structural_tag:
            tag = tags.with_bounded_whitespace(orjson.loads(made.structural_tag)["format"])
            is_padded = self.calls and self.calls.follows_padding and (answer or choice.mode == "required")
            return tags.as_constraint(tags.sequence(tags.PADDING, tag) if is_padded else tag)
        if choice.mode == "required" and made and made.json:
            return Constraint(
                "json_schema", made.json if isinstance(made.json, str) else orjson.dumps(made.json).decode()
            )
        if choice.mode == "required":
            raise unsupported("tool_choice", "vLLM has no grammar that forces a call in this model's format.")
        if is_needed:
            detail = "'strict' tools, a subset of tools, or tools together with an output format"
            raise unsupported(
                "tools", f"Unless a call is forced, vLLM has no grammar in this model's format for {detail}."
            )
        return None

    def _running(self, parsing: Parsing, reasons: bool) -> Parser:
        # Told that a call is forced, vLLM would expect plain JSON in a format for which it has no grammar.
        choice = ToolChoice() if self._layout else parsing.tool_choice
        if self.format.tool_parser in _LLAMA4 and choice.mode == "auto" and not reasons:
            return Llama4Parser(parsing.tools)
        parser_class = self._classes[bool(parsing.tools), reasons]
        request = _request(parsing.tools, choice)
        if reasons or choice.mode == "required":
            return RunningParser(parser_class, self._tokenizer, request, parsing)
        call_end = self.calls.layout.end.rpartition("\n")[2] if self.calls and self.calls.layout else ""
        return _CallParser(parser_class, self._tokenizer, request, parsing, call_end)

    def _reasoner(self, switches: Json) -> Any:
        return self._classes[False, True](self._tokenizer, chat_template_kwargs=switches).reasoning_parser

    def _token_of(self, marker: str | None) -> int | None:
        """Gemma's start marker is a token and a word."""
        return self._added.get((marker or "").removesuffix("thought"))

    def _class_for(self, calls: bool, reasons: bool) -> Any:
        format = self.format
        if format.is_harmony:
            return ParserManager.get_parser("openai", HARMONY, True, is_harmony=True)
        tool_parser = format.tool_parser if calls else None
        reasoning_parser = format.vllm_reasoning_parser if reasons else None
        if tool_parser and reasons and format.markers:
            return None  # `ThoughtParser` reads the reasoning
        if tool_parser == "llama4_json":  # vLLM's needs a token that Llama 4 lacks, and `Llama4Parser` reads the calls
            tool_parser = "llama4_pythonic"
        # Without structural tags a forced call is plain JSON, which only vLLM's own parsers expect.
        corrected = (
            corrected_tool_parser(self.calls.parser) if self.calls and tool_parser and format.takes_tags else None
        )
        try:
            if corrected is None:
                return ParserManager.get_parser(tool_parser, reasoning_parser, True, tokenizer=self._tokenizer)
            parts = {
                "tool_parser_cls": corrected,
                "reasoning_parser_cls": ParserManager.get_reasoning_parser(reasoning_parser),
            }
            parser_class = type("Parser", (DelegatingParser,), parts)
            ParserManager.validate_parser_tokenizer(parser_class, self._tokenizer)
            return parser_class
        except TypeError as error:
            setting = "reasoning_parser" if reasoning_parser else "tool_parser"
            raise ConfigError(f"{setting}: it does not work with this tokenizer: {error.__cause__ or error}") from None


class RunningParser:
    """One choice's."""

    def __init__(self, parser_class: Any, tokenizer: Tokenizer, request: Any, parsing: Parsing) -> None:
        self._new = partial(parser_class, tokenizer, request.tools, chat_template_kwargs=parsing.switches)
        self._parser = self._new()
        self._request = request
        self._opening = parsing.opening

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        delta = self._parser.parse_delta(text, token_ids, self._request, self._opening, finished=is_last)
        if delta is None:
            return Parsed()
        calls = [
            CallPiece(call.index, call.function.name and call.function.name.strip(), call.function.arguments or "")
            for call in delta.tool_calls
            if call.function
        ]
        return Parsed(delta.reasoning or "", delta.content or "", calls)

    def read_whole(self, text: str, token_ids: list[int]) -> Parsed:
        reasoning, content, calls = self._new().parse(text, self._request, True, token_ids)
        pieces = [CallPiece(index, call.name, call.arguments) for index, call in enumerate(calls or ())]
        return Parsed(reasoning or "", content or "", pieces)


class _CallParser(RunningParser):
    """Keeps text that only mentions a marker. vLLM would drop the rest of the reply, or take it for a call."""

    def __init__(self, parser_class: Any, tokenizer: Tokenizer, request: Any, parsing: Parsing, call_end: str) -> None:
        super().__init__(parser_class, tokenizer, request, parsing)
        self._names = {name for tool in parsing.tools for name in (tool.name, tool.full_name)}
        self._call_end = call_end

    def read_whole(self, text: str, token_ids: list[int]) -> Parsed:
        parsed = super().read_whole(text, token_ids)
        has_call = any(call.name in self._names or self._call_end in text for call in parsed.calls)
        return parsed if has_call else Parsed(text=text)


class _HarmonyParser(RunningParser):
    """At the end of a message that never got past its header, vLLM would give the header as text."""

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        parsed = super().feed(text, token_ids)
        ending = super().feed("", [], is_last=True).text if is_last else ""
        return replace(parsed, text=parsed.text + self._unless_header(ending))

    def read_whole(self, text: str, token_ids: list[int]) -> Parsed:
        parsed = super().read_whole(text, token_ids)
        return replace(parsed, text=self._unless_header(parsed.text))

    @staticmethod
    def _unless_header(text: str) -> str:
        return "" if "<|channel|>" in text or "<|start|>" in text else text


def _request(tools: list[Tool], choice: ToolChoice) -> Any:
    if not tools:
        return ChatCompletionRequest(messages=[])
    is_forced = choice.mode == "required"
    functions = [
        {"name": tool.full_name, "parameters": tool.parameters or grammars.NO_ARGUMENTS, "strict": tool.strict}
        for tool in tools
    ]
    is_named = is_forced and len(tools) == 1 and not choice.parallel
    return ChatCompletionRequest(
        messages=[],
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice={"type": "function", "function": {"name": tools[0].full_name}} if is_named else choice.mode,
        parallel_tool_calls=choice.parallel,
    )


def _tag(constraint: Constraint) -> Json:
    if constraint.kind == "structural_tag" and "format" in (given := orjson.loads(constraint.value)):
        return dict(given["format"])
    if constraint.kind == "json_schema":
        return tags.json_value(orjson.loads(constraint.value))
    return tags.with_bounded_whitespace(structured_outputs_to_format(structured_outputs(constraint)).model_dump())
