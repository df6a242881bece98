"""Prompts that every replica died on. SDKs retry by themselves, which would take down as many replicas again."""

import time

from cachetools import TTLCache

from gateway.errors import GatewayError

_REFUSED_S = 120
_MAX_SUSPECTS = 10_000


class Suspects:
    def __init__(self) -> None:
        self._until: TTLCache[int, float] = TTLCache(_MAX_SUSPECTS, _REFUSED_S)

    def add(self, prompts: list[list[int]]) -> None:
        self._until[_key(prompts)] = time.monotonic() + _REFUSED_S

    def refusal(self, prompts: list[list[int]]) -> GatewayError | None:
        if not self._until or (until := self._until.get(_key(prompts))) is None:
            return None
        message = "Several replicas have just died while running this prompt, so it is refused for a while."
        return GatewayError(message, 503, "suspect_request", retry_after_s=int(until - time.monotonic()) + 1)


def _key(prompts: list[list[int]]) -> int:
    return hash(tuple(map(tuple, prompts)))
