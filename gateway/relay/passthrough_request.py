"""A request that stays in its protocol, with every field that we do not know."""

from typing import Any

from gateway.conversation import Json
from gateway.protocols.common.signed_reasoning import signatures_in, unpack_signature
from gateway.protocols.gemini.signatures import is_ours, read_signature
from gateway.protocols.gemini.upstream_request import UNSIGNED
from gateway.protocols.openai.upstream_request import limit_name
from gateway.protocols.responses.stored import is_own_item
from gateway.protocols.upstream.request import Target
from gateway.sse.payloads import count_at, object_at, objects_at, text_at

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")


def write(kind: str, request: Json, target: Target, is_mixed: bool) -> Json:
    """`is_mixed` says that other models also answer to the name, so the history may hold their reasoning."""
    if kind == "gemini":
        body = {name: value for name, value in request.items() if name not in ("model", "stream", "alt")}
        for name in body.keys() & {"generateContentRequest", "generate_content_request"}:
            body[name] = object_at(body, name) | {"model": f"models/{target.model}"}
        return _with_list(body, "contents", lambda content: _resigned(content, is_mixed))
    body = request | {"model": target.model}
    if kind == "responses":
        return _with_list(body, "input", lambda item: _own_item(item, is_mixed))
    if kind == "anthropic":
        return _with_list(body, "messages", lambda message: _own_thinking(message, is_mixed))
    return _with_list(body, "messages", _unsealed_only) if kind == "chat" and is_mixed else body


def limited(kind: str, body: Json, target: Target) -> Json:
    """Holds a generation to the upstream's `max_output_tokens`."""
    if (limit := target.max_output_tokens) is None:
        return body
    if kind == "gemini":
        name = "generation_config" if "generation_config" in body else "generationConfig"
        return body | {name: _clamped(object_at(body, name), limit, "maxOutputTokens")}
    usual = {"chat": limit_name(target), "responses": "max_output_tokens", "anthropic": "max_tokens"}
    return _clamped(body, limit, usual.get(kind))


def _clamped(fields: Json, limit: int, usual_name: str | None) -> Json:
    if usual_name and all(fields.get(name) is None for name in _LIMITS):
        return fields | {usual_name: limit}
    return fields | {name: limit for name in _LIMITS if (count_at(fields, name) or 0) > limit}


def _with_list(body: Json, name: str, change: Any) -> Json:
    """`change` takes each object of the list, and returns its stand-in or None."""
    if not isinstance(body.get(name), list):
        return body
    changed = (change(each) if isinstance(each, dict) else each for each in body[name])
    return body | {name: [each for each in changed if each is not None]}


def _own_item(item: Json, is_mixed: bool) -> Json | None:
    for signed in unpack_signature("responses", text_at(item, "encrypted_content")):
        return signed
    id = text_at(item, "id")
    if not is_own_item(id) or item.get("type") in (None, "item_reference"):
        return item
    if id.startswith("item_"):  # the store's, for an item that came with none
        return {name: value for name, value in item.items() if name not in ("id", "status")}
    if not is_mixed:
        return item
    return None if item["type"] == "reasoning" else {name: value for name, value in item.items() if name != "id"}


def _own_thinking(message: Json, is_mixed: bool) -> Json | None:
    def own(block: Json) -> Json | None:
        signature = text_at(block, "signature")
        for signed in unpack_signature("anthropic", signature):
            return signed
        is_foreign = block.get("type") == "thinking" and (not signature or signatures_in(signature))
        return None if is_mixed and is_foreign else block

    kept = _with_list(message, "content", own)
    return None if kept.get("content") == [] != message["content"] else kept


def _unsealed_only(message: Json) -> Json:
    """Chat's own reasoning has no signature, so only what has one is known to be another model's."""
    is_foreign = signatures_in(message.get("reasoning_signature"))
    return {name: value for name, value in message.items() if not (is_foreign and name.startswith("reasoning"))}


def _resigned(content: Json, is_mixed: bool) -> Json:
    first_call = next((part for part in objects_at(content, "parts") if "functionCall" in part), None)

    def resigned(part: Json) -> Json:
        signature = text_at(part, "thoughtSignature")
        for signed in unpack_signature("gemini", read_signature(signature)[1]):
            return part | signed
        is_foreign = is_ours(signature) or (part is first_call and not signature)
        return part | {"thoughtSignature": UNSIGNED} if is_mixed and is_foreign else part

    return _with_list(content, "parts", resigned)
