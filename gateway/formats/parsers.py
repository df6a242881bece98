"""This module picks the parsers for a reply and the grammar for its calls, from raygate's own and vLLM's.

vLLM takes half a gigabyte in each process that imports it, so that is done only for a format that needs it.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gateway.conversation import Constraint, Json, Parsing, Tool, ToolChoice
from gateway.errors import unsupported
from gateway.formats import grammars, tags
from gateway.formats.calls import CallFormat, Layout, call_format_named
from gateway.formats.families import ModelFormat
from gateway.formats.reading.call_group import CallSyntax
from gateway.formats.reading.reader import CallReader
from gateway.formats.reading.syntaxes import SYNTAXES
from gateway.formats.reasoning import CALL_THAT_ENDS_THOUGHT
from gateway.postprocess.channels import ChannelParser
from gateway.postprocess.parsed import Parser
from gateway.postprocess.thoughts import AfterReasoning, MarkerIds, ThoughtParser
from gateway.tokenizer import Tokenizer
from gateway.vllm_versions import may_patch, refusing_changed_vllm

if TYPE_CHECKING:
    from gateway.formats.vllm_parsers import VllmParsers


def parsers_of(format: ModelFormat, tokenizer: Tokenizer) -> "Parsers | None":
    """Return the parsers of a format that has any, ready both to read replies and to make their grammars."""
    if not format.has_parser:
        return None
    parsers = Parsers(format, tokenizer.backend_tokenizer, lambda: tokenizer)
    if parsers.needs_vllm_for_grammars:
        parsers.load_vllm()
    return parsers


class Parsers:
    """A model that writes calls or reasoning has one of these. Several threads may call it at once.

    The stream adapter has it start a parser for each choice, and the ingress has it make the grammar of each request.
    """

    def __init__(self, format: ModelFormat, backend: Any, load_tokenizer: Callable[[], Tokenizer]) -> None:
        """`backend` is the model's `tokenizers.Tokenizer`. Only vLLM's parsers need the one of transformers."""
        self.format = format
        self._backend = backend
        self._load_tokenizer = load_tokenizer
        added_tokens = backend.get_added_tokens_decoder()
        self._added: dict[str, int] = {token.content: token_id for token_id, token in added_tokens.items()}

        self.calls: CallFormat | None = None
        self._syntax: CallSyntax | None = None  # given if raygate reads the calls itself
        self._layout: Layout | None = None  # given if raygate writes their grammar itself
        if format.tool_parser:
            self.calls = call_format_named(format.tool_parser, self._added)
            self._syntax = SYNTAXES.get(self.calls.parser)
            if format.takes_tags:
                self._layout = self.calls.layout

        if self._needs_vllm_for_replies:
            self.load_vllm()

        self.reasoning_markers: list[str] = []  # the start and the end, if the model reasons
        if format.markers:
            self.reasoning_markers = [format.markers.start, format.markers.end]
        elif format.reasoning_parser:
            self.reasoning_markers = self._vllm.reasoning_markers
        start_id, end_id = (self._id_of(marker) for marker in self.reasoning_markers or (None, None))
        self.reasoning_ids = (start_id, end_id)

        # The engine also ends a thought at these tokens, which begin a call.
        call_ids = self._ids_that_end_thought(end_id) - {end_id}
        self.call_markers: list[str] = [backend.id_to_token(token_id) for token_id in sorted(call_ids)]
        restart_id = None
        if start_id is not None and added_tokens[start_id].special:
            restart_id = start_id
        self._marker_ids = MarkerIds(end_id, call_ids, restart_id)

    @property
    def _needs_vllm_for_replies(self) -> bool:
        format = self.format
        has_foreign_calls = format.tool_parser and not (self._syntax and format.takes_tags)
        has_foreign_reasoning = format.reasoning_parser and not format.markers
        return bool(has_foreign_calls or has_foreign_reasoning)

    @property
    def needs_vllm_for_grammars(self) -> bool:
        return self.calls is not None and self._layout is None

    def load_vllm(self) -> "VllmParsers":
        """Load vLLM's parsers now, so that no request waits for the import."""
        return self._vllm

    @cached_property
    def _vllm(self) -> "VllmParsers":
        with refusing_changed_vllm("parsers"):
            from gateway.formats.vllm_parsers import VllmParsers

            knows_calls = self._syntax is not None and self._layout is not None
            return VllmParsers(self._load_tokenizer(), self.format, knows_calls)

    def _ids_that_end_thought(self, end_id: int | None) -> frozenset[int]:
        name = self.format.vllm_reasoning_parser
        if name is None:
            return frozenset()
        if name not in CALL_THAT_ENDS_THOUGHT or not may_patch():
            return self._vllm.ids_that_end_thought

        marker = CALL_THAT_ENDS_THOUGHT[name]
        if marker is None or end_id is None:
            return frozenset()
        return frozenset({end_id, self._backend.token_to_id(marker)} - {None})

    def _id_of(self, marker: str | None) -> int | None:
        token = (marker or "").removesuffix("thought")  # Gemma's start marker is a token and this word
        return self._added.get(token)

    @property
    def engine_finds_end_of_reasoning(self) -> bool:
        return self.format.vllm_reasoning_parser is not None and self._marker_ids.end is not None

    def expects_reasoning(self, opening: list[int], switches: Json) -> bool:
        """Return whether vLLM's parser assumes that the reply after `opening` begins with reasoning."""
        if self.format.vllm_reasoning_parser is None and not self.format.is_harmony:
            return False
        return self._vllm.expects_reasoning(opening, switches)

    # Reading a reply

    def start(self, parsing: Parsing) -> Parser:
        """Return a new parser for one choice of a reply."""
        if self.format.is_harmony:
            return self._vllm.harmony_parser(parsing)

        markers = self.format.markers
        if markers is None:  # any reasoning is vLLM's to read
            if not parsing.tools:
                return self._vllm.reasoning_parser(parsing)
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
            return self._vllm.call_parser(parsing, with_reasoning)

        reader = CallReader(self._syntax, parsing.tools)
        if with_reasoning:
            return AfterReasoning(self._vllm.reasoning_parser(parsing), reader)
        return reader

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

        follows_padding = self.calls is not None and self.calls.follows_padding
        constraint = self._vllm.call_constraint(grammar_tools, choice, answer, follows_padding)
        if constraint is None and is_forced:
            raise unsupported("tool_choice", "vLLM has no grammar that forces a call in this model's format.")
        if constraint is None and is_needed:
            detail = "'strict' tools, a subset of tools, or tools together with an output format"
            message = f"Unless a call is forced, vLLM has no grammar in this model's format for {detail}."
            raise unsupported("tools", message)
        return constraint

    def with_reasoning(self, constraint: Constraint, is_open: bool, is_padded: bool = True) -> Constraint:
        """Return a grammar of the whole reply, for an engine that does not hold `constraint` back during a thought."""
        answer = tags.of_constraint(constraint)
        markers = self.format.markers
        if markers is None:
            return tags.as_constraint(grammars.harmony_answer(answer))
        return tags.as_constraint(grammars.after_reasoning(answer, markers, is_open, self.call_markers, is_padded))

    def _own_call_tag(self, layout: Layout, tools: list[Tool], choice: ToolChoice, answer: Constraint | None) -> Json:
        if choice.mode == "auto" and not answer:
            excludes = [marker for marker in self.reasoning_markers if marker]
            return grammars.text_with_calls(layout, tools, choice.parallel, excludes)

        calls = tags.sequence(tags.PADDING, grammars.forced_calls(layout, tools, choice.parallel))
        if choice.mode == "auto" and answer:
            return tags.one_of(calls, tags.of_constraint(answer))
        return calls
