"""This module has vLLM's parsers and grammars of calls, for the formats that raygate does not know by itself."""

import difflib
from typing import Any

import orjson
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from gateway.conversation import Constraint, Json, Parsing, Tool, ToolChoice
from gateway.errors import ConfigError, at_setting
from gateway.formats import grammars, tags
from gateway.formats.families import ModelFormat
from gateway.formats.reading.syntaxes import SYNTAXES
from gateway.formats.reasoning import FROM_TEMPLATE, HARMONY
from gateway.formats.vllm_grammars import structured_outputs
from gateway.formats.vllm_reading import HarmonyParser, VllmParser, WholeCallParser
from gateway.postprocess.parsed import Parser
from gateway.preprocess.effort import THINKING_ON
from gateway.tokenizer import Tokenizer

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


class VllmParsers:
    """This holds vLLM's parsers for one model. Several threads may call it at once."""

    def __init__(self, tokenizer: Tokenizer, format: ModelFormat, knows_calls: bool) -> None:
        """If raygate `knows_calls`, it reads them and writes their grammar itself."""
        if format.tool_parser:
            check_parser_name("tool_parser", format.tool_parser)
        if format.reasoning_parser:
            check_parser_name("reasoning_parser", format.reasoning_parser)
        self._format = format
        self._knows_calls = knows_calls
        self._tokenizer = get_cached_tokenizer(tokenizer)  # each parser asks for the whole vocabulary

        # Each of these is None if the model has no use for it.
        self._reasoning_class = self._vllm_class(reads_calls=False, reads_reasoning=True)
        self._calls_class = self._vllm_class(reads_calls=True, reads_reasoning=False)
        self._combined_class = self._vllm_class(reads_calls=True, reads_reasoning=True)

        self.reasoning_markers: list[str] = []
        self.ids_that_end_thought: frozenset[int] = frozenset()
        if self._reasoning_class and not format.is_harmony:
            reasoner = self._reasoner(THINKING_ON)
            self.ids_that_end_thought = frozenset(getattr(reasoner, "reasoning_end_token_ids", ()))
            if format.markers is None:
                self.reasoning_markers = [reasoner.reasoning_start_str, reasoner.reasoning_end_str]

    def _vllm_class(self, reads_calls: bool, reads_reasoning: bool) -> Any:
        format = self._format
        if format.is_harmony:
            return ParserManager.get_parser("openai", HARMONY, True, is_harmony=True)

        tool_parser = None
        if reads_calls and format.tool_parser:
            if reads_reasoning and format.markers:
                return None  # `ThoughtParser` reads the reasoning
            if self._knows_calls:
                return None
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

    def expects_reasoning(self, opening: list[int], switches: Json) -> bool:
        """Return whether vLLM's parser assumes that the reply after `opening` begins with reasoning."""
        if self._reasoning_class is None:
            return False
        return not self._reasoner(switches).is_reasoning_end(opening)

    def harmony_parser(self, parsing: Parsing) -> Parser:
        return HarmonyParser(self._combined_class, self._tokenizer, _request_without_tools(), parsing)

    def call_parser(self, parsing: Parsing, with_reasoning: bool) -> Parser:
        parser_class = self._combined_class if with_reasoning else self._calls_class
        request = _request(parsing.tools, parsing.tool_choice)
        return WholeCallParser(parser_class, self._tokenizer, request, parsing)

    def reasoning_parser(self, parsing: Parsing) -> Parser:
        return VllmParser(self._reasoning_class, self._tokenizer, _request_without_tools(), parsing)

    def call_constraint(
        self, tools: list[Tool], choice: ToolChoice, answer: Constraint | None, follows_padding: bool
    ) -> Constraint | None:
        """Return the grammar that vLLM makes for these calls, or None if it has none."""
        request = _request(tools, choice)
        parser = self._calls_class(self._tokenizer, request.tools)
        if choice.mode == "auto" and (answer or choice.among):
            # Otherwise the answer's grammar would rule out every call, and any tool could be named.
            parser.tool_strict_level = ToolStrictLevel.FUNCTION
            if answer:
                request.structured_outputs = structured_outputs(answer)

        if self._format.is_harmony:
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
    functions = []
    for tool in tools:
        # vLLM may change a schema, and later requests share this one.
        parameters = orjson.loads(orjson.dumps(tool.parameters or grammars.NO_ARGUMENTS))
        functions.append({"name": tool.full_name, "parameters": parameters, "strict": tool.strict})
    tool_choice: Json | str = choice.mode
    if choice.mode == "required" and len(tools) == 1 and not choice.parallel:
        tool_choice = {"type": "function", "function": {"name": tools[0].full_name}}
    return ChatCompletionRequest(
        messages=[],
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice=tool_choice,
        parallel_tool_calls=choice.parallel,
    )
