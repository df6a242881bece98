"""An attempt is one model's try at a request. It lasts until its reply ends or its client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from deployments.ingress.pipeline.attempt_result import AttemptResult
from deployments.ingress.pipeline.reply import Headers
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.streams.adapter_link import AdapterLink
from deployments.ingress.streams.buffer import BeforeEnd, StreamBuffer
from deployments.link.messages import Open, StreamStats
from deployments.util.tasks import spawn
from gateway.access.rate_limits import TokenDemand
from gateway.captures.drafts import Draft
from gateway.conversation import ReplyPlan, Sampling
from gateway.errors import GatewayError
from gateway.routing.pool import Backend


@dataclass(slots=True, kw_only=True)
class Attempt(ABC):
    """The fallback chain knows an attempt only by this interface. The attempt writes its `result`."""

    routed: RoutedRequest
    plan: ReplyPlan
    result: AttemptResult

    @abstractmethod
    def running(
        self, heartbeats: bool, quiet_s: float, has_fallback: bool
    ) -> AbstractAsyncContextManager[StreamBuffer]:
        """Start the model's work, and give the buffer of its reply. Leaving before that is whole aborts the work.

        `quiet_s` is how long the client has heard nothing already.
        """

    @property
    @abstractmethod
    def headers(self) -> Headers: ...

    def demand(self) -> TokenDemand | None:
        """Return the most tokens that it could use, or None if it generates nothing and so its body shows its size."""
        return None

    @property
    def tried_backends(self) -> frozenset[Backend]:
        return frozenset()

    @property
    def spare_backends(self) -> int:
        """Count the backends of its upstream that the request has not tried."""
        return 0

    @property
    def journal_inputs(self) -> Sequence[bytes]:
        """Return the tokens so far, in the form from which another ingress can go on."""
        return ()


@dataclass(slots=True, kw_only=True)
class StreamedAttempt(Attempt):
    """This is an attempt whose reply the stream adapter writes."""

    # After a whole reply, the call gets this long to return. Then Serve counts a success, and a connection is reused.
    _GRACE_S: ClassVar[float] = 2

    link: AdapterLink
    before_end: BeforeEnd | None
    draft: Draft | None = None  # of a capture
    _has_fallback: bool = field(default=False, init=False)
    _calling: asyncio.Task[None] | None = field(default=None, init=False)

    @asynccontextmanager
    async def running(self, heartbeats: bool, quiet_s: float, has_fallback: bool) -> AsyncIterator[StreamBuffer]:
        heartbeat_s = None
        if heartbeats:
            heartbeat_s = self.routed.config.heartbeat_s
        buffer = StreamBuffer(self.before_end)
        stream = self.link.new_stream()
        self._open(Open(stream, "", self.plan, heartbeat_s, quiet_s, holds_opening=has_fallback), buffer)
        self.routed.request.draft = self.draft
        self.routed.request.hold()  # until the stream adapter has sent the stream's stats
        self.result.stream = stream
        self.result.choices = self.plan.choices
        self._has_fallback = has_fallback
        self._calling = spawn(self._call(stream))
        try:
            yield buffer
        finally:
            self.link.close(stream)
            self._ended(buffer.error)
            self._end_call(is_whole=buffer.has_ended and not buffer.error)

    def _end_call(self, is_whole: bool) -> None:
        call = self._calling
        if call is None or call.done():
            return
        if not is_whole:
            call.cancel()
            return
        timer = asyncio.get_running_loop().call_later(self._GRACE_S, call.cancel)
        call.add_done_callback(lambda _: timer.cancel())

    def _call_again(self, work: Coroutine[Any, Any, None]) -> None:
        if self._calling:
            self._calling.cancel()
        self._calling = spawn(work, detached=True)

    def _note_stats(self, stats: StreamStats) -> None:
        if stats.usage:
            self.result.usage = stats.usage
        self.result.is_estimate = stats.is_estimate
        # An adapter that has taken over from a lost one knows only when it did that.
        if self.result.first_token_at is None:
            self.result.started_at = stats.started_at
            self.result.first_token_at = stats.first_token_at
        self.result.failovers = stats.failovers
        self.result.repairs = stats.repairs

    @abstractmethod
    def _take_stats(self, stats: StreamStats) -> None:
        """Note the stream's stats, and then release the request."""

    @abstractmethod
    def _open(self, command: Open, buffer: StreamBuffer) -> None:
        """Complete the command, and send it to the stream adapter."""

    @abstractmethod
    async def _call(self, stream: int) -> None:
        """Call the model, and tell the stream adapter how the call has ended."""

    @abstractmethod
    def _ended(self, error: GatewayError | None) -> None:
        """Note what the reply's end says about the model."""


def demand_of(prompt_tokens: int, choices: int, sampling: Sampling, model_limit: int | None) -> TokenDemand:
    most = sampling.max_tokens
    if most and model_limit:
        most = min(most, model_limit)
    least = sampling.min_tokens
    if sampling.ignore_eos:
        least = most or model_limit or 0
    return TokenDemand(prompt_tokens, choices, least, most)
