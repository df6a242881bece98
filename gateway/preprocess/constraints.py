"""What a model's output must match, and how it will be read."""

import re
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from gateway.conversation import Constraint, Conversation, Dialogue, Grammar, Message, Parsing, Tool, ToolChoice
from gateway.errors import GatewayError, UnusableSchema, invalid, unsupported
from gateway.formats.reasoning import Markers, find_reasoning
from gateway.preprocess.effort import THINKING_OFF, THINKING_ON
from gateway.preprocess.prompts import PromptBuilder
from gateway.preprocess.template import QUESTION

if TYPE_CHECKING:
    from gateway.formats.vllm_parsers import Parsers

_MAX_OPENING = 4096
_TOOL_NAME = re.compile(r'[^\x00-\x1f"\\<>]{1,256}')  # it is written unescaped into each model's call format


Compile = Callable[[Constraint], Grammar]


class Output(NamedTuple):
    parsing: Parsing | None  # None for a reply that can only be text
    constraint: Constraint | None


class OutputPlanner:
    """One for each model."""

    def __init__(
        self,
        prompts: PromptBuilder,
        parsers: "Parsers | None",
        compile: Compile | None = None,
        wraps_constraints: bool = True,
    ) -> None:
        """`compile` raises UnusableSchema for a constraint that cannot be used.

        With `wraps_constraints`, any constraint may become a structural tag that leaves room for a thought ahead of it.
        """
        self._prompts = prompts
        self._template = template = prompts.template
        self._parsers = parsers
        self.compile: Compile = compile or Grammar
        self._wraps_constraints = wraps_constraints
        reasoning_ids = parsers.reasoning_ids if parsers else ()
        self._turn_markers = set(template.guard.marker_ids if template else ()).difference(reasoning_ids)
        self._opens_reasoning = self._template_has_markers = self._always_reasons = False
        if template and parsers and (markers := parsers.format.markers):
            first_prompt = template.probe([Message("user", QUESTION)], [], "new_turn", THINKING_ON)
            self._opens_reasoning = markers.is_open_after(first_prompt)
            self._template_has_markers = find_reasoning(template, prompts.tokenizer.get_added_vocab())[1] is not None
            has_switch = first_prompt != template.probe([Message("user", QUESTION)], [], "new_turn", THINKING_OFF)
            self._always_reasons = self._template_has_markers and not has_switch and not markers.is_optional

    def check_tools(self, conversation: Conversation, needs_parser: bool = True) -> None:
        if not _callable_tools(conversation) or self._template is None:
            return
        missing = []
        if not self._template.shows_tools:
            missing.append("a `chat_template` that shows tools to the model")
        if needs_parser and not (self._parsers and self._parsers.calls):
            missing.append("a `tool_parser` that reads its calls")
        if missing:
            message = f"The model '{conversation.model}' cannot use tools. Its config needs {' and '.join(missing)}."
            raise GatewayError(message, 400, "unsupported_parameter", "tools")
        for name, count in Counter(tool.full_name for tool in _callable_tools(conversation)).items():
            if needs_parser and not _TOOL_NAME.fullmatch(name):
                raise invalid(
                    "tools", "a name must have 1 to 256 characters, and no quote, backslash, <, > or line break"
                )
            if needs_parser and count > 1:
                raise invalid("tools", f"two tools are named '{name}'")

    def plan(self, conversation: Conversation, token_ids: list[int]) -> Output:
        """If `may_constrain`, it can take long, so call it off the event loop."""
        dialogue, parsers = conversation.input, self._parsers
        if parsers is None or not isinstance(dialogue, Dialogue):
            return Output(None, self._constraint(conversation))
        parsing = self._parsing(parsers, dialogue, token_ids)
        if parsers.format.is_harmony:
            if dialogue.ending == "continue":  # the prompt ends inside the answer, past every header
                return Output(None, self._constraint(conversation, with_calls=False))
            return Output(replace(parsing, grammar_has_reasoning=True), self._constraint(conversation, in_channel=True))
        constraint = self._constraint(conversation)
        if markers := parsers.format.markers:
            parsing, constraint = self._with_reasoning(parsers, markers, dialogue, parsing, constraint)
        elif dialogue.ending == "continue" or parsing.switches.get("enable_thinking") is False:
            # Some parsers take all output for reasoning until they see its end, which would then never come.
            parsing = replace(parsing, reasons=parsing.reasons and parsers.reasoning_ids[0] in parsing.opening)
        return Output(parsing if parsing.reasons or parsing.may_reason or parsing.tools else None, constraint)

    def _parsing(self, parsers: "Parsers", dialogue: Dialogue, token_ids: list[int]) -> Parsing:
        """With vLLM's guess at whether the reply begins with reasoning."""
        opening = self._opening(token_ids)
        switches = {
            name: value for name, value in dialogue.template_kwargs.items() if isinstance(value, bool | int | str)
        }
        tools = []
        if parsers.calls:
            tools = [replace(tool, description=None, text_grammar=None) for tool in dialogue.callable_tools]
        return Parsing(parsers.expects_reasoning(opening, switches), opening, switches, tools, dialogue.tool_choice)

    def _with_reasoning(
        self, parsers: "Parsers", markers: Markers, dialogue: Dialogue, parsing: Parsing, constraint: Constraint | None
    ) -> tuple[Parsing, Constraint | None]:
        """The end of the prompt tells whether the reply begins inside a thought. If not, the model may begin one."""
        opening = self._prompts.decode(parsing.opening, "messages")
        if dialogue.ending == "continue":
            is_open, may_reason = opening.rfind(markers.start) > opening.rfind(markers.end), False
        else:
            is_open, may_reason = markers.is_open_after(opening), True
        is_off = markers.is_closed_after(opening) or parsing.switches.get("enable_thinking") is False
        is_invited = may_reason and not is_off
        # Only where nothing better is known does vLLM's guess count.
        needs_guess = not self._template_has_markers or not self._wraps_constraints
        if needs_guess and is_invited and not self._opens_reasoning and not markers.is_optional:
            is_open = is_open or parsing.reasons
        in_grammar = False
        if constraint and is_open:
            in_grammar = not parsers.engine_finds_end_of_reasoning
        elif constraint:
            is_expected = may_reason and self._always_reasons and not markers.is_closed_after(opening)
            in_grammar = may_reason = (is_invited or is_expected) and self._wraps_constraints
        if constraint and in_grammar:
            constraint = parsers.with_reasoning(constraint, is_open)
            if problem := self._compile_problem(constraint):
                raise invalid("messages", f"the output's grammar cannot follow this model's reasoning: {problem}")
        switches = parsing.switches | THINKING_ON if is_open else parsing.switches  # the engine's parser reads them
        changes = {"reasons": is_open, "may_reason": may_reason, "grammar_has_reasoning": in_grammar}
        return replace(parsing, switches=switches, **changes), constraint

    @staticmethod
    def may_constrain(conversation: Conversation) -> bool:
        return bool(conversation.constraint or _callable_tools(conversation))

    def _constraint(
        self, conversation: Conversation, with_calls: bool = True, in_channel: bool = False
    ) -> Constraint | None:
        constraint = conversation.constraint
        if constraint and (problem := self._compile_problem(constraint)):
            kind = constraint.kind.replace("json_schema", "JSON schema")
            raise invalid(conversation.constraint_param, f"the {kind} cannot be used: {problem.rstrip('.')}")
        if constraint and in_channel and self._parsers:
            constraint = self._parsers.with_reasoning(constraint, is_open=False)
        if isinstance(conversation.input, Dialogue) and (tools := conversation.input.callable_tools):
            choice = conversation.input.tool_choice
            if not with_calls and choice.mode == "required":
                raise unsupported(
                    "tool_choice", "This model cannot make a tool call while it continues a prefilled message."
                )
            if with_calls and self._parsers and self._parsers.calls:
                constraint = self._call_constraint(self._parsers, tools, choice, constraint)
            elif choice.mode == "required":
                self.check_tools(conversation)
        if constraint and conversation.sampling.ignore_eos:
            raise invalid("ignore_eos", "it cannot be used with JSON output, a grammar or a forced call")
        if constraint and conversation.sampling.min_tokens:
            raise invalid("min_tokens", "it cannot be used with JSON output, a grammar or a forced call")
        return constraint

    def _call_constraint(
        self, parsers: "Parsers", tools: list[Tool], choice: ToolChoice, answer: Constraint | None
    ) -> Constraint | None:
        try:
            constraint = parsers.call_constraint(tools, choice, answer)
            problem = constraint and self._compile_problem(constraint)
        except GatewayError:
            raise
        except Exception as error:  # vLLM's builders assume that a schema is well formed
            constraint, problem = None, f"building its grammar raised {type(error).__name__}"
        if not problem:
            return constraint
        if len(tools) == 1:
            raise invalid("tools", f"the schema of '{tools[0].full_name}' cannot be used: {problem.rstrip('.')}")
        for half in (tools[: len(tools) // 2], tools[len(tools) // 2 :]):
            self._call_constraint(parsers, half, choice, None)
        raise invalid("tools", f"their schemas cannot be used together: {problem.rstrip('.')}")

    def _compile_problem(self, constraint: Constraint) -> str | None:
        try:
            self.compile(constraint)
        except UnusableSchema as error:
            return str(error)
        return None

    def _opening(self, token_ids: list[int]) -> list[int]:
        """Given more, a parser would take an earlier or a typed end of reasoning for this turn's."""
        tail = token_ids[-_MAX_OPENING:]
        start = next((place for place in reversed(range(len(tail))) if tail[place] in self._turn_markers), 0)
        return tail[start:]


def _callable_tools(conversation: Conversation) -> list[Tool]:
    return conversation.input.callable_tools if isinstance(conversation.input, Dialogue) else []
