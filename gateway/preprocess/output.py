"""What a model's output must match, and how it will be read."""

import re
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gateway.conversation import Constraint, Conversation, Dialogue, Parsing, Tool, ToolChoice
from gateway.errors import GatewayError, invalid
from gateway.formats.schemas import argument_types
from gateway.preprocess.prompts import PromptBuilder

if TYPE_CHECKING:
    from gateway.formats.vllm_parsers import Parsers

_MAX_OPENING = 4096
_TOOL_NAME = re.compile(r'[^\x00-\x1f"\\<>]{1,256}')  # it is written unescaped into each model's call format


class OutputPlanner:
    """One for each model. `compile_problem` says why a constraint cannot be used."""

    def __init__(
        self,
        prompts: PromptBuilder,
        parsers: "Parsers | None",
        compile_problem: Callable[[Constraint], str | None] | None = None,
    ) -> None:
        self._template = prompts.template
        self._parsers = parsers
        self._compile_problem = compile_problem or (lambda _: None)
        added = prompts.tokenizer.get_added_vocab()
        start, end = (
            (added.get(text) for text in (parsers.reasoning_start, parsers.reasoning_end)) if parsers else (None, None)
        )
        self._reasoning_start: int | None = start
        self._turn_markers = set(self._template.guard.marker_ids if self._template else ()) - {start, end}

    def check_tools(self, conversation: Conversation) -> None:
        if not _callable_tools(conversation) or self._template is None:
            return
        missing = []
        if not self._template.shows_tools:
            missing.append("a `chat_template` that shows tools to the model")
        if not (self._parsers and self._parsers.reads_calls):
            missing.append("a `tool_parser` that reads its calls")
        if missing:
            message = f"The model '{conversation.model}' cannot use tools. Its config needs {' and '.join(missing)}."
            raise GatewayError(message, 400, "unsupported_parameter", "tools")
        for name, count in Counter(tool.full_name for tool in _callable_tools(conversation)).items():
            if not _TOOL_NAME.fullmatch(name):
                raise invalid("tools", "a name has 1 to 256 characters, and no quote, backslash, <, > or line break")
            if count > 1:
                raise invalid("tools", f"two are named '{name}'")

    def parsing(self, conversation: Conversation, token_ids: list[int]) -> Parsing | None:
        """None for a reply that can only be text."""
        dialogue = conversation.input
        if self._parsers is None or not isinstance(dialogue, Dialogue):
            return None
        opening = self._opening(token_ids)
        switches = {
            name: value for name, value in dialogue.template_kwargs.items() if isinstance(value, bool | int | str)
        }
        reasons = self._parsers.reasons_after(opening, switches)
        # Some parsers take all output for reasoning until they see its end, which would then never come.
        if dialogue.ending == "continue" or switches.get("enable_thinking") is False:
            reasons = reasons and self._reasoning_start in opening
        tools = [
            replace(tool, description=None, parameters=argument_types(tool.parameters))
            for tool in (dialogue.callable_tools if self._parsers.reads_calls else ())
        ]
        return Parsing(reasons, opening, switches, tools, dialogue.tool_choice) if reasons or tools else None

    @staticmethod
    def may_constrain(conversation: Conversation) -> bool:
        return bool(conversation.constraint or _callable_tools(conversation))

    def constraint(self, conversation: Conversation) -> Constraint | None:
        """It can take long, so call it off the event loop."""
        constraint = conversation.constraint
        if constraint and (problem := self._compile_problem(constraint)):
            kind = constraint.kind.replace("json_schema", "JSON schema")
            raise invalid(conversation.constraint_param, f"the {kind} cannot be used: {problem.rstrip('.')}")
        if isinstance(conversation.input, Dialogue) and (tools := conversation.input.callable_tools):
            choice = conversation.input.tool_choice
            if self._parsers and self._parsers.reads_calls:
                constraint = self._call_constraint(self._parsers, tools, choice, constraint)
            elif choice.mode == "required":
                self.check_tools(conversation)
        if constraint and conversation.sampling.ignore_eos:
            raise invalid("ignore_eos", "constrained output ends with an end token, which cannot be ignored")
        if constraint and conversation.sampling.min_tokens:
            raise invalid("min_tokens", "constrained output may have to end sooner")
        return constraint

    def _call_constraint(
        self, parsers: "Parsers", tools: list[Tool], choice: ToolChoice, answer: Constraint | None
    ) -> Constraint | None:
        try:
            constraint = parsers.constraint(tools, choice, answer)
            problem = constraint and self._compile_problem(constraint)
        except GatewayError:
            raise
        except Exception as error:  # vLLM's builders assume that a schema is well formed
            constraint, problem = None, f"building its grammar raised {type(error).__name__}"
        if not problem:
            return constraint
        if len(tools) == 1:
            raise invalid("tools", f"the schema of '{tools[0].full_name}' cannot be used: {problem.rstrip('.')}")
        for tool in tools:
            self._call_constraint(parsers, [tool], choice, None)
        raise invalid("tools", f"their schemas cannot be used together: {problem.rstrip('.')}")

    def _opening(self, token_ids: list[int]) -> list[int]:
        """Given more, a parser would take an earlier or a typed end of reasoning for this turn's."""
        tail = token_ids[-_MAX_OPENING:]
        start = next((place for place in reversed(range(len(tail))) if tail[place] in self._turn_markers), 0)
        return tail[start:]


def _callable_tools(conversation: Conversation) -> list[Tool]:
    return conversation.input.callable_tools if isinstance(conversation.input, Dialogue) else []
