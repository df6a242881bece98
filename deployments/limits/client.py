"""All ingress replicas ask one rate limiter actor about each request of a key that has limits.

While an ingress cannot reach that actor, it counts its own requests against the same limits.
"""

import asyncio
import itertools
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress

from deployments.cluster.actors import Actors
from deployments.limits.actor import RateLimiterActor
from deployments.limits.shared import OutOfReach, SharedLimiter
from deployments.util.tasks import supervise
from gateway.access.caller import Caller
from gateway.access.keys import Holder, has_rate_limits
from gateway.access.rate_limits import Allowance, LimitRefusal, RateLimiter, TokenDemand
from gateway.access.token_estimate import estimate_tokens
from gateway.errors import GatewayError
from gateway.events import Usage

_RETRY_PAUSE_S = 0.05


class LimitsClient:
    """This is one ingress's side of the rate limiter. A request has a ticket for its key, and one for its team."""

    def __init__(self, app_name: str, actors: Actors) -> None:
        self._ingress = f"{actors.node_id()}/{uuid.uuid4().hex}"
        self._ticket_numbers = itertools.count()
        self._tickets: dict[Caller, dict[int, Holder]] = {}
        self._held: dict[int, Allowance | None] = {}  # by ticket, and None until it is admitted
        self._shared = SharedLimiter(f"{app_name}-limiter", actors, self._ingress, self._held)
        self._stand_in = RateLimiter()
        self._has_stood_in = False  # since the shared limiter last answered a request
        self._reporting: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def problem(self) -> str | None:
        return self._shared.problem

    def expect(self, holders: Iterable[Holder]) -> None:
        """Find or start the rate limiter, if any of these has limits."""
        if self._reporting is None and any(map(has_rate_limits, holders)):
            self._reporting = supervise(self._shared.keep_reporting(), "the reporter to the rate limiter")

    def stop(self) -> None:
        if self._reporting:
            self._reporting.cancel()

    async def admit(self, caller: Caller, prompt: bytes) -> None:
        """Count a new request against its key's limits and its team's, or raise a 429."""
        holders = list(filter(has_rate_limits, caller.key.holders))
        if not holders:
            return
        self.expect(holders)
        estimated_tokens = estimate_tokens(prompt)
        tickets = self._tickets.setdefault(caller, {})
        for holder in holders:
            allowance = Allowance(
                holder.id, holder.requests_per_minute, holder.tokens_per_minute, holder.concurrent_requests
            )
            ticket = next(self._ticket_numbers)
            tickets[ticket] = holder
            self._held[ticket] = None
            refusal = await self._admit(ticket, allowance, estimated_tokens)
            if refusal and refusal.setting == "concurrent_requests":
                # The client may have seen its last request end before the limiter has, through another ingress.
                await asyncio.sleep(_RETRY_PAUSE_S)
                refusal = await self._admit(ticket, allowance, estimated_tokens)
            if refusal:
                raise self._refuse(caller, ticket, refusal)
            self._held[ticket] = allowance

    async def reserve(self, caller: Caller, demand: TokenDemand) -> None:
        """Set aside the tokens that an admitted request could use, or raise a 429."""
        for ticket, holder in list(self._tickets[caller].items()):
            if not holder.tokens_per_minute:
                continue
            try:
                refusal = await self._shared.ask(RateLimiterActor.reserve, ticket, demand)
            except OutOfReach:
                refusal = self._standing_in().reserve(self._ingress, ticket, demand, time.monotonic())
            if refusal:
                raise self._refuse(caller, ticket, refusal)

    def settle(self, caller: Caller, usage: Usage) -> None:
        """Replace a request's estimate and reservation with what it has used."""
        total = usage.prompt_tokens + usage.output_tokens
        for ticket in self._tickets.pop(caller, ()):
            self._held.pop(ticket, None)
            self._shared.tell(RateLimiterActor.settle, ticket, total, usage.output_tokens)
            self._stand_in.settle(self._ingress, ticket, total, time.monotonic(), usage.output_tokens)

    async def _admit(self, ticket: int, allowance: Allowance, estimated_tokens: int) -> LimitRefusal | None:
        with suppress(OutOfReach):
            refusal = await self._shared.ask(RateLimiterActor.admit, ticket, allowance, estimated_tokens)
            self._has_stood_in = False
            return refusal
        return self._standing_in().admit(self._ingress, ticket, allowance, estimated_tokens, time.monotonic())

    def _standing_in(self) -> RateLimiter:
        """Return this ingress's own limiter, which knows of the requests that the shared one has admitted."""
        if not self._has_stood_in:
            self._has_stood_in = True
            self._stand_in.report(self._ingress, self._held, time.monotonic())
        return self._stand_in

    def _refuse(self, caller: Caller, refused: int, refusal: LimitRefusal) -> GatewayError:
        """Drop the request's tickets. What a team refuses costs the key nothing, and the other way round."""
        tickets = self._tickets.pop(caller)
        for ticket in tickets:
            del self._held[ticket]
            self._stand_in.withdraw(self._ingress, ticket, time.monotonic())
            if ticket != refused:
                self._shared.tell(RateLimiterActor.withdraw, ticket)

        limit = f"{refusal.limit} {refusal.setting.replace('_', ' ')}"
        if refusal.is_reserved:
            limit += ", counting the output limits of its running requests"
        holder = tickets[refused].label
        message = f"The {holder} has reached its limit of {limit}. Please try again in {refusal.wait_s}s."
        return GatewayError(message, 429, "rate_limit_exceeded", retry_after_s=refusal.wait_s)
