"""A Gemini request for an upstream of the same protocol."""

from typing import Literal

from msgspec.structs import replace

from gateway.conversation import Delivery, Json, ReplyPlan
from gateway.protocols.common.signed_reasoning import unpack_signature
from gateway.protocols.common.wire import WireModel
from gateway.protocols.gemini.signatures import is_ours, read_signature
from gateway.protocols.gemini.upstream_request import UNSIGNED
from gateway.protocols.upstream.format import ReplyOptions
from gateway.protocols.upstream.request import Target, with_each, with_output_limit
from gateway.sse.payloads import object_at, objects_at, text_at


def write(request: Json, target: Target, has_fallbacks: bool) -> Json:
    body = {name: value for name, value in request.items() if name not in ("model", "stream", "alt")}
    for name in body.keys() & {"generateContentRequest", "generate_content_request"}:
        body[name] = object_at(body, name) | {"model": f"models/{target.model}"}
    return with_each(body, "contents", lambda content: _resigned(content, has_fallbacks))


def limit_output(body: Json, target: Target) -> Json:
    if target.max_output_tokens is None:
        return body
    name = "generation_config" if "generation_config" in body else "generationConfig"
    return body | {name: with_output_limit(object_at(body, name), target, "maxOutputTokens")}


class _Framing(WireModel):
    alt: Literal["sse", "json"] = "sse"


def plan_reply(plan: ReplyPlan, options: ReplyOptions, request: Json) -> ReplyPlan:
    as_json_array = _Framing.read(request).alt == "json" and options.stream
    return replace(plan, delivery=Delivery(options.stream, stream_usage=True, as_json_array=as_json_array))


def _resigned(content: Json, has_fallbacks: bool) -> Json:
    first_call = next((part for part in objects_at(content, "parts") if "functionCall" in part), None)

    def resigned(part: Json) -> Json:
        signature = text_at(part, "thoughtSignature")
        for signed in unpack_signature("gemini", read_signature(signature)[1]):
            return part | signed
        is_foreign = is_ours(signature) or (part is first_call and not signature)
        return part | {"thoughtSignature": UNSIGNED} if has_fallbacks and is_foreign else part

    return with_each(content, "parts", resigned)
