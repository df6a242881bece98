"""What the writers of requests share."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import orjson
from msgspec.structs import asdict

from gateway.conversation import INSTRUCTING_ROLES, Constraint, Conversation, Dialogue, Json, Message, Sampling, Tool
from gateway.errors import GatewayError, unsupported
from gateway.protocols.common.signed_reasoning import Signer
from gateway.protocols.upstream.draft import Changes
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
_HINTS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
}
_BUDGETS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192}
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort", "verbosity")


@dataclass(frozen=True, slots=True)
class Target:
    model: str
    host: str
    max_output_tokens: int | None = None
    usual_output_tokens: int | None = None  # for a protocol that demands a limit
    signer: Signer = field(default_factory=Signer)
    changes: Changes = field(default_factory=Changes)  # to this one request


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
        return effort_for(self.budget)


def effort_for(budget: int) -> str:
    return "low" if budget < 4096 else "medium" if budget < 16384 else "high"


def budget_for(effort: object) -> int:
    return _BUDGETS.get(str(effort).lower(), 16384)


def not_relayed(param: str) -> GatewayError:
    return unsupported(param, "This model is relayed to an upstream whose protocol has no such setting.")


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value not in ([], {})}


def sampling_fields(sampling: Sampling, target: Target, known: set[str] | None = None) -> Json:
    """Without the output limit. A setting that is not `known` is dropped if it is a hint, and else refused."""
    fields = {
        name: value
        for name, value in present(asdict(sampling)).items()
        if name != "max_tokens" and _NEUTRAL.get(name) != value and (name, value) != ("top_k", 0)
    }
    unknown = [name for name in fields if name == "logprobs" or (known is not None and name not in known)]
    if refused := [name for name in unknown if name not in _HINTS]:
        raise not_relayed(refused[0])
    target.changes.dropped.update(unknown)
    return {name: value for name, value in fields.items() if name not in unknown}


def output_limit(conversation: Conversation, target: Target, least: int = 1) -> int | None:
    """A request for no output, which warms the cache, asks for the `least`. Its client gets none of that."""
    asked = conversation.sampling.max_tokens
    cap = target.max_output_tokens
    if asked == 0:
        return least
    if asked and cap and asked > cap:
        target.changes.changed.add("max_tokens")
    return min(filter(None, [asked, cap]), default=None)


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
    if conversation.cache_salt:
        raise not_relayed("cache_salt")


def drop_details(dialogue: Dialogue, target: Target) -> None:
    """For a protocol in which an image has no `detail`."""
    images = (image for message in dialogue.messages for image in message.images)
    target.changes.dropped.update(f"{image.param}.detail" for image in images if image.detail not in (None, "auto"))


def effort_of(dialogue: Dialogue, target: Target) -> str | None:
    """For a protocol that has no thinking budget."""
    thinking = Thinking.of(dialogue)
    if thinking.budget is not None and (thinking.effort or thinking.is_on is None):
        target.changes.dropped.add("thinking budget")
    elif thinking.budget is not None and thinking.is_on:
        target.changes.changed.add("thinking budget")
    return thinking.as_effort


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


def plain_name(name: str) -> str:
    """A tool's name as every provider takes it."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    return f"{plain_id(name)[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def with_output_limit(fields: Json, target: Target, usual_name: str | None = None) -> Json:
    """Lowers any limit to the upstream's `max_output_tokens`. Where there is none, it sets `usual_name`."""
    if (limit := target.max_output_tokens) is None:
        return fields
    if usual_name and all(fields.get(name) is None for name in _LIMITS):
        return fields | {usual_name: limit}
    lowered = {name: limit for name in _LIMITS if (count_at(fields, name) or 0) > limit}
    target.changes.changed.update(lowered)
    return fields | lowered


def with_each(body: Json, name: str, change: Callable[[Json], Json | None]) -> Json:
    """`change` takes each object of the list `name`, and returns its replacement, or None to drop it."""
    if not isinstance(body.get(name), list):
        return body
    changed = (change(each) if isinstance(each, dict) else each for each in body[name])
    return body | {name: [each for each in changed if each is not None]}
