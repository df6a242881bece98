"""Each attempt is fitted into its budgets: it reserves what it may use, and its output limit is lowered."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from msgspec import structs

from deployments.ingress.pipeline.route import RoutedRequest
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.keys import Key
from gateway.errors import NO_QUOTA, GatewayError
from gateway.preprocess.limits import ModelFacts
from gateway.preprocess.prepare import EngineRequest
from gateway.protocols import operation_named
from gateway.protocols.common.json_slices import load_in_slices
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.endpoint import Outgoing
from gateway.relay.formats import relay_format
from gateway.relay.prompt_bound import most_prompt_tokens
from gateway.speech.transcript import usage_of
from gateway.usage.accounts import UNLIMITED_OUTPUT
from gateway.usage.claims import GENERATED_IMAGE, Claim
from gateway.usage.prices import Price

_PROVIDERS_PROMPT = 512  # the tokens that a provider's own template and instructions for tools add
_IMAGE_IN_PROMPT = 16_384  # at most, on a local model whose window is not known yet
_IMAGES_TO_EDIT = 100_000
_LONGEST_KNOWN_REPLY = 128_000  # the highest output limit in the table of providers

Written = tuple[Outgoing, RelayPlan]


async def reserve(routed: RoutedRequest, model: str, claim: Claim) -> int:
    """Reserve from the key's budget, and return the output limit that it allows."""
    request = routed.request
    price = routed.config.price_of(model)
    _check_has_price(routed.key, model, price, claim)
    with request.limits_wait:
        return await request.bill.reserve(claim, price, request.spent, routed.caller.is_batch)


def _check_has_price(key: Key, model: str, price: Price | None, claim: Claim) -> None:
    """Refuse what a cost budget could not count. The config may have got such a model after a stored key was made."""
    if not any(holder.budget and holder.budget.cost is not None for holder in key.holders):
        return
    if price and claim.audio_s is not None and "audio_minute" in price.model_fields_set:
        return
    needed = {"input"}
    if claim.choices:
        needed.add("output")
    if price is None or not needed <= price.model_fields_set:
        message = f"The {key.label} has a budget in cost, and the config's `prices` lack a whole price for '{model}'."
        raise GatewayError(message, 403, "permission_denied")


async def reserve_input(routed: RoutedRequest, model: str, lengths: list[int]) -> None:
    """Reserve for a request that generates nothing."""
    if routed.key.has_budget:
        await reserve(routed, model, Claim(sum(lengths), sum(lengths) - max(lengths)))


async def reserve_audio(routed: RoutedRequest, model: str, seconds: float) -> None:
    """Reserve for audio. Unlike a single prompt it must fit whole, since one recording may cost hours."""
    if routed.key.has_budget:
        tokens = usage_of(seconds).prompt_tokens
        await reserve(routed, model, Claim(tokens, other_prompts=tokens, audio_s=seconds))


async def local(routed: RoutedRequest, model: str, prepared: EngineRequest, facts: ModelFacts | None) -> EngineRequest:
    """Reserve for a local model, and return the request with the output limit that its budget allows."""
    sampling = prepared.conversation.sampling
    claim = _local_claim(prepared, facts)
    if routed.continuation.journal_inputs:
        limit = await _limit_for_rest(routed, model, claim)
    else:
        limit = await reserve(routed, model, claim)
    if limit >= claim.most:
        return prepared
    lowered = structs.replace(sampling, max_tokens=limit, min_tokens=min(sampling.min_tokens, limit))
    return replace(prepared, conversation=structs.replace(prepared.conversation, sampling=lowered))


async def _limit_for_rest(routed: RoutedRequest, model: str, claim: Claim) -> int:
    """Reserve for a reply that has begun, which is never refused. With nothing left, it ends where it is."""
    billed = routed.caller.billed_before
    rest = claim._replace(least=0, most=max(claim.most - billed.output_tokens, 0))
    if billed.prompt_tokens:
        rest = rest._replace(prompt=0)
    try:
        limit = await reserve(routed, model, rest)
    except GatewayError as error:
        if error.code != NO_QUOTA:
            raise
        limit = 0
    return max(billed.output_tokens + limit, 1)


def _local_claim(prepared: EngineRequest, facts: ModelFacts | None) -> Claim:
    sampling = prepared.conversation.sampling
    lengths = [len(prompt.token_ids) for prompt in prepared.prompts]
    window = UNLIMITED_OUTPUT
    if facts:
        window = facts.window

    limit = sampling.max_tokens
    if limit is None and facts:
        limit = facts.sampling_defaults.get("max_tokens")
    most = window - min(lengths)
    if limit is not None:
        most = min(max(limit, sampling.min_tokens, 1), most)

    prompt = sum(lengths)
    images = prepared.prompts[0].images
    if images:  # only the engine knows how many tokens each one becomes
        prompt = min(prompt + len(images) * _IMAGE_IN_PROMPT, window)
    choices = len(lengths) * prepared.conversation.n
    return Claim(prompt, sum(lengths) - max(lengths), choices, 1, most, has_limit=limit is not None)


async def relayed(
    routed: RoutedRequest, model: str, written: Written, write_with: Callable[[int], Awaitable[Written]]
) -> int | None:
    """Reserve for an upstream, and return the output limit that the budget sets, if it sets one."""
    outgoing, plan = written
    claim = await compute(len(outgoing.body) <= INLINE_BODY_BYTES, lambda: _relayed_claim(outgoing, plan))
    if operation_named(plan.operation).task != "generate":
        await reserve(routed, model, claim)
        return None
    while True:
        limit = await reserve(routed, model, claim)
        if limit >= _or_unlimited(outgoing.output.limit):
            return None
        lowered, _ = await write_with(limit)
        sent = lowered.output.limit
        if sent is None:  # the operator's patch removes it
            sent = _LONGEST_KNOWN_REPLY
        if sent <= limit or claim.least >= sent:
            return limit
        # A provider's rule or the operator's patch has raised it again, so that is the smallest that can be had.
        claim = claim._replace(least=sent, most=sent, has_limit=True)


def _relayed_claim(outgoing: Outgoing, plan: RelayPlan) -> Claim:
    output = outgoing.output
    operation = operation_named(plan.operation)
    task = operation.task
    if operation.makes_images:  # whose size no limit changes, and whose body may be a form
        prompt = min(len(outgoing.body), _IMAGES_TO_EDIT) + _PROVIDERS_PROMPT
        return Claim(prompt, 0, output.choices, GENERATED_IMAGE, GENERATED_IMAGE)

    prompt = most_prompt_tokens(load_in_slices(outgoing.body), len(outgoing.body)) + _PROVIDERS_PROMPT
    other_prompts = (plan.prompt_estimate or 0) * (output.prompts - 1) // output.prompts
    if task != "generate":
        return Claim(prompt, other_prompts)
    format = relay_format(plan.operation)
    limit = output.limit
    if limit is None:
        limit = format.default_output
    least = format.least_output
    choices = output.prompts * output.choices
    return Claim(prompt, other_prompts, choices, least, _or_unlimited(limit), has_limit=limit is not None)


def _or_unlimited(limit: int | None) -> int:
    if limit is None:
        return UNLIMITED_OUTPUT
    return min(limit, UNLIMITED_OUTPUT)
