"""The changes to a Messages request that providers' rules name."""

from itertools import groupby, takewhile
from typing import Any

from gateway.conversation import Json
from gateway.preprocess.history import Abilities
from gateway.protocols.anthropic.call_ids import with_unique_call_ids
from gateway.protocols.anthropic.upstream_request import MIN_BUDGET
from gateway.protocols.upstream.cache_marks import cache_marks
from gateway.protocols.upstream.draft import Changes, Draft
from gateway.protocols.upstream.request import budget_for, effort_for, plain_id, with_each
from gateway.protocols.upstream.schemas import closed, described_bounds, with_flat_schema
from gateway.protocols.upstream.tool_names import plain_tool_names
from gateway.protocols.upstream.turns import reshaped
from gateway.sse.payloads import count_at, object_at, objects_at, text_at

_ANSWER_TOOL = {
    "name": "reply_in_json",
    "description": "Gives your reply to the user, as a JSON object. Always use it in place of a reply in text.",
    "input_schema": {"type": "object"},
}


def reshape(draft: Draft, can: Abilities) -> None:
    messages, system = objects_at(draft.body, "messages"), draft.get("system")
    if any(message.get("role") in ("system", "developer") for message in messages):
        turns = reshaped([{"role": "system", "content": system}, *messages] if system else messages, can)
        if turns[0]["role"] == "system":
            draft.put("system", turns.pop(0).get("content"))
        draft.put("messages", turns)


def with_budget_below_limit(body: Json, changes: Changes) -> Json:
    thinking, limit = object_at(body, "thinking"), count_at(body, "max_tokens")
    budget = count_at(thinking, "budget_tokens")
    if limit is None or budget is None or budget < limit:
        return body
    if limit > MIN_BUDGET:
        changes.changed.add("thinking.budget_tokens")
        return body | {"thinking": thinking | {"budget_tokens": max(limit // 2, MIN_BUDGET)}}
    changes.dropped.add("thinking")
    return {name: value for name, value in body.items() if name != "thinking"}


def budget_thinking(draft: Draft) -> None:
    if draft.get("thinking.type") == "adaptive":
        draft.change("thinking", {"type": "enabled", "budget_tokens": budget_for(draft.get("output_config.effort"))})


def adaptive_thinking(draft: Draft) -> None:
    """These models hide their thinking unless they are told to show it."""
    thinking = object_at(draft.body, "thinking")
    if thinking.get("type") == "enabled":
        draft.change("thinking", {"type": "adaptive", "display": thinking.get("display") or "summarized"})
        if (budget := count_at(thinking, "budget_tokens")) and not draft.has("output_config.effort"):
            draft.change("output_config.effort", effort_for(budget))
    elif thinking.get("type") == "adaptive" and draft.is_translated:
        draft.put("thinking.display", "summarized")


def thinking_that_fits(draft: Draft) -> None:
    """With a budget, a turn that is under way must have begun with thinking. Another model's has been left out."""
    draft.body = with_budget_below_limit(draft.body, draft.changes)
    messages = objects_at(draft.body, "messages")
    runs = ([*run] for _, run in groupby(reversed(messages), lambda each: each.get("role") == "assistant"))
    turn = (message for run in takewhile(lambda run: any(map(_continues_turn, run)), runs) for message in run)
    replies = [each for each in turn if each.get("role") == "assistant"]
    if draft.get("thinking.type") == "enabled" and replies and not any(map(_has_thinking, replies)):
        draft.drop("thinking")
    edits = objects_at(object_at(draft.body, "context_management"), "edits")
    kept = [each for each in edits if not text_at(each, "type").startswith("clear_thinking")]
    if kept != edits and draft.get("thinking.type") in (None, "disabled"):
        draft.change("context_management.edits", kept or None)


def _continues_turn(message: Json) -> bool:
    has_result = any(block.get("type") == "tool_result" for block in objects_at(message, "content"))
    return has_result or message.get("role") == "assistant"


def _has_thinking(message: Json) -> bool:
    return any("thinking" in text_at(block, "type") for block in objects_at(message, "content"))


def flat_tool_schemas(draft: Draft) -> None:
    draft.body = with_each(draft.body, "tools", lambda tool: with_flat_schema(tool, "input_schema", draft.changes))


def closed_schemas(draft: Draft) -> None:
    """Plain JSON mode has no closed schema, so it becomes a call of a tool that takes any object."""
    if not draft.is_translated:
        return

    def fitted(schema: Json, param: str) -> Any:
        shut = closed(schema, param)
        loose = described_bounds(shut)
        if loose != shut:
            draft.checks_schemas = True
            draft.changes.changed.add(param)
        return loose

    def closed_tool(tool: Json) -> Json:
        return tool | {"input_schema": fitted(tool["input_schema"], "tools")} if tool.get("strict") else tool

    draft.body = with_each(draft.body, "tools", closed_tool)
    if (schema := draft.get("output_config.format.schema")) == {"type": "object"}:
        is_idle = draft.get("tool_choice.type") == "none"
        draft.put("output_config.format", None)
        if draft.get("tool_choice.type") not in ("any", "tool"):
            draft.put("tools", [*([] if is_idle else objects_at(draft.body, "tools")), _ANSWER_TOOL])
            draft.put("tool_choice", {"type": "any", "disable_parallel_tool_use": True})
            draft.answer_tool = text_at(_ANSWER_TOOL, "name")
    elif schema is not None:
        draft.put("output_config.format.schema", fitted(schema, "response_format"))


def plain_call_ids(draft: Draft) -> None:
    """Another model of the conversation may have made ids such as `functions.read:0`."""
    draft.body = with_unique_call_ids(draft.body, plain_id)


_ALL = (budget_thinking, adaptive_thinking, thinking_that_fits, flat_tool_schemas, closed_schemas, plain_call_ids)
REWRITES = {each.__name__: each for each in (*_ALL, cache_marks, plain_tool_names)}
