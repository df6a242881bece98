"""The adapter's streams of relayed models, between an upstream's bytes and the ingress."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from deployments.adapter.outbox import Outbox
from deployments.adapter.stream_output import StreamOutput
from deployments.link.messages import Abort, CallEnded, Open, Progress, StreamStats
from deployments.util.log import logger
from gateway.errors import GatewayError, internal
from gateway.relay.reply import RelayedReply

LINGER_S = 1.0


@dataclass(slots=True)
class _Relay:
    id: int
    reply: RelayedReply
    output: StreamOutput
    # The terminal event waits here for `[DONE]` or the end, since the ingress must store a response ahead of it.
    tail: list[bytes] = field(default_factory=list)
    linger: asyncio.TimerHandle | None = None
    first_token_at: float | None = None


class RelayedStreams:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, _Relay] = {}

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, stream: int) -> bool:
        return stream in self._open

    def progress(self) -> dict[int, Progress]:
        """An event stands for a token."""
        return {id: Progress(each.reply.meter.events, each.first_token_at) for id, each in self._open.items()}

    def take_command(self, command: Open | CallEnded | Abort) -> None:
        if isinstance(command, Open):
            if command.relay:
                output = StreamOutput(command, reply := RelayedReply(command.relay), self._outbox)
                self._open[command.stream] = _Relay(command.stream, reply, output)
                for data in output.replaying(command.replay) if command.replay else ():
                    self.feed([(command.stream, data)])
            return
        relay, cause = self._open[command.stream], command.fault.error() if command.fault else None
        if isinstance(command, CallEnded):
            self._finish(relay, cause)
        elif cause:
            relay.reply.fail(cause)
            self._end(relay)
        else:
            self._forget(relay)

    def feed(self, pieces: list[tuple[int, bytes]]) -> None:
        now = self._loop.time()
        for stream, data in pieces:
            if relay := self._open.get(stream):
                relay.output.inputs += 1
                self._run(relay, relay.reply.push, data, now)

    def _finish(self, relay: _Relay, cause: GatewayError | None = None) -> None:
        self._run(relay, relay.reply.finish, cause, self._loop.time())

    def _run(self, relay: _Relay, step: Callable[..., bytes], given: object, now: float) -> None:
        try:
            data = step(given)
        except Exception:
            logger.exception("A relayed stream failed in the stream adapter.")
            self._outbox.ended(relay.id, relay.reply.last_resort(internal()), internal())
            self._forget(relay)
            return
        if relay.first_token_at is None and relay.reply.has_output:
            relay.first_token_at = time.monotonic()
        if relay.reply.done:
            relay.tail.append(data)
            self._end(relay)
        elif relay.reply.is_over:
            relay.tail.append(data)
            relay.linger = relay.linger or self._loop.call_later(LINGER_S, self._finish, relay)
        elif data:
            # To Codex, an upstream's comments are silence.
            relay.output.send(data, None if data.startswith(b":") and b"\ndata:" not in data else now)

    def _end(self, relay: _Relay) -> None:
        data, error = b"".join(relay.tail), relay.reply.error
        if error and data:
            relay.output.send(data, None)
        relay.output.end(relay.reply.failure if error else data, error)
        self._forget(relay)

    def _forget(self, relay: _Relay) -> None:
        del self._open[relay.id]
        meter = relay.reply.meter
        self._outbox.stats(
            StreamStats(
                relay.id, meter.usage, None, relay.first_token_at, 0, meter.repairs, meter.events, meter.is_estimate
            )
        )
        relay.output.close()
        if relay.linger:
            relay.linger.cancel()
