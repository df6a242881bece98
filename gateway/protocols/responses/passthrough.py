"""A Responses request for an upstream of the same protocol."""

from gateway.conversation import Json, ReplyPlan
from gateway.errors import unsupported
from gateway.protocols.common.signed_reasoning import unpack_signature
from gateway.protocols.common.wire import WireModel
from gateway.protocols.responses.stored import is_own_item
from gateway.protocols.upstream.format import ReplyOptions, one_choice, with_model
from gateway.protocols.upstream.request import Target, with_each, with_output_limit
from gateway.sse.payloads import text_at


def write(request: Json, target: Target, has_fallbacks: bool) -> Json:
    return with_each(with_model(request, target), "input", lambda item: _own_item(item, has_fallbacks))


def limit_output(body: Json, target: Target) -> Json:
    return with_output_limit(body, target, "max_output_tokens")


class _Background(WireModel):
    background: bool = False


def plan_reply(plan: ReplyPlan, options: ReplyOptions, request: Json) -> ReplyPlan:
    if _Background.read(request).background:
        raise unsupported("background")
    return one_choice(plan, options, request)


def _own_item(item: Json, has_fallbacks: bool) -> Json | None:
    for signed in unpack_signature("responses", text_at(item, "encrypted_content")):
        return signed
    id = text_at(item, "id")
    if not is_own_item(id) or item.get("type") in (None, "item_reference"):
        return item
    if id.startswith("item_"):  # the store's, for an item that came with none
        return {name: value for name, value in item.items() if name not in ("id", "status")}
    if not has_fallbacks:
        return item
    return None if item["type"] == "reasoning" else {name: value for name, value in item.items() if name != "id"}
