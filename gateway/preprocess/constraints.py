"""This module decides what a model's output must match, and how that output will be read."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import orjson
from msgspec.structs import replace

from gateway.conversation import Constraint, Conversation, Dialogue, Grammar, Message, Parsing, Tool, ToolChoice
from gateway.errors import GatewayError, UnusableSchema, invalid, unsupported
from gateway.formats.parsers import Parsers
from gateway.formats.reasoning import Markers, find_reasoning
from gateway.preprocess.effort import THINKING_OFF, THINKING_ON
from gateway.preprocess.prompts import PromptBuilder
from gateway.preprocess.template import QUESTION

_MAX_OPENING = 4096
# A pattern that begins like this must first match a visible character.
_FIXED_START = re.compile(r"\^?(?:\w|\\[dw]|\[[\w-]+\])(?![?*]|\{0*[,}])")
_TOOL_NAME = re.compile(r'[^\x00-\x1f"\\<>]{1,256}')  # it is written unescaped into each model's call format

# It raises UnusableSchema for a constraint that cannot be used.
Compile = Callable[[Constraint], Grammar]


class OutputPlan(NamedTuple):
    """This says how one reply will be read, and what it must match."""

    parsing: Parsing | None  # None for a reply that can only be text
    constraint: Constraint | None


class OutputPlanner:
    """Each model has a planner, which checks a request's tools and makes its `OutputPlan`."""

    def __init__(self, prompts: PromptBuilder, parsers: Parsers | None, compile: Compile | None = None) -> None:
        template = prompts.template
        self._prompts = prompts
        self._parsers = parsers
        self.compile: Compile = compile or Grammar

        self._turn_marker_ids: set[int] = set()
        if template:
            self._turn_marker_ids = set(template.guard.marker_ids)
        if parsers:
            self._turn_marker_ids.difference_update(parsers.reasoning_ids)

        self._template_opens_thought = False  # in the prompt, when it is asked for one
        self._template_has_markers = False
        self._always_reasons = False
        markers = parsers.format.markers if parsers else None
        if template and markers:
            added = prompts.tokenizer.get_added_vocab()
            self._turn_marker_ids -= {token_id for token, token_id in added.items() if markers.is_made_with(token)}

            question = [Message("user", QUESTION)]
            with_thinking = template.probe(question, [], "new_turn", THINKING_ON)
            without_thinking = template.probe(question, [], "new_turn", THINKING_OFF)
            has_switch = with_thinking != without_thinking
            _, templates_markers = find_reasoning(template, added)

            self._template_opens_thought = markers.is_open_after(with_thinking)
            self._template_has_markers = templates_markers is not None
            self._always_reasons = self._template_has_markers and not has_switch and not markers.is_optional

        # vLLM's guess at whether a reply begins with reasoning counts only where nothing better is known.
        self._needs_guess = False
        if parsers:
            self._needs_guess = not self._template_has_markers or not parsers.format.takes_tags
            if self._needs_guess and parsers.format.vllm_reasoning_parser:
                parsers.load_vllm()

    def check_tools(self, conversation: Conversation, needs_parser: bool) -> None:
        """Raise GatewayError if the model cannot be given the request's tools."""
        tools = conversation.callable_tools
        template = self._prompts.template
        if not tools or template is None:
            return

        missing = []
        if not template.shows_tools:
            missing.append("a `chat_template` that shows tools to the model")
        reads_calls = self._parsers and self._parsers.calls
        if needs_parser and not reads_calls:
            missing.append("a `tool_parser` that reads its calls")
        if missing:
            message = f"The model '{conversation.model}' cannot use tools. Its config needs {' and '.join(missing)}."
            raise GatewayError(message, 400, "unsupported_parameter", "tools")

        if reads_calls:
            _check_names(tools)

    @staticmethod
    def may_constrain(conversation: Conversation) -> bool:
        return bool(conversation.constraint or conversation.callable_tools)

    def plan(self, conversation: Conversation, token_ids: list[int]) -> OutputPlan:
        """Plan the reply to a prompt. If `may_constrain`, this can take long, so call it off the event loop."""
        dialogue = conversation.input
        parsers = self._parsers
        if parsers is None or not isinstance(dialogue, Dialogue):
            return OutputPlan(None, self._constraint(conversation))

        parsing = self._guessed_parsing(parsers, dialogue, token_ids, conversation.constraint)
        is_continued = dialogue.ending == "continue"
        if parsers.format.is_harmony:
            if is_continued:  # the prompt ends inside the answer, past every header
                return OutputPlan(None, self._constraint(conversation, with_calls=False))
            parsing = replace(parsing, grammar_has_reasoning=True)
            return OutputPlan(parsing, self._constraint(conversation, in_channel=True))

        constraint = self._constraint(conversation)
        markers = parsers.format.markers
        if markers:
            parsing, constraint = self._with_reasoning(parsers, markers, is_continued, parsing, constraint)
        elif is_continued or _turns_thinking_off(parsing):
            # Some parsers take all output for reasoning until they see its end, which would then never come.
            start_id, _ = parsers.reasoning_ids
            parsing = replace(parsing, reasons=parsing.reasons and start_id in parsing.opening)

        has_channel = markers and markers.channel
        if parsing.reasons or parsing.may_reason or parsing.tools or has_channel:
            return OutputPlan(parsing, constraint)
        return OutputPlan(None, constraint)

    def _guessed_parsing(
        self, parsers: Parsers, dialogue: Dialogue, token_ids: list[int], answer: Constraint | None
    ) -> Parsing:
        """Return a `Parsing` that has vLLM's guess at whether the reply begins with reasoning, if that counts."""
        opening = self._opening(token_ids)
        switches = {
            name: value for name, value in dialogue.template_kwargs.items() if isinstance(value, bool | int | str)
        }
        tools = []
        if parsers.calls:
            tools = [replace(tool, description=None, text_grammar=None) for tool in dialogue.callable_tools]
        reasons = self._needs_guess and parsers.expects_reasoning(opening, switches)
        return Parsing(
            reasons, opening, switches, tools, dialogue.tool_choice, keeps_whitespace=_kept_whitespace(answer)
        )

    def _opening(self, token_ids: list[int]) -> list[int]:
        """Return the prompt's end, from the last marker of a turn on.

        Given more, a parser would take an earlier or a typed end of reasoning for this turn's.
        """
        tail = token_ids[-_MAX_OPENING:]
        for place in reversed(range(len(tail))):
            if tail[place] in self._turn_marker_ids:
                return tail[place:]
        return tail

    def _with_reasoning(
        self, parsers: Parsers, markers: Markers, is_continued: bool, parsing: Parsing, constraint: Constraint | None
    ) -> tuple[Parsing, Constraint | None]:
        """Work out whether the reply begins inside a thought or may begin one, and leave room for it in the grammar."""
        takes_tags = parsers.format.takes_tags
        opening = self._prompts.decode(parsing.opening, "messages")
        if is_continued:
            is_open = opening.rfind(markers.start) > opening.rfind(markers.end)
        else:
            is_open = markers.is_open_after(opening)

        may_reason = not is_continued
        may_open_thought = may_reason and not markers.is_closed_after(opening)
        is_invited = may_open_thought and not _turns_thinking_off(parsing)
        is_expected = may_open_thought and self._always_reasons

        if self._needs_guess and is_invited and not self._template_opens_thought and not markers.is_optional:
            is_open = is_open or parsing.reasons

        grammar_has_reasoning = False
        if constraint and is_open:
            grammar_has_reasoning = not parsers.engine_finds_end_of_reasoning
        elif constraint:
            # Under a grammar, the model can begin a thought only if that grammar has room for one.
            grammar_has_reasoning = takes_tags and (is_invited or is_expected)
            may_reason = grammar_has_reasoning

        if constraint and grammar_has_reasoning:
            constraint = parsers.with_reasoning(constraint, is_open, is_padded=parsing.keeps_whitespace != "all")
            problem = self._compile_problem(constraint)
            if problem:
                raise invalid("messages", f"the output's grammar cannot follow this model's reasoning: {problem}")

        switches = parsing.switches
        if is_open:
            switches = switches | THINKING_ON  # the engine's parser reads them
        parsing = replace(
            parsing,
            switches=switches,
            reasons=is_open,
            may_reason=may_reason,
            grammar_has_reasoning=grammar_has_reasoning,
        )
        return parsing, constraint

    def _constraint(
        self, conversation: Conversation, with_calls: bool = True, in_channel: bool = False
    ) -> Constraint | None:
        """Return the one constraint that covers the request's output format and its calls."""
        constraint = conversation.constraint
        if constraint:
            self._check_usable(constraint, conversation.constraint_param)
            if in_channel and self._parsers:
                constraint = self._parsers.with_reasoning(constraint, is_open=False)

        tools = conversation.callable_tools
        if tools and isinstance(conversation.input, Dialogue):
            choice = conversation.input.tool_choice
            is_forced = choice.mode == "required"
            if is_forced and not with_calls:
                message = "This model cannot make a tool call while it continues a prefilled message."
                raise unsupported("tool_choice", message)
            if with_calls and self._parsers and self._parsers.calls:
                constraint = self._call_constraint(self._parsers, tools, choice, constraint)
            elif is_forced:
                self.check_tools(conversation, needs_parser=True)

        if constraint and conversation.sampling.ignore_eos:
            raise invalid("ignore_eos", "it cannot be used with JSON output, a grammar or a forced call")
        if constraint and conversation.sampling.min_tokens:
            raise invalid("min_tokens", "it cannot be used with JSON output, a grammar or a forced call")
        return constraint

    def _check_usable(self, constraint: Constraint, param: str) -> None:
        problem = self._compile_problem(constraint)
        if problem:
            kind = constraint.kind.replace("json_schema", "JSON schema")
            raise invalid(param, f"the {kind} cannot be used: {problem.rstrip('.')}")

    def _call_constraint(
        self, parsers: Parsers, tools: list[Tool], choice: ToolChoice, answer: Constraint | None
    ) -> Constraint | None:
        try:
            constraint = parsers.call_constraint(tools, choice, answer)
            if constraint is None:
                return None
            problem = self._compile_problem(constraint)
            if not problem:
                return constraint
        except GatewayError:
            raise
        except Exception as error:  # vLLM's builders assume that a schema is well formed
            problem = f"building its grammar raised {type(error).__name__}"

        problem = problem.rstrip(".")
        if len(tools) == 1:
            raise invalid("tools", f"the schema of '{tools[0].full_name}' cannot be used: {problem}")

        # If one tool is at fault, the half that has it raises an error with its name.
        middle = len(tools) // 2
        self._call_constraint(parsers, tools[:middle], choice, None)
        self._call_constraint(parsers, tools[middle:], choice, None)
        raise invalid("tools", f"their schemas cannot be used together: {problem}")

    def _compile_problem(self, constraint: Constraint) -> str | None:
        try:
            self.compile(constraint)
        except UnusableSchema as error:
            return str(error)
        return None


def _turns_thinking_off(parsing: Parsing) -> bool:
    return parsing.switches.get("enable_thinking") is False


def _check_names(tools: list[Tool]) -> None:
    counts = Counter(tool.full_name for tool in tools)
    for name, count in counts.items():
        if not _TOOL_NAME.fullmatch(name):
            raise invalid("tools", "a name must have 1 to 256 characters, and no quote, backslash, <, > or line break")
        if count > 1:
            raise invalid("tools", f"two tools are named '{name}'")


def _kept_whitespace(answer: Constraint | None) -> Literal["indent", "none", "all"]:
    """Padding cannot be told from whitespace that an answer's format asks for, so such a format gets no padding."""
    if answer is None:
        return "indent"
    if _may_begin_with_whitespace(answer):
        return "all"
    return "none"


def _may_begin_with_whitespace(answer: Constraint) -> bool:
    if answer.kind == "json_schema":
        return False
    if answer.kind == "choice":
        return any(choice[:1].isspace() for choice in orjson.loads(answer.value))
    if answer.kind == "regex":
        return not _FIXED_START.match(answer.value) or "|" in answer.value
    if answer.kind == "structural_tag":
        return _tag_begins_with_whitespace(orjson.loads(answer.value).get("format"))
    return True  # a grammar may


def _tag_begins_with_whitespace(node: Any) -> bool:
    match node:
        case {"type": "sequence", "elements": [first, *_]}:
            return _tag_begins_with_whitespace(first)
        case {"type": "or", "elements": [*options]}:
            return any(map(_tag_begins_with_whitespace, options))
        case {"type": "optional" | "plus" | "star", "content": content}:
            return _tag_begins_with_whitespace(content)
        case {"type": "const_string", "value": str(text)} | {"type": "tag", "begin": str(text)}:
            return text[:1].isspace()
        case {"type": "regex", "pattern": str(pattern)}:
            return _may_begin_with_whitespace(Constraint("regex", pattern))
        case {"type": "grammar"}:
            return True
    return False
