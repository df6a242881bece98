"""The most tokens that a prepared request could use, which its key must have room for."""

from contextlib import suppress

from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.generate import Generation
from deployments.ingress.pipeline.pool import Pooling
from deployments.ingress.pipeline.relay import Relaying
from gateway.access.rate_limits import Demand
from gateway.access.token_estimate import estimate_tokens
from gateway.conversation import RawPrompts, Sampling
from gateway.errors import GatewayError
from gateway.protocols import read_conversation


def demand_of(attempt: Attempt | Pooling) -> Demand | None:
    """None for a request that generates nothing, since its body already shows its size."""
    if isinstance(attempt, Generation):
        plan = attempt.plan
        return _demand(sum(plan.prompt_lengths), plan.choices, attempt.job.sampling, plan.window)
    incoming = attempt.request.incoming
    if not isinstance(attempt, Relaying) or incoming.operation.task != "generate":
        return None
    prompt_tokens = estimate_tokens(attempt.outgoing.body)
    with suppress(GatewayError):  # an upstream may take what raygate's own reader does not
        asked = read_conversation(incoming.operation, dict(incoming.fields), refuses=False)
        prompts = len(asked.input.prompts) if isinstance(asked.input, RawPrompts) else 1
        return _demand(prompt_tokens, prompts * asked.n, asked.sampling, attempt.upstream.config.max_output_tokens)
    return Demand(prompt_tokens, 1, 0, None)


def _demand(prompt_tokens: int, choices: int, sampling: Sampling, cap: int | None) -> Demand:
    most = sampling.max_tokens and min(sampling.max_tokens, cap or sampling.max_tokens)
    least = (most or cap or 0) if sampling.ignore_eos else sampling.min_tokens
    return Demand(prompt_tokens, choices, least, most)
