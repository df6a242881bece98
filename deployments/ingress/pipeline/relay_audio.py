"""A `RelayingAudio` is an attempt on an upstream's audio route. Its bytes go straight to the client."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO

from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.catalog.upstream_http import BrokenCall, Receiver
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.pipeline.reply import Headers
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.rate_limits import TokenDemand
from gateway.errors import Blame, GatewayError, internal
from gateway.events import Usage
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.audio import AudioReply
from gateway.relay.endpoint import Outgoing
from gateway.routing.pool import Backend
from gateway.routing.prefix_hashes import NO_PREFIX
from gateway.speech.transcript import usage_of
from gateway.sse.framing import too_large

_SLOW_CLIENT_PAUSE_S = 0.05

# This returns the length of the sound that an upstream has made, or None if it cannot be measured.
Measure = Callable[[IO[bytes]], Awaitable[float | None]]


@dataclass(slots=True, kw_only=True)
class RelayingAudio(Attempt):
    upstream: Upstream
    outgoing: Outgoing
    relay: RelayPlan
    tried_before: frozenset[Backend]
    seconds: float  # of its audio, as far as that is known ahead
    is_guess: bool
    measure: Measure | None  # for a route whose reply is sound

    _backend: Backend | None = field(default=None, init=False)
    _received_headers: Headers = field(default_factory=list, init=False)
    _content_type: str = field(default="application/octet-stream", init=False)
    _has_output: bool = field(default=False, init=False)

    @property
    def headers(self) -> Headers:
        headers = self.outgoing.changes.headers + self.relay.redactor.headers(self._received_headers)
        return [*headers, ("content-type", self._content_type)]

    @property
    def tried_backends(self) -> frozenset[Backend]:
        if self._backend is None:
            return self.tried_before
        return self.tried_before | {self._backend}

    @property
    def spare_backends(self) -> int:
        return len(set(self.upstream.pool.backends) - self.tried_backends)

    def demand(self) -> TokenDemand:
        return TokenDemand(usage_of(self.seconds).prompt_tokens, 0, 0, 0)

    @asynccontextmanager
    async def running(self, heartbeats: bool, quiet_s: float, has_fallback: bool) -> AsyncIterator[StreamBuffer]:
        buffer = StreamBuffer()
        backend = self.upstream.pool.take(NO_PREFIX, self.tried_before)
        self._backend = backend
        self.result.backend = backend.address
        # The upstream bills a call whose client has left, so this stands until the call's end says otherwise.
        self.result.usage = usage_of(self.seconds)
        self.result.is_estimate = True
        work = spawn(self._answer(backend, buffer))
        try:
            yield buffer
        finally:
            work.cancel()
            self.upstream.pool.release(backend)

    async def _answer(self, backend: Backend, buffer: StreamBuffer) -> None:
        called_at = time.time()
        try:
            last_bytes = await self._call(backend, buffer)
        except GatewayError as error:
            self._fail(backend, buffer, error)
        except Exception as error:
            # Only the kind is logged: the client library's messages quote the URL, which may hold a key.
            logger.error("A call to upstream '%s' raised %s.", self.upstream.name, type(error).__name__)
            self._fail(backend, buffer, internal())
        else:
            self.upstream.pool.succeeded(backend, called_at)
            buffer.end(last_bytes, None)

    async def _call(self, backend: Backend, buffer: StreamBuffer) -> bytes:
        reply = AudioReply(self.relay)
        with TemporaryFile() as received:

            async def take_bytes(data: bytes) -> None:
                if received.tell() + len(data) > self.routed.config.limits.file_bytes:
                    raise too_large("a reply", self.routed.config.limits.file_bytes)
                await asyncio.to_thread(received.write, data)
                if self._has_events and self.plan.delivery.stream:
                    await self._send(buffer, reply.events(data))
                elif self._is_sound:
                    await self._send(buffer, data)

            receiver = Receiver(self._take_headers, take_bytes)
            await self.upstream.call(backend, self.outgoing, self.routed.trace_context, receiver)
            return await self._finish(reply, received)

    async def _finish(self, reply: AudioReply, received: IO[bytes]) -> bytes:
        """Return the reply's last bytes, and settle its usage."""
        last_bytes = b""
        measured_s = None
        size = received.tell()
        received.flush()
        received.seek(0)
        if self._has_events and self.plan.delivery.stream:
            last_bytes = reply.end_of_events()
        elif self.measure and self._is_sound:
            measured_s = await self.measure(received)
        elif size > self.relay.max_bytes:
            raise too_large("a reply", self.relay.max_bytes)
        else:
            last_bytes = await asyncio.to_thread(lambda: reply.body(received.read()))

        known_s = reply.reported_s or measured_s
        self.result.usage = reply.usage(known_s or self.seconds)
        self.result.is_estimate = self.is_guess and not known_s
        return last_bytes

    @property
    def _has_events(self) -> bool:
        return self._content_type.lower().startswith("text/event-stream")

    @property
    def _is_sound(self) -> bool:
        return self.measure is not None and "json" not in self._content_type.lower()

    def _take_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        self._received_headers = list(headers)
        self.result.accept(self._received_headers)
        for name, value in self._received_headers:
            if name.lower() == "content-type" and value.isascii() and value.isprintable():
                self._content_type = value

    async def _send(self, buffer: StreamBuffer, data: bytes) -> None:
        if not data:
            return
        self._has_output = True
        self.result.first_token_at = self.result.first_token_at or time.monotonic()
        buffer.put(data, time.monotonic())
        buffer.pass_on()
        while buffer.backlog_bytes > self.routed.config.stream_buffer_bytes:  # noqa: ASYNC110 - only a slow client waits
            await asyncio.sleep(_SLOW_CLIENT_PAUSE_S)

    def _fail(self, backend: Backend, buffer: StreamBuffer, error: GatewayError) -> None:
        if not (self._has_output or isinstance(error, BrokenCall)):  # it has only refused
            self.result.usage = Usage(0, 0, 0)
            self.result.is_estimate = False
        if error.blame is Blame.MODEL:
            self.upstream.failed(backend, error)
        error = self.relay.redactor.error(error, keeps_own_fields=True)
        failure = b""
        if self._has_events:
            failure = self.routed.operation.reply.failure_event(error, self.plan, b"")
        buffer.end(failure, error, had_output=self._has_output)
