"""The actor that holds the rate limiter. It is not async, so each ingress's calls run in the order they were made."""

import time

from gateway.access.rate_limits import Allowance, RateLimiter, Refusal


class RateLimiterActor:
    def __init__(self) -> None:
        self._limiter = RateLimiter()

    def admit(self, ingress: str, ticket: int, allowance: Allowance, estimated_tokens: int) -> Refusal | None:
        return self._limiter.admit(ingress, ticket, allowance, estimated_tokens, time.monotonic())

    def settle(self, ingress: str, ticket: int, tokens: int) -> None:
        self._limiter.settle(ingress, ticket, tokens, time.monotonic())

    def report(self, ingress: str, held: dict[int, Allowance | None]) -> None:
        self._limiter.report(ingress, held, time.monotonic())

    def open_requests(self) -> int:
        return self._limiter.open_requests()
