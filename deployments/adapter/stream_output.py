"""One stream's way out of the adapter: its bytes, and heartbeats while it has none."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from deployments.adapter.outbox import Outbox
from deployments.link.messages import Open, Replay
from gateway.errors import GatewayError
from gateway.protocols import operation_named

HEADER_WAIT_S = 10.0
_PAUSE_S = 0.1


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
        self._to_skip = command.replay.sent_bytes if command.replay else 0
        self.inputs = 0  # that the source has taken
        self.is_paused = False  # another thread has the source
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
        self._output(data)

    def replaying(self, replay: Replay) -> Iterator[bytes]:
        """Gives each input to be taken again. It repeats the heartbeats between them, since some number events."""
        beats = Counter(replay.beats)
        for place in range(len(replay.inputs) + 1):
            for _ in range(beats[place]):
                self._output(self._heartbeat())
            yield from replay.inputs[place : place + 1]

    def end(self, data: bytes, error: GatewayError | None) -> None:
        had_output = self._streams and self._source.has_output
        self._outbox.ended(self._stream, self._unsent(bytes(self._held or b"") + data), error, had_output)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _beat(self, output_seen_at: float) -> None:
        """With heartbeats off, this runs once, and its empty output releases the headers."""
        if self.is_paused:
            self._timer = self._loop.call_later(_PAUSE_S, self._beat, output_seen_at)
            return
        quiet_since = self._last_output_at
        if quiet_since == output_seen_at:
            if self._heartbeat_s:
                self._outbox.beat(self._stream, self.inputs)
            self._output(self._heartbeat() if self._heartbeat_s else b"")
            quiet_since = self._loop.time()
        if self._heartbeat_s:
            self._timer = self._loop.call_at(quiet_since + self._heartbeat_s, self._beat, self._last_output_at)

    def _output(self, data: bytes) -> None:
        if not self._to_skip or (data := self._unsent(data)):
            self._outbox.output(self._stream, data)

    def _unsent(self, data: bytes) -> bytes:
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        return data[skipped:]

    def _heartbeat(self) -> bytes:
        opening = b""
        if self._held and self._beats_after_opening:
            opening, self._held = bytes(self._held), bytearray()
        return opening + self._source.heartbeat()
