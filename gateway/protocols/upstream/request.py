"""What the writers of requests share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import orjson
from msgspec.structs import asdict

from gateway.conversation import INSTRUCTING_ROLES, Constraint, Conversation, Dialogue, Json, Message, Sampling, Tool
from gateway.errors import GatewayError, unsupported
from gateway.sse.payloads import count_at

# At these values a setting changes nothing, so no upstream need know it.
_NEUTRAL: Json = {
    "min_tokens": 0,
    "ignore_eos": False,
    "top_k": -1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort", "verbosity")


@dataclass(frozen=True, slots=True)
class Target:
    model: str
    host: str
    max_output_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Thinking:
    is_on: bool | None
    effort: str | None
    budget: int | None

    @classmethod
    def of(cls, dialogue: Dialogue) -> "Thinking":
        is_on, effort = (dialogue.template_kwargs.get(name) for name in ("enable_thinking", "reasoning_effort"))
        return cls(
            is_on if isinstance(is_on, bool) else None,
            effort if isinstance(effort, str) else None,
            dialogue.thinking_budget,
        )

    @property
    def as_effort(self) -> str | None:
        if not self.is_on:
            return None if self.is_on is None else "none"
        if self.effort or self.budget is None:
            return self.effort or "medium"
        return "low" if self.budget < 4096 else "medium" if self.budget < 16384 else "high"


def not_relayed(param: str) -> GatewayError:
    return unsupported(param, "This model is relayed to an upstream whose protocol has no such setting.")


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value not in ([], {})}


def sampling_fields(sampling: Sampling, known: set[str] | None = None) -> Json:
    """Without the output limit. Raises for a setting that is not `known`."""
    fields = {
        name: value
        for name, value in present(asdict(sampling)).items()
        if name != "max_tokens" and _NEUTRAL.get(name) != value and (name, value) != ("top_k", 0)
    }
    if refused := [name for name in fields if name == "logprobs" or (known is not None and name not in known)]:
        raise not_relayed(refused[0])
    return fields


def output_limit(conversation: Conversation, target: Target) -> int | None:
    return min(filter(None, [conversation.sampling.max_tokens, target.max_output_tokens]), default=None)


def own_variables(dialogue: Dialogue) -> Json:
    """The caller's template variables, for an upstream that takes them as vLLM does."""
    return {name: value for name, value in dialogue.template_kwargs.items() if name not in _SWITCHES}


def refuse_local_options(conversation: Conversation, dialogue: Dialogue) -> None:
    """Those that no translation keeps."""
    details = conversation.delivery.details
    asked = {
        "return_token_ids": details.token_ids,
        "return_prompt_text": details.prompt_text,
        "echo": conversation.delivery.echo,
        "truncate_prompt_tokens": conversation.cut,
        "documents": dialogue.documents,
        "add_special_tokens": dialogue.add_special_tokens,
    }
    for name in filter(asked.get, asked):
        raise not_relayed(name)


def refuse_extensions(conversation: Conversation, dialogue: Dialogue) -> None:
    if own_variables(dialogue):
        raise not_relayed("chat_template_kwargs")
    if dialogue.ending == "none":
        raise not_relayed("add_generation_prompt")
    if conversation.delivery.include_stop:
        raise not_relayed("include_stop_str_in_output")


def leading_instructions(dialogue: Dialogue) -> list[Message]:
    """Never the last message, since an upstream needs one turn."""
    return list(takewhile(lambda message: message.role in INSTRUCTING_ROLES, dialogue.messages[:-1]))


def schema_of(tool: Tool) -> Json:
    return tool.parameters or {"type": "object", "properties": {}}


def json_schema_of(constraint: Constraint | None) -> Any:
    return orjson.loads(constraint.value) if constraint and constraint.kind == "json_schema" else None


def structured_outputs(constraint: Constraint | None) -> Json | None:
    if constraint is None or constraint.kind == "json_schema":
        return None
    return {constraint.kind: orjson.loads(constraint.value) if constraint.kind == "choice" else constraint.value}


def offered_tools(dialogue: Dialogue) -> list[Tool]:
    """A subset is all that is sent, since not every upstream can be told of one."""
    return dialogue.callable_tools or dialogue.tools


def only_tool(dialogue: Dialogue) -> str | None:
    """The tool that must be called, if there is just one."""
    tools = dialogue.callable_tools
    return tools[0].full_name if dialogue.tool_choice.mode == "required" and len(tools) == 1 else None


def plain_id(id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", id) or "call"


def with_output_limit(fields: Json, target: Target, usual_name: str | None = None) -> Json:
    """Lowers any limit to the upstream's `max_output_tokens`. Where there is none, it sets `usual_name`."""
    if (limit := target.max_output_tokens) is None:
        return fields
    if usual_name and all(fields.get(name) is None for name in _LIMITS):
        return fields | {usual_name: limit}
    return fields | {name: limit for name in _LIMITS if (count_at(fields, name) or 0) > limit}


def with_each(body: Json, name: str, change: Callable[[Json], Json | None]) -> Json:
    """`change` takes each object of the list `name`, and returns its replacement, or None to drop it."""
    if not isinstance(body.get(name), list):
        return body
    changed = (change(each) if isinstance(each, dict) else each for each in body[name])
    return body | {name: [each for each in changed if each is not None]}
