"""This module words a failure for an operator, in logs, the store and the console. A cause never quotes a prompt."""

import re

from gateway.errors import GUARD_BLOCKED, UPSTREAM_CREDENTIALS, Blame, GatewayError

# The gateway wrote the messages of these errors. An upstream's own may quote the prompt.
_WORDED_HERE = (
    "upstream_unreachable",
    "upstream_timeout",
    "upstream_cut_off",
    "upstream_too_large",
    "upstream_malformed",
    "upstream_bad_finish",
    UPSTREAM_CREDENTIALS,
)
_REDIRECT = re.compile(r"The upstream answered \d{3}\. Check its base_url\.")
# Of an upstream's message, only such a phrase is repeated. The more telling ones come first.
_KNOWN_PHRASES = (
    *("CUDA out of memory", "HIP out of memory", "out of memory", "no space left on device", "KV cache"),
    *("illegal memory access", "device-side assert", "CUDA error", "NCCL error", "EngineDeadError", "EngineCore"),
    *("engine loop has died", "loading model", "failed to load model", "model is not loaded", "no healthy upstream"),
    *("prompt is too long", "maximum context length", "content filter", "content policy", "tool call"),
    *("overloaded", "at capacity", "rate limit", "too many requests", "quota", "timed out", "timeout"),
    *("connection refused", "connection reset", "bad gateway", "service unavailable", "internal server error"),
)


def cause_of(error: GatewayError, is_relayed: bool, accepted_as: str | None = None) -> str:
    """Describe an error. `accepted_as` is the content type of an upstream's reply, if that has had a good status."""
    if error.code == GUARD_BLOCKED:  # its reason may quote the prompt
        return "A guard has blocked the request."
    if is_relayed and error.blame is not Blame.GATEWAY:
        return _upstreams_cause(error, accepted_as)
    if error.blame is Blame.CALLER and error.status == 400:  # its message may quote a schema or a field
        return _refusal(error)
    return error.message[:512]


def _refusal(error: GatewayError) -> str:
    if error.code == "context_length_exceeded":
        return "The prompt is too long for the model."
    if error.param:
        return f"The request's '{error.param[:128]}' was refused."
    return "The request was refused."


def _upstreams_cause(error: GatewayError, accepted_as: str | None) -> str:
    if accepted_as and accepted_as.lower().startswith("text/html"):
        return "The upstream answered with an HTML page. Check its base_url."
    if error.code in _WORDED_HERE or _REDIRECT.fullmatch(error.message):
        return error.message[:512]

    cause = f"The upstream failed with status {error.status}"
    if accepted_as is not None:
        cause = "The upstream took the request, and then its reply failed"
    if error.code == "model_not_found":
        return f"{cause}. Check its base_url and model."
    said = error.message.lower()
    for phrase in _KNOWN_PHRASES:
        if phrase.lower() in said:
            return f'{cause}, and spoke of "{phrase}".'
    return f"{cause}."
