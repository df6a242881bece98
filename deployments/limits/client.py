"""All ingress replicas ask one rate limiter actor about each request of a key that has limits."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from ray.exceptions import RayActorError

from deployments.cluster.actors import Actors
from deployments.limits.actor import RateLimiterActor
from deployments.util.log import logger
from deployments.util.remote import remote
from deployments.util.tasks import supervise
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.access.rate_limits import Allowance, LimitRefusal, TokenDemand
from gateway.access.token_estimate import estimate_tokens
from gateway.errors import Blame, GatewayError, unavailable
from gateway.events import Usage

Result = TypeVar("Result")

_REPORT_PERIOD_S = 1
_SILENT_S = 4
_FROZEN_S = 15
_LIMITER_WAIT_S = 30
_RETRY_PAUSE_S = 0.05


class LimitsClient:
    """This is one ingress's side of the rate limiter. It holds a numbered ticket for each open request."""

    def __init__(self, app_name: str, actors: Actors) -> None:
        self._actors = actors
        self._name = f"{app_name}-limiter"
        self._ingress = uuid.uuid4().hex
        self._ticket_numbers = itertools.count()
        self._tickets: dict[Caller, int] = {}
        self._held: dict[int, Allowance | None] = {}  # by ticket, and None until it is admitted
        self._limiter: Any = None
        self._reporting: asyncio.Task[None] | None = None
        self._answered_at = 0.0

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def problem(self) -> str | None:
        """Say for the status why requests of keys with limits cannot be counted, if they cannot."""
        silent_s = time.monotonic() - self._answered_at
        if self._reporting is None or silent_s < _SILENT_S:
            return None
        return f"it has not answered for {silent_s:.0f} s"

    def configure(self, keys: list[Key]) -> None:
        if self._reporting is None and any(key.is_limited for key in keys):
            self._answered_at = time.monotonic()
            self._reporting = supervise(self._report(), "the reporter to the rate limiter")

    def stop(self) -> None:
        if self._reporting:
            self._reporting.cancel()

    async def admit(self, caller: Caller, prompt: bytes) -> None:
        """Count a new request against its key's limits, or raise a 429."""
        key = caller.key
        if not key.is_limited:
            return
        estimated_tokens = estimate_tokens(prompt)
        allowance = Allowance(key.name, key.requests_per_minute, key.tokens_per_minute, key.concurrent_requests)
        ticket = next(self._ticket_numbers)
        self._tickets[caller] = ticket
        self._held[ticket] = None

        def admit(limiter: Any) -> Awaitable[LimitRefusal | None]:
            return remote(limiter, RateLimiterActor.admit)(self._ingress, ticket, allowance, estimated_tokens)

        refusal = await self._ask(admit)
        if refusal and refusal.setting == "concurrent_requests":
            # The client may have seen its last request end before the limiter has, through another ingress.
            await asyncio.sleep(_RETRY_PAUSE_S)
            refusal = await self._ask(admit)
        if refusal:
            raise self._refuse(caller, refusal)
        self._held[ticket] = allowance

    async def reserve(self, caller: Caller, demand: TokenDemand) -> None:
        """Set aside the tokens that an admitted request could use, or raise a 429."""
        ticket = self._tickets[caller]

        def reserve(limiter: Any) -> Awaitable[LimitRefusal | None]:
            return remote(limiter, RateLimiterActor.reserve)(self._ingress, ticket, demand)

        refusal = await self._ask(reserve)
        if refusal:
            raise self._refuse(caller, refusal)

    def settle(self, caller: Caller, usage: Usage) -> None:
        """Replace a request's estimate and reservation with what it has used."""
        ticket = self._tickets.pop(caller, None)
        if ticket is None:
            return
        self._held.pop(ticket, None)
        if self._limiter:
            total = usage.prompt_tokens + usage.output_tokens
            remote(self._limiter, RateLimiterActor.settle)(self._ingress, ticket, total, usage.output_tokens)

    def _refuse(self, caller: Caller, refusal: LimitRefusal) -> GatewayError:
        ticket = self._tickets.pop(caller)
        del self._held[ticket]
        limit = f"{refusal.limit} {refusal.setting.replace('_', ' ')}"
        if refusal.is_reserved:
            limit += ", counting the output limits of its running requests"
        message = (
            f"The key '{caller.key.name}' has reached its limit of {limit}. Please try again in {refusal.wait_s}s."
        )
        return GatewayError(message, 429, "rate_limit_exceeded", retry_after_s=refusal.wait_s)

    async def _report(self) -> None:
        """Keep telling the limiter which requests are open, so that a new one learns of them."""

        def report(limiter: Any) -> Awaitable[None]:
            return remote(limiter, RateLimiterActor.report)(self._ingress, self._held)

        while True:
            with suppress(GatewayError):
                await self._ask(report)
                self._answered_at = time.monotonic()
            await asyncio.sleep(_REPORT_PERIOD_S)

    async def _ask(self, call: Callable[[Any], Awaitable[Result]]) -> Result:
        """Make the call, and start another limiter if this one has died or frozen."""
        deadline = time.monotonic() + _LIMITER_WAIT_S
        while (left_s := deadline - time.monotonic()) > 0:
            try:
                if not self._limiter:
                    self._limiter = await asyncio.to_thread(self._actors.find_or_start, RateLimiterActor, self._name)
                limiter = self._limiter
                async with asyncio.timeout(min(left_s, _FROZEN_S)):
                    return await call(limiter)
            except TimeoutError:
                if left_s > _FROZEN_S and limiter is self._limiter:
                    logger.error("The rate limiter has not answered for %d s, so it is replaced.", _FROZEN_S)
                    self._actors.kill(limiter)
                    self._limiter = None
            except (RayActorError, ValueError):  # ValueError if it died just after Ray had found it
                self._limiter = None
                await asyncio.sleep(_RETRY_PAUSE_S)
        raise unavailable("The rate limiter does not answer.", "limits_unavailable", Blame.GATEWAY)
