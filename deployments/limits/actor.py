"""One actor holds the rate limiter. It is not async, so each ingress's calls run in the order they were made."""

import os
import threading
import time

import ray

from gateway.access.rate_limits import Allowance, LimitRefusal, RateLimiter, TokenDemand

_UNUSED_S = 300
_ALONE_S = 60  # longer than it takes to replace an ingress
_CHECK_PERIOD_S = 10


class RateLimiterActor:
    """No ingress owns this actor, so the counts outlive any one.

    It exits when all have been gone for a while, or when its own node has none left. Another ingress then starts one.
    """

    def __init__(self) -> None:
        self._limiter = RateLimiter()
        self._node = ""
        self._heard_at = time.monotonic()
        self._heard_neighbour_at = self._heard_at
        has_own_process = ray.is_initialized() and ray.get_runtime_context().get_actor_id()
        if has_own_process:
            self._node = ray.get_runtime_context().get_node_id()
            threading.Thread(target=self._exit_when_left, daemon=True).start()

    def admit(self, ingress: str, ticket: int, allowance: Allowance, estimated_tokens: int) -> LimitRefusal | None:
        return self._limiter.admit(ingress, ticket, allowance, estimated_tokens, time.monotonic())

    def reserve(self, ingress: str, ticket: int, demand: TokenDemand) -> LimitRefusal | None:
        return self._limiter.reserve(ingress, ticket, demand, time.monotonic())

    def withdraw(self, ingress: str, ticket: int) -> None:
        self._limiter.withdraw(ingress, ticket, time.monotonic())

    def settle(self, ingress: str, ticket: int, tokens: int, output_tokens: int) -> None:
        self._limiter.settle(ingress, ticket, tokens, time.monotonic(), output_tokens)

    def report(self, ingress: str, held: dict[int, Allowance | None]) -> str:
        """Take an ingress's report, and return this actor's node. An ingress's name starts with its own node."""
        now = time.monotonic()
        self._heard_at = now
        if ingress.startswith(self._node):
            self._heard_neighbour_at = now
        self._limiter.report(ingress, held, now)
        return self._node

    def open_requests(self) -> int:
        return self._limiter.open_requests()

    def _exit_when_left(self) -> None:
        while True:
            time.sleep(_CHECK_PERIOD_S)
            is_unused = time.monotonic() - self._heard_at > _UNUSED_S
            is_used_from_afar = self._heard_at - self._heard_neighbour_at > _ALONE_S
            if is_unused or is_used_from_afar:
                os._exit(0)
