"""This module fits a request to what a loaded model can take."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct, structs

from gateway.conversation import Conversation, Prompt, Sampling
from gateway.errors import GatewayError, invalid, too_complex

MAX_ALLOWED_TOKEN_IDS = 1024  # vLLM's sampler has a buffer of this size, and more would end the engine.
_MAX_TOKENS_OF_CHOICES = 1 << 22
_MAX_RETURNED_TOKEN_IDS = 1 << 20
_MAX_ECHOED_CHARACTERS = 1 << 23
_MAX_ECHOED_LOGPROBS = 1 << 18
_UNCHECKED = 1 << 31


class ModelFacts(Struct, frozen=True):
    """A replica tells the ingress these facts, which only a running engine knows for certain."""

    window: int
    vocab_size: int
    slots: int
    sampling_defaults: dict[str, Any] = {}
    max_images: int = 0  # in one prompt
    lowercases: bool = False  # its input, as a sentence-transformers config may ask
    max_logprobs: int = 20
    labels: list[str] = []  # of a classifier
    vllm_warning: str | None = None  # what is off on the replica's release, which need not be the ingress's
    cache_block: int = 0  # in tokens, or 0 with no prefix cache

    @classmethod
    def before_start(cls, window: int, slots: int) -> "ModelFacts":
        """Return the facts of a model that is not loaded. All but its window are left for its replica to check."""
        return cls(window, vocab_size=_UNCHECKED, slots=slots, max_images=_UNCHECKED, max_logprobs=_UNCHECKED)


def check_token_ids(token_ids: Collection[int], vocab_size: int, param: str) -> None:
    if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
        raise invalid(param, f"token ids of this model run from 0 to {vocab_size - 1}")


def beyond_vocabulary(param: str, token_id: int) -> GatewayError:
    return invalid(param, f"it has the token {token_id}, which the tokenizer knows and the model does not")


def too_long(window: int, length: str, param: str) -> GatewayError:
    # Coding agents match the first sentence to know that they must compact.
    message = (
        f"This model's maximum context length is {window} tokens. "
        f"The prompt has {length} tokens, which leaves no room for a reply."
    )
    return GatewayError(message, 400, "context_length_exceeded", param)


def text_only(param: str) -> GatewayError:
    message = f"This model accepts only text, and '{param}' is an image."
    return GatewayError(message, 400, "unsupported_parameter", param)


def check_image_count(count: int, facts: ModelFacts, param: str) -> None:
    if count and not facts.max_images:
        raise text_only(param)
    if count > facts.max_images:
        raise invalid(param, f"the request has {count} images, and this model takes {facts.max_images}")


def check_fit(prompts: list[list[int]], sampling: Sampling, facts: ModelFacts, param: str) -> None:
    """Raise GatewayError if the model cannot take these prompts or settings. `param` names the request's input."""
    for token_ids in prompts:
        if not token_ids:
            raise invalid(param, "a prompt needs at least one token")
        if len(token_ids) >= facts.window:
            raise too_long(facts.window, str(len(token_ids)), param)
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
        check_token_ids(getattr(sampling, name) or (), facts.vocab_size, name)
    if len(sampling.allowed_token_ids or ()) > MAX_ALLOWED_TOKEN_IDS:
        raise invalid("allowed_token_ids", f"it may have up to {MAX_ALLOWED_TOKEN_IDS} entries")
    check_logprobs(sampling, facts, param)


def logprobs_param(input_param: str) -> str:
    """Return the field that counts a reply's alternatives, in the protocol whose input has that name."""
    return "logprobs" if input_param == "prompt" else "top_logprobs"


def check_logprobs(sampling: Sampling, facts: ModelFacts, input_param: str) -> None:
    own_param = logprobs_param(input_param)
    for param, count in [(own_param, sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)]:
        if count == -1:  # it asks for all tokens
            count = facts.vocab_size
        if (count or 0) > facts.max_logprobs:
            raise invalid(param, f"it may be from 0 to {facts.max_logprobs}, which is the engine's `max_logprobs`")


def check_products(prompts: list[Prompt], conversation: Conversation, vocab_size: int) -> None:
    """Refuse a request whose sizes are too large when they are multiplied.

    Each choice has a copy of its prompt in the engine, and with `echo` in the reply.
    """
    n = conversation.n
    tokens = n * sum(len(prompt.token_ids) for prompt in prompts)
    _check_product("The prompts' tokens × n", tokens, _MAX_TOKENS_OF_CHOICES)

    if conversation.delivery.echo:
        characters = n * sum(len(prompt.text) for prompt in prompts)
        _check_product("With echo, the prompts' characters × n", characters, _MAX_ECHOED_CHARACTERS)
    if conversation.delivery.details.token_ids:
        _check_product("With return_token_ids, the prompts' tokens × n", tokens, _MAX_RETURNED_TOKEN_IDS)

    allowed_ids = n * len(prompts) * len(conversation.sampling.allowed_token_ids or ())
    _check_product("The choices × allowed_token_ids", allowed_ids, _MAX_TOKENS_OF_CHOICES)

    alternatives = conversation.sampling.prompt_logprobs
    if alternatives is not None:
        logprobs_per_token = vocab_size if alternatives == -1 else alternatives + 1
        what = "For their logprobs, the prompts' tokens × n × (logprobs + 1)"
        _check_product(what, tokens * logprobs_per_token, _MAX_ECHOED_LOGPROBS)


def _check_product(what: str, product: int, limit: int) -> None:
    if product > limit:
        raise too_complex(f"{what} is {product}, and may be at most {limit}. Send several smaller requests.")


def settle_sampling(sampling: Sampling, prompt_length: int, facts: ModelFacts, sample: int = 0) -> dict[str, Any]:
    """Return the request's settings over the model's defaults, with the output limit cut to the room that is left."""
    given = {name: value for name, value in structs.asdict(sampling).items() if value is not None}
    settings = facts.sampling_defaults | given

    room = facts.window - prompt_length
    wanted_tokens = max(settings.get("max_tokens", room), sampling.min_tokens, 1)
    settings["max_tokens"] = min(wanted_tokens, room)
    settings["min_tokens"] = min(sampling.min_tokens, room)

    if sampling.seed is not None:
        # With one seed, the `n` samples of a prompt would be the same text.
        settings["seed"] = _as_int64(sampling.seed + sample)
    return settings


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def resumed(settings: dict[str, Any], made: int) -> dict[str, Any]:
    """Return the settings for the rest of a reply that has `made` some tokens, so that its limits count them once."""
    if not made:
        return settings
    return settings | {
        "max_tokens": max(settings["max_tokens"] - made, 0),
        "min_tokens": max(settings["min_tokens"] - made, 0),
        "prompt_logprobs": None,
    }
