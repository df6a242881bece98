"""This module picks the parsers for a reply and the grammar for its calls, from raygate's own and vLLM's."""

import difflib
from typing import Any

import orjson
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.abstract_parser import DelegatingParser, structured_outputs_to_format
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from gateway.conversation import Constraint, Json, Parsing, Tool, ToolChoice
from gateway.errors import ConfigError, at_setting, unsupported
from gateway.formats import grammars, tags
from gateway.formats.calls import CallFormat, Layout, call_format_named
from gateway.formats.families import ModelFormat
from gateway.formats.reading.call_group import CallSyntax
from gateway.formats.reading.reader import CallReader
from gateway.formats.reading.syntaxes import SYNTAXES
from gateway.formats.reasoning import FROM_TEMPLATE, HARMONY
from gateway.formats.vllm_grammars import structured_outputs
from gateway.formats.vllm_reading import HarmonyParser, VllmParser, WholeCallParser
from gateway.postprocess.channels import ChannelParser
from gateway.postprocess.parsed import Parser
from gateway.postprocess.thoughts import AfterReasoning, MarkerIds, ThoughtParser
from gateway.preprocess.effort import THINKING_ON
from gateway.tokenizer import Tokenizer, special_ids

# Any parser of vLLM's can read a call that is forced as plain JSON, so these two formats borrow another's.
# vLLM has no parser for the first, and its parser for the second needs a token that Llama 4 lacks.
_FOR_PLAIN_JSON = {"nemotron_json": "pythonic", "llama4_json": "llama4_pythonic"}


def check_parser_name(setting: str, name: str) -> None:
    if setting == "tool_parser":
        known = sorted({*ToolParserManager.list_registered(), *SYNTAXES})
    else:
        known = [*ReasoningParserManager.list_registered(), FROM_TEMPLATE]
    if name in known:
        return

    similar = difflib.get_close_matches(name, known, n=1)
    hint = f"it has {', '.join(known)}"
    if similar:
        hint = f"did you mean {similar[0]}?"
    raise ConfigError(f"vLLM has no parser '{name}' ({hint})", at_setting(setting))


class Parsers:
    """A model that writes calls or reasoning has one of these. Several threads may call it at once.

    The stream adapter has it start a parser for each choice, and the ingress has it make the grammar of each request.
    """

    def __init__(self, tokenizer: Tokenizer, format: ModelFormat) -> None:
        if format.tool_parser:
            check_parser_name("tool_parser", format.tool_parser)
        if format.reasoning_parser:
            check_parser_name("reasoning_parser", format.reasoning_parser)
        self.format = format
        self._tokenizer = get_cached_tokenizer(tokenizer)  # each parser asks for the whole vocabulary
        self._added: dict[str, int] = tokenizer.get_added_vocab()

        self.calls: CallFormat | None = None
        self._syntax: CallSyntax | None = None  # given if raygate reads the calls itself
        self._layout: Layout | None = None  # given if raygate writes their grammar itself
        if format.tool_parser:
            self.calls = call_format_named(format.tool_parser, self._added)
            self._syntax = SYNTAXES.get(self.calls.parser)
            if format.takes_tags:
                self._layout = self.calls.layout

        # These are vLLM's parser classes. Each is None if the model has no use for it.
        self._reasoning_class = self._vllm_class(reads_calls=False, reads_reasoning=True)
        self._calls_class = self._vllm_class(reads_calls=True, reads_reasoning=False)
        self._combined_class = self._vllm_class(reads_calls=True, reads_reasoning=True)

        reasoner = None
        if self._reasoning_class and not format.is_harmony:
            reasoner = self._reasoner(THINKING_ON)

        self.reasoning_markers: list[str] = []  # the start and the end, if the model reasons
        if format.markers:
            self.reasoning_markers = [format.markers.start, format.markers.end]
        elif reasoner:
            self.reasoning_markers = [reasoner.reasoning_start_str, reasoner.reasoning_end_str]
        start_id, end_id = (self._id_of(marker) for marker in self.reasoning_markers or (None, None))
        self.reasoning_ids = (start_id, end_id)

        # The engine also ends a thought at these tokens, which begin a call.
        call_ids = frozenset(getattr(reasoner, "reasoning_end_token_ids", ())) - {end_id}
        self.call_markers: list[str] = tokenizer.convert_ids_to_tokens(sorted(call_ids))
        restart_id = start_id if start_id in special_ids(tokenizer) else None
        self._marker_ids = MarkerIds(end_id, call_ids, restart_id)

    def _vllm_class(self, reads_calls: bool, reads_reasoning: bool) -> Any:
        format = self.format
        if format.is_harmony:
            return ParserManager.get_parser("openai", HARMONY, True, is_harmony=True)

        tool_parser = None
        if reads_calls and format.tool_parser:
            if reads_reasoning and format.markers:
                return None  # `ThoughtParser` reads the reasoning
            if self._syntax and self._layout:
                return None  # neither vLLM's parser nor its grammar is needed
            tool_parser = _FOR_PLAIN_JSON.get(format.tool_parser, format.tool_parser)

        reasoning_parser = None
        if reads_reasoning:
            reasoning_parser = format.vllm_reasoning_parser

        try:
            return ParserManager.get_parser(tool_parser, reasoning_parser, True, tokenizer=self._tokenizer)
        except TypeError as error:
            setting = "reasoning_parser" if reasoning_parser else "tool_parser"
            problem = f"it does not work with this tokenizer: {error.__cause__ or error}"
            raise ConfigError(problem, at_setting(setting)) from None

    def _reasoner(self, switches: Json) -> Any:
        return self._reasoning_class(self._tokenizer, chat_template_kwargs=switches).reasoning_parser

    def _id_of(self, marker: str | None) -> int | None:
        token = (marker or "").removesuffix("thought")  # Gemma's start marker is a token and this word
        return self._added.get(token)

    @property
    def engine_finds_end_of_reasoning(self) -> bool:
        return self.format.vllm_reasoning_parser is not None and self._marker_ids.end is not None

    def expects_reasoning(self, opening: list[int], switches: Json) -> bool:
        """Return whether vLLM's parser assumes that the reply after `opening` begins with reasoning."""
        if self._reasoning_class is None:
            return False
        return not self._reasoner(switches).is_reasoning_end(opening)

    # Reading a reply

    def start(self, parsing: Parsing) -> Parser:
        """Return a new parser for one choice of a reply."""
        if self.format.is_harmony:
            return HarmonyParser(self._combined_class, self._tokenizer, _request_without_tools(), parsing)

        markers = self.format.markers
        if markers is None:  # any reasoning is vLLM's to read
            if not parsing.tools:
                return self._vllm_reasoning_parser(parsing)
            return self._call_parser(parsing, with_reasoning=parsing.reasons)

        answer_parser = None
        if parsing.tools:
            answer_parser = self._call_parser(parsing, with_reasoning=False)
        if markers.channel:
            answer_parser = ChannelParser(markers.channel, answer_parser)
        if answer_parser is None or parsing.reasons or parsing.may_reason:
            return ThoughtParser(markers, self._marker_ids, parsing, answer_parser)
        return answer_parser

    def _call_parser(self, parsing: Parsing, with_reasoning: bool) -> Parser:
        """Return a parser of calls. If it is `with_reasoning`, vLLM's parser takes out the reasoning ahead of them."""
        # Without structural tags a forced call is plain JSON, which only vLLM's own parsers expect.
        is_plain_json = parsing.tool_choice.mode == "required" and not self.format.takes_tags
        if self._syntax is None or is_plain_json:
            parser_class = self._combined_class if with_reasoning else self._calls_class
            request = _request(parsing.tools, parsing.tool_choice)
            return WholeCallParser(parser_class, self._tokenizer, request, parsing)

        reader = CallReader(self._syntax, parsing.tools)
        if with_reasoning:
            return AfterReasoning(self._vllm_reasoning_parser(parsing), reader)
        return reader

    def _vllm_reasoning_parser(self, parsing: Parsing) -> Parser:
        return VllmParser(self._reasoning_class, self._tokenizer, _request_without_tools(), parsing)

    # Constraining a reply

    def call_constraint(self, tools: list[Tool], choice: ToolChoice, answer: Constraint | None) -> Constraint | None:
        """Return the grammar of a reply that may call `tools`, and must match `answer` if it does not."""
        is_forced = choice.mode == "required"
        is_needed = bool(is_forced or answer or choice.among or any(tool.strict for tool in tools))
        is_helpful = not choice.parallel or any(tool.text_grammar for tool in tools)
        if not is_needed and not is_helpful:
            return None

        grammar_tools = []
        for tool in tools:
            if is_forced or tool.strict or tool.text_grammar:
                tool = grammars.pinned(tool)
            grammar_tools.append(tool)

        if self._layout:
            return tags.as_constraint(self._own_call_tag(self._layout, grammar_tools, choice, answer))

        constraint = self._vllm_call_constraint(grammar_tools, choice, answer)
        if constraint is None and is_forced:
            raise unsupported("tool_choice", "vLLM has no grammar that forces a call in this model's format.")
        if constraint is None and is_needed:
            detail = "'strict' tools, a subset of tools, or tools together with an output format"
            message = f"Unless a call is forced, vLLM has no grammar in this model's format for {detail}."
            raise unsupported("tools", message)
        return constraint

    def with_reasoning(self, constraint: Constraint, is_open: bool) -> Constraint:
        """Return a grammar of the whole reply, for an engine that does not hold `constraint` back during a thought."""
        answer = _as_tag(constraint)
        markers = self.format.markers
        if markers is None:
            return tags.as_constraint(grammars.harmony_answer(answer))
        return tags.as_constraint(grammars.after_reasoning(answer, markers, is_open, self.call_markers))

    def _own_call_tag(self, layout: Layout, tools: list[Tool], choice: ToolChoice, answer: Constraint | None) -> Json:
        if choice.mode == "auto" and not answer:
            excludes = [marker for marker in self.reasoning_markers if marker]
            return grammars.text_with_calls(layout, tools, choice.parallel, excludes)

        calls = tags.sequence(tags.PADDING, grammars.forced_calls(layout, tools, choice.parallel))
        if choice.mode == "auto" and answer:
            return tags.one_of(calls, _as_tag(answer))
        return calls

    def _vllm_call_constraint(
        self, tools: list[Tool], choice: ToolChoice, answer: Constraint | None
    ) -> Constraint | None:
        """Return the grammar that vLLM makes for these calls, or None if it has none."""
        request = _request(tools, choice)
        parser = self._calls_class(self._tokenizer, request.tools)
        if choice.mode == "auto" and (answer or choice.among):
            # Otherwise the answer's grammar would rule out every call, and any tool could be named.
            parser.tool_strict_level = ToolStrictLevel.FUNCTION
            if answer:
                request.structured_outputs = structured_outputs(answer)

        if self.format.is_harmony:
            # Harmony's own method would wrap the answer in its channel a second time.
            request = DelegatingParser.adjust_request(parser, request)
        else:
            request = parser.adjust_request(request)
        made = request.structured_outputs
        if not made:
            return None

        is_forced = choice.mode == "required"
        if made.structural_tag:
            tag = tags.with_bounded_whitespace(orjson.loads(made.structural_tag)["format"])
            follows_padding = self.calls and self.calls.follows_padding
            if follows_padding and (answer or is_forced):
                tag = tags.sequence(tags.PADDING, tag)
            return tags.as_constraint(tag)

        if is_forced and made.json:
            schema = made.json
            if not isinstance(schema, str):
                schema = orjson.dumps(schema).decode()
            return Constraint("json_schema", schema)
        return None


def _request_without_tools() -> Any:
    return ChatCompletionRequest(messages=[])


def _request(tools: list[Tool], choice: ToolChoice) -> Any:
    """Return a request of vLLM's that has only these tools, since its parsers read them from one."""
    functions = [
        {"name": tool.full_name, "parameters": tool.parameters or grammars.NO_ARGUMENTS, "strict": tool.strict}
        for tool in tools
    ]
    tool_choice: Json | str = choice.mode
    if choice.mode == "required" and len(tools) == 1 and not choice.parallel:
        tool_choice = {"type": "function", "function": {"name": tools[0].full_name}}
    return ChatCompletionRequest(
        messages=[],
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice=tool_choice,
        parallel_tool_calls=choice.parallel,
    )


def _as_tag(constraint: Constraint) -> Json:
    if constraint.kind == "json_schema":
        return tags.json_value(orjson.loads(constraint.value))
    if constraint.kind == "structural_tag":
        given = orjson.loads(constraint.value)
        if "format" in given:
            return dict(given["format"])
    vllm_format = structured_outputs_to_format(structured_outputs(constraint))
    return tags.with_bounded_whitespace(vllm_format.model_dump())
