"""A Messages request for an upstream of the same protocol."""

from gateway.conversation import Json
from gateway.protocols.common.signed_reasoning import signatures_in, unpack_signature
from gateway.protocols.upstream.format import with_model
from gateway.protocols.upstream.request import Target, with_each, with_output_limit
from gateway.sse.payloads import text_at


def write(request: Json, target: Target, has_fallbacks: bool) -> Json:
    return with_each(with_model(request, target), "messages", lambda message: _own_thinking(message, has_fallbacks))


def limit_output(body: Json, target: Target) -> Json:
    return with_output_limit(body, target, "max_tokens")


def _own_thinking(message: Json, has_fallbacks: bool) -> Json | None:
    def own(block: Json) -> Json | None:
        signature = text_at(block, "signature")
        for signed in unpack_signature("anthropic", signature):
            return signed
        is_foreign = block.get("type") == "thinking" and (not signature or signatures_in(signature))
        return None if has_fallbacks and is_foreign else block

    kept = with_each(message, "content", own)
    return None if kept.get("content") == [] != message["content"] else kept
