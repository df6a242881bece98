"""A comparison is what a replay keeps of one captured request and its new reply."""

import orjson
from msgspec import Struct

from gateway.captures.capture import Capture
from gateway.conversation import Json, arguments_object
from gateway.errors import GatewayError
from gateway.replay.agreement import Agreement
from gateway.schemas.validation import violation

_UNUSABLE_CALL = "malformed_tool_call"
_EXCERPT_CHARACTERS = 200
# A broken model may never stop, so a new reply may be only this much longer than the captured one.
_LONGER_BY_FACTOR = 4
_LONGER_BY_TOKENS = 256


class Side(Struct):
    """This is how one model answered the request."""

    error: str | None  # its code
    tools: list[str]  # that it called
    unusable_calls: int
    output_tokens: int
    total_s: float
    cost: float
    excerpt: str


class Comparison(Struct):
    id: str
    before: Side | None = None  # Both are None if the request was left out.
    after: Side | None = None
    has_tools: bool = False
    agreement: Agreement | None = None
    remark: str | None = None  # why it was left out, or else why it was not scored


def request_for(capture: Capture, model: str) -> Json:
    """Return the body that asks the model for the capture's first choice."""
    request = capture.request | {"model": model}
    if "prompt" in request:
        request["prompt"] = request["prompt"][0]
    if capture.status == 200:
        longest = _LONGER_BY_FACTOR * capture.output_tokens + _LONGER_BY_TOKENS
        request["max_tokens"] = min(request.get("max_tokens", longest), longest)
    return request


def side_of(capture: Capture) -> Side:
    message: Json = {}
    if capture.choices:
        message = capture.choices[0].message
    calls = [call["function"] for call in message.get("tool_calls", ())]

    error = None
    if capture.status != 200:
        error = capture.code or str(capture.status)
    unusable_calls = sum(not _is_usable(call, capture.request) for call in calls)
    if error == _UNUSABLE_CALL:
        unusable_calls = max(unusable_calls, 1)

    said = [message.get("content") or "", *(f"{call['name']}({call['arguments']})" for call in calls)]
    return Side(
        error=error,
        tools=[call["name"] for call in calls],
        unusable_calls=unusable_calls,
        output_tokens=capture.output_tokens // max(len(capture.choices), 1),
        total_s=capture.total_s,
        cost=capture.cost,
        excerpt=" ".join(said).strip()[:_EXCERPT_CHARACTERS],
    )


def why_not_scored(capture: Capture, replayed: Capture) -> str | None:
    if capture.vocabulary is None or replayed.vocabulary is None:
        return "only local models give token ids and scores"
    if capture.vocabulary != replayed.vocabulary:
        return "the two models have different tokenizers"
    if not (capture.choices and capture.choices[0].token_ids):
        return "its captured reply has no tokens"
    if capture.has_images or replayed.has_images:
        return "it has images"
    return None


def refused_side(error: GatewayError) -> Side:
    """Return the side of a model that never got the request, such as one that a guard has blocked."""
    return Side(error.code or str(error.status), [], 0, 0, 0, 0, error.message[:_EXCERPT_CHARACTERS])


def _is_usable(call: Json, request: Json) -> bool:
    """Say whether a client could run the call: its tool exists, and its arguments keep to that tool's schema."""
    tools = {tool["function"]["name"]: tool["function"] for tool in request.get("tools", ())}
    if call["name"] not in tools or arguments_object(call["arguments"]) is None:
        return False
    schema = tools[call["name"]].get("parameters")
    return not schema or violation(call["arguments"], orjson.dumps(schema).decode()) is None
