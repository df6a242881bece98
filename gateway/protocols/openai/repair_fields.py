"""Gives single fields of a Chat chunk the values and types that OpenAI's schema has."""

from gateway.conversation import Json
from gateway.protocols.upstream.calls import unreadable_call
from gateway.protocols.upstream.errors import ended_badly
from gateway.sse.payloads import Payload, count_at, object_at, objects_at, text_at

SERVICE_TIERS = ("auto", "default", "flex", "scale", "priority", "fast")
_USUAL_TIERS = ("on_demand", "standard")
_FAILURES = ("error", "abort", "insufficient_system_resource", "network_error")
_REASONS = {
    **dict.fromkeys(["length", "model_length", "max_tokens", "model_context_window_exceeded"], "length"),
    **dict.fromkeys(["content_filter", "content_filtered", "refusal", "safety", "sensitive"], "content_filter"),
    **dict.fromkeys(["recitation", "prohibited_content", "guardrail_intervened"], "content_filter"),
    "function_call": "function_call",
}


def finish_reason(given: str) -> str:
    """Returns OpenAI's word for it, with `stop` also where there are calls. Raises for one that means a failure."""
    word = given.lower()
    if "malformed_function_call" in word:
        raise unreadable_call()
    if word in _FAILURES:
        raise ended_badly(given)
    return _REASONS.get(word.partition(":")[0], "stop")  # Gemini adds the filter's name after a colon


def repair_service_tier(payload: Payload, holder: Json, known: tuple[str, ...] = SERVICE_TIERS) -> None:
    tier = holder.get("service_tier")
    if tier is not None and tier not in known:
        payload.set(holder, "service_tier", "default" if tier in _USUAL_TIERS else None)


def repair_content(payload: Payload, delta: Json) -> None:
    """Mistral's content is a list of parts, with its reasoning among them."""
    parts = objects_at(delta, "content")
    payload.set(delta, "content", "".join(text_at(part, "text") for part in parts))
    thought = "".join(text_at(piece, "text") for part in parts for piece in objects_at(part, "thinking"))
    if thought:
        payload.set(delta, "reasoning_content", thought)
    others = [part for part in parts if part.get("type") not in ("text", "thinking")]
    if others:
        payload.set(delta, "content_parts", others)


def repair_usage(payload: Payload, usage: Json) -> None:
    details = object_at(usage, "prompt_tokens_details")
    if details.get("cached_tokens") is None:
        # Moonshot, DeepSeek and llama.cpp have places of their own for it.
        cached = count_at(usage, "cached_tokens") or count_at(usage, "prompt_cache_hit_tokens")
        cached = cached or count_at(object_at(payload.value, "timings"), "cache_n")
        payload.set(usage, "prompt_tokens_details", details | {"cached_tokens": cached or 0})
    output = count_at(usage, "completion_tokens") or count_at(usage, "output_tokens") or 0
    total = count_at(usage, "total_tokens") or 0
    prompt = count_at(usage, "prompt_tokens") or count_at(usage, "input_tokens") or max(total - output, 0)
    # xAI, and Gemini's Chat endpoint, count reasoning only in the total.
    counts = object_at(usage, "completion_tokens_details")
    left_out = total - prompt - output
    if left_out > 0 and (counts.get("reasoning_tokens") or left_out) == left_out:
        if "completion_tokens" in usage:
            payload.set(usage, "completion_tokens_details", counts | {"reasoning_tokens": left_out})
        output += left_out
    payload.set(usage, "prompt_tokens", prompt)
    payload.set(usage, "completion_tokens", output)
    payload.set(usage, "total_tokens", total or prompt + output)
