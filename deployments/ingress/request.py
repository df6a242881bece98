"""One request, from its arrival until it is accounted for."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

from deployments.cluster.destination import Destination
from deployments.ingress.activity import cause_of
from deployments.link.messages import StreamStats
from gateway.access.keys import Key
from gateway.config.live import LiveConfig
from gateway.errors import GatewayError, internal
from gateway.events import Usage
from gateway.protocols.common.protocol import Operation
from gateway.relay.endpoint import Incoming
from gateway.routing.pool import Backend

CLIENT_LEFT = 499
_OUTCOMES = {200: "ok", 401: "unauthorized", 429: "rate_limited", CLIENT_LEFT: "cancelled"}


@dataclass(slots=True, eq=False)
class RequestState:
    """It ends when its `with` block has ended and the stream adapter has reported on all its streams."""

    # Known on arrival
    id: str
    key: Key
    config: LiveConfig  # a later change does not reach a request that has begun
    traceparent: Mapping[str, str]
    on_end: Callable[["RequestState"], None]
    route: str = ""  # a pattern, never the client's own path
    operation: Operation | None = None  # if it runs a model
    began_at: float = field(default_factory=time.monotonic)

    # Set when its body is read
    incoming: Incoming = field(init=False, repr=False)
    is_small: bool = False  # so small that handing work on it to a thread costs more than the work
    asked: str | None = None  # the model's name, as the client wrote it

    # Set when its models are known
    has_fallbacks: bool = False
    is_split: bool = False  # its name is an alias with weights
    trace_context: Mapping[str, str] = field(default_factory=dict)  # the headers for an upstream
    span: Any = None  # if it was started early, for those
    tried_backends: set[Backend] = field(default_factory=set)
    model: str | None = None  # the last that was tried
    is_relayed: bool = False  # if that one is an upstream
    destination: Destination | None = None  # of the last call to a replica

    # Its outcome
    status: int = 200
    code: str | None = None
    cause: str | None = None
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
        # Serve keeps both this object and a cancellation for a while, and either would hold on to the prompt.
        if isinstance(error, asyncio.CancelledError):
            error.__traceback__ = None
        if hasattr(self, "incoming"):
            del self.incoming
        self.release()

    def fail(self, error: GatewayError) -> None:
        """Also after the headers have gone out with status 200."""
        self.status, self.code, self.cause = error.status, error.code, cause_of(error, self.is_relayed)

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.on_end(self)

    def add_usage(self, more: Usage) -> None:
        so_far = self.usage
        self.usage = Usage(
            so_far.prompt_tokens + more.prompt_tokens,
            so_far.cached_tokens + more.cached_tokens,
            so_far.output_tokens + more.output_tokens,
        )

    def add_stats(self, stats: StreamStats) -> None:
        if stats.usage:
            self.add_usage(stats.usage)
        self.started_at, self.first_token_at = stats.started_at, stats.first_token_at
        self.failovers += stats.failovers
        self.repairs += stats.repairs

    @property
    def outcome(self) -> str:
        if self.code in ("overloaded", "timeout"):
            return "overloaded"
        return _OUTCOMES.get(self.status) or ("error" if self.status >= 500 else "refused")

    def since_arrival(self, moment: float | None) -> float | None:
        return None if moment is None else moment - self.began_at
