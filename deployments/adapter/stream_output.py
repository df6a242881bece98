"""One stream's way out of the adapter: its bytes, and heartbeats while it has none."""

import asyncio
from typing import Protocol

from deployments.adapter.outbox import Outbox
from deployments.link.messages import Open
from gateway.errors import GatewayError
from gateway.protocols import operation_named

HEADER_WAIT_S = 10.0


class Source(Protocol):
    @property
    def has_output(self) -> bool: ...

    def heartbeat(self) -> bytes: ...


class StreamOutput:
    def __init__(self, command: Open, source: Source, outbox: Outbox) -> None:
        self._stream = command.stream
        self._source = source
        self._outbox = outbox
        self._streams = command.plan.delivery.stream
        self._heartbeat_s = command.heartbeat_s
        self._beats_after_opening = operation_named(command.plan.operation).reply.opened_by is not None
        self._held = bytearray() if command.holds_opening else None
        self._loop = asyncio.get_running_loop()
        self._last_output_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        if self._streams:
            wait = min(HEADER_WAIT_S, command.heartbeat_s or HEADER_WAIT_S) - command.quiet_s
            self._timer = self._loop.call_later(wait, self._beat, 0.0)

    def send(self, data: bytes, now: float | None) -> None:
        """Without `now`, the bytes do not count as a sign of life."""
        if self._held is not None:
            self._held += data
            if not self._source.has_output:
                return
            data, self._held = bytes(self._held), None
        self._last_output_at = now or self._last_output_at
        self._outbox.output(self._stream, data)

    def end(self, data: bytes, error: GatewayError | None) -> None:
        had_output = self._streams and self._source.has_output
        self._outbox.ended(self._stream, bytes(self._held or b"") + data, error, had_output)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _beat(self, output_seen_at: float) -> None:
        """With heartbeats off, this runs once, and its empty output releases the headers."""
        quiet_since = self._last_output_at
        if quiet_since == output_seen_at:
            self._outbox.output(self._stream, self._heartbeat() if self._heartbeat_s else b"")
            quiet_since = self._loop.time()
        if self._heartbeat_s:
            self._timer = self._loop.call_at(quiet_since + self._heartbeat_s, self._beat, self._last_output_at)

    def _heartbeat(self) -> bytes:
        opening = b""
        if self._held and self._beats_after_opening:
            opening, self._held = bytes(self._held), bytearray()
        return opening + self._source.heartbeat()
