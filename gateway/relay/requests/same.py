"""A request that stays in its protocol, with every field that we do not know."""

from typing import Any

from gateway.protocols.gemini.signatures import is_ours
from gateway.protocols.responses.stored import is_own_item
from gateway.protocols.seals import seals_in
from gateway.relay.payloads import Json, count_at, object_at, objects_at, text_at
from gateway.relay.requests.base import Target
from gateway.relay.requests.gemini import UNSIGNED

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")


def write(kind: str, request: Json, target: Target, is_mixed: bool) -> Json:
    """`is_mixed` says that other models also answer to the name, so the history may hold their reasoning."""
    body = _clamped(request, target.max_output_tokens)
    if kind == "gemini":
        body = {name: value for name, value in body.items() if name not in ("model", "stream", "alt")}
        for name in body.keys() & {"generationConfig", "generation_config"}:
            body[name] = _clamped(object_at(body, name), target.max_output_tokens)
        for name in body.keys() & {"generateContentRequest", "generate_content_request"}:
            body[name] = object_at(body, name) | {"model": f"models/{target.model}"}
        return _with_list(body, "contents", _resigned) if is_mixed else body
    body["model"] = target.model
    if kind == "responses":
        return _with_list(body, "input", lambda item: _own_item(item, is_mixed))
    return _with_list(body, "messages", _signed_only) if kind == "anthropic" and is_mixed else body


def _clamped(fields: Json, limit: int | None) -> Json:
    return fields | {name: limit for name in _LIMITS if limit and (count_at(fields, name) or 0) > limit}


def _with_list(body: Json, name: str, change: Any) -> Json:
    """`change` takes each object of the list, and returns its stand-in or None."""
    if not isinstance(body.get(name), list):
        return body
    changed = (change(each) if isinstance(each, dict) else each for each in body[name])
    return body | {name: [each for each in changed if each is not None]}


def _own_item(item: Json, is_mixed: bool) -> Json | None:
    id = text_at(item, "id")
    if not is_own_item(id) or item.get("type") in (None, "item_reference"):
        return item
    if id.startswith("item_"):  # the store's, for an item that came with none
        return {name: value for name, value in item.items() if name not in ("id", "status")}
    if not is_mixed:
        return item
    return None if item["type"] == "reasoning" else {name: value for name, value in item.items() if name != "id"}


def _signed_only(message: Json) -> Json | None:
    def signed(block: Json) -> Json | None:
        signature = text_at(block, "signature")
        return None if block.get("type") == "thinking" and (not signature or seals_in(signature)) else block

    kept = _with_list(message, "content", signed)
    return None if kept.get("content") == [] else kept


def _resigned(content: Json) -> Json:
    first_call = next((part for part in objects_at(content, "parts") if "functionCall" in part), None)

    def resigned(part: Json) -> Json:
        signature = text_at(part, "thoughtSignature")
        is_foreign = is_ours(signature) or (part is first_call and not signature)
        return part | {"thoughtSignature": UNSIGNED} if is_foreign else part

    return _with_list(content, "parts", resigned)
