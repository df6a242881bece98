"""Keys' limits. All ingress replicas ask one ledger actor, twice for each request of a key that has any."""

import asyncio
import itertools
import time
import uuid
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments.ingress.request import RequestState
from deployments.limits.actor import RateLimiterActor
from deployments.util.tasks import spawn
from gateway.access.keys import Key
from gateway.access.rate_limits import Allowance, Refusal
from gateway.access.token_estimate import estimate_tokens
from gateway.errors import GatewayError, unavailable

_REPORT_PERIOD_S = 1
_LIMITER_WAIT_S = 30
_RETRY_PAUSE_S = 0.05


class LimitsClient:
    def __init__(self, app_name: str) -> None:
        self._name = f"{app_name}-ledger"
        self._ingress = uuid.uuid4().hex
        self._ticket_numbers = itertools.count()
        self._tickets: dict[RequestState, int] = {}
        self._held: dict[int, Allowance | None] = {}
        self._limiter: Any = None
        self._reporting: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._tickets)

    def configure(self, keys: list[Key]) -> None:
        if self._reporting is None and any(key.is_limited for key in keys):
            self._reporting = spawn(self._report(), detached=True)

    def stop(self) -> None:
        if self._reporting:
            self._reporting.cancel()

    async def admit(self, visit: RequestState, prompt: bytes) -> None:
        if not (key := visit.key).is_limited:
            return
        estimated_tokens = estimate_tokens(prompt)
        allowance = Allowance(key.name, key.requests_per_minute, key.tokens_per_minute, key.concurrent_requests)
        ticket = self._tickets[visit] = next(self._ticket_numbers)
        self._held[ticket] = None
        refusal: Refusal | None = await self._ask("admit", ticket, allowance, estimated_tokens)
        if refusal and refusal.setting == "concurrent_requests":
            # The client may have seen its last request end before the ledger has, through another ingress.
            await asyncio.sleep(_RETRY_PAUSE_S)
            refusal = await self._ask("admit", ticket, allowance, estimated_tokens)
        if refusal:
            del self._tickets[visit], self._held[ticket]
            message = (
                f"The key '{key.name}' has reached its limit of {refusal.limit} {refusal.setting.replace('_', ' ')}. "
                f"Please try again in {refusal.wait_s}s."
            )
            raise GatewayError(message, 429, "rate_limit_exceeded", retry_after_s=refusal.wait_s)
        self._held[ticket] = allowance

    def settle(self, visit: RequestState) -> None:
        if (ticket := self._tickets.pop(visit, None)) is not None:
            self._held.pop(ticket, None)
            if self._limiter:
                self._limiter.settle.remote(
                    self._ingress, ticket, visit.usage.prompt_tokens + visit.usage.output_tokens
                )

    async def _report(self) -> None:
        while True:
            with suppress(GatewayError):
                await self._ask("report", self._held)
            await asyncio.sleep(_REPORT_PERIOD_S)

    async def _ask(self, method: str, *arguments: Any) -> Any:
        deadline = time.monotonic() + _LIMITER_WAIT_S
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._limiter = self._limiter or await asyncio.to_thread(self._find_or_start)
                async with asyncio.timeout(left):
                    return await getattr(self._limiter, method).remote(self._ingress, *arguments)
            except TimeoutError:
                break
            except (RayActorError, ValueError):  # the second if it died between being found and being got
                self._limiter = None
                await asyncio.sleep(_RETRY_PAUSE_S)
        raise unavailable("The ledger of keys' limits does not answer.", "limits_unavailable")

    def _find_or_start(self) -> Any:
        """It ends with the ingress that started it, so nothing is left behind."""
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor_class: Any = ray.remote(RateLimiterActor)
        return actor_class.options(
            name=self._name, get_if_exists=True, num_cpus=0, scheduling_strategy=this_node
        ).remote()
