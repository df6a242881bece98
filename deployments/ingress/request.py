"""One request, from its arrival until all that it used is known."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from deployments.link.messages import StreamStats
from gateway.access.keys import Key
from gateway.errors import GatewayError, internal
from gateway.events import Usage

CLIENT_LEFT = 499


@dataclass(slots=True, eq=False)
class RequestState:
    """It ends when its `with` block has, and the adapter has tallied its streams."""

    id: str
    key: Key
    traceparent: dict[str, str]
    on_end: Callable[["Visit"], None]
    route: str = ""  # a pattern, never the client's own path
    kind: str | None = None  # if it runs a model
    asked: str | None = None
    model: str | None = None  # the last that was tried
    status: int = 200
    code: str | None = None
    began_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    first_token_at: float | None = None
    usage: Usage = field(default_factory=lambda: Usage(0, 0, 0))
    choices: int = 1
    is_estimate: bool = False
    failovers: int = 0
    fallbacks: int = 0
    repairs: int = 0
    _holds: int = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self.fail(error if isinstance(error, GatewayError) else internal())
        elif error and self.status == 200:
            self.status = CLIENT_LEFT
        if isinstance(error, asyncio.CancelledError):
            error.__traceback__ = None  # Serve keeps it in a cycle, and its frames hold the prompt
        self.release()

    def fail(self, error: GatewayError) -> None:
        """Also after the headers, whose status then was 200."""
        self.status, self.code = error.status, error.code

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.on_end(self)

    def use(self, more: Usage) -> None:
        so_far = self.usage
        self.usage = Usage(
            so_far.prompt_tokens + more.prompt_tokens,
            so_far.cached_tokens + more.cached_tokens,
            so_far.output_tokens + more.output_tokens,
        )

    def add(self, stats: StreamStats) -> None:
        if stats.usage:
            self.use(stats.usage)
        self.started_at, self.first_token_at = stats.started_at, stats.first_token_at
        self.failovers += stats.failovers
        self.repairs += stats.repairs

    @property
    def outcome(self) -> str:
        named = {200: "ok", 401: "unauthorized", 429: "rate_limited", CLIENT_LEFT: "cancelled"}
        if self.code in ("overloaded", "timeout"):
            return "overloaded"
        return named.get(self.status) or ("error" if self.status >= 500 else "refused")

    def since_arrival(self, moment: float | None) -> float | None:
        return None if moment is None else moment - self.began_at
