"""The ingress's side of its socket to one adapter."""

import itertools
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Protocol

from deployments.ingress.streams.buffer import StreamBuffer
from deployments.link.channel import Channel, Flusher
from deployments.link.messages import Abort, AdapterAddress, CallEnded, Fault, Feed, Open, Ready, Resume, StreamStats
from gateway.config.live import LiveConfig
from gateway.conversation import ReplyPlan
from gateway.errors import Blame, GatewayError, unavailable
from gateway.protocols import operation_named

_BULK_BYTES = 16 << 10  # an upstream that sends this much at once can outrun the adapter
_FRAME_TARGET_BYTES = 1 << 20
_LOST = unavailable("The stream adapter was lost.", "adapter_lost", Blame.GATEWAY)
_TOO_SLOW = GatewayError(
    "The client read the stream too slowly, so it was cut off.", 408, "slow_client", blame=Blame.GATEWAY
)


class StreamListener(Protocol):
    def on_first_token(self) -> None: ...

    def on_replica_lost(self, resume: Resume) -> None: ...


@dataclass(slots=True)
class _Route:
    buffer: StreamBuffer
    plan: ReplyPlan
    backlog_limit: int | None
    listener: StreamListener | None


class AdapterLink:
    def __init__(self, channel: Channel, address: AdapterAddress) -> None:
        self._channel = channel
        self.address = address
        self._stream_ids = itertools.count()
        self._routes: dict[int, _Route] = {}
        self._awaiting_stats: dict[int, Callable[[StreamStats], None]] = {}
        self._is_lost = False
        self._fed: list[tuple[int, bytes]] = []
        self._fed_bytes = 0
        self._flusher = Flusher(self._flush)

    def __len__(self) -> int:
        return len(self._routes.keys() | self._awaiting_stats.keys())

    def new_stream(self) -> int:
        """Open it before the next `await`, since the adapter expects streams in the order of their numbers."""
        return next(self._stream_ids)

    def open(
        self,
        command: Open,
        buffer: StreamBuffer,
        config: LiveConfig,
        take_stats: Callable[[StreamStats], None],
        listener: StreamListener | None = None,
    ) -> None:
        """`take_stats` is called once, however the stream ends."""
        if self._is_lost:
            raise copy(_LOST)
        self._channel.send(command)
        limit = config.stream_buffer_bytes if command.plan.delivery.stream else None
        self._routes[command.stream] = _Route(buffer, command.plan, limit, listener)
        self._awaiting_stats[command.stream] = take_stats

    async def feed(self, stream: int, data: bytes) -> None:
        """All that upstreams sent in one turn of the event loop goes in one frame."""
        if stream in self._routes:
            self._fed.append((stream, data))
            self._fed_bytes += len(data)
            self._flusher.request()
            if len(data) > _BULK_BYTES or self._fed_bytes > _FRAME_TARGET_BYTES:
                self._flush()
                await self._channel.drain()

    def give_up(self, stream: int, error: GatewayError, attempt: int) -> None:
        """Fails the stream, unless the attempt's first token has come."""
        if stream in self._routes:
            self._channel.send(Abort(stream, Fault.of(error), only_if_waiting=attempt))

    def fail_all(self, error: GatewayError) -> None:
        """Each stream ends with its protocol's failure event."""
        for stream in self._routes:
            self._channel.send(Abort(stream, Fault.of(error)))

    def call_ended(self, stream: int, fault: Fault | None, attempt: int = 0) -> None:
        if stream in self._routes:
            self._flush()
            self._channel.send(CallEnded(stream, fault, attempt))

    def close(self, stream: int) -> None:
        if self._routes.pop(stream, None):
            self._channel.send(Abort(stream))

    async def run(self) -> None:
        """Returns when the adapter is lost, having ended its streams."""
        try:
            async for ready in self._channel.frames(Ready):
                self._deliver(ready)
        finally:
            self._is_lost, error = True, copy(_LOST)
            self._deliver(Ready(stats=[StreamStats(stream) for stream in self._awaiting_stats]))
            for route in self._routes.values():
                failure = operation_named(route.plan.operation).reply.failure_event(
                    error, route.plan, route.buffer.last_output
                )
                route.buffer.end(failure, error)
            self._routes.clear()

    def _flush(self) -> None:
        if self._fed:
            self._channel.send(Feed(self._fed))
            self._fed, self._fed_bytes = [], 0

    def _deliver(self, ready: Ready) -> None:
        for stream, data in ready.output:
            if route := self._routes.get(stream):
                if route.backlog_limit and route.buffer.backlog_bytes > route.backlog_limit:
                    route.backlog_limit = None
                    self._channel.send(Abort(stream, Fault.of(_TOO_SLOW)))
                route.buffer.put(data)
        for ended in ready.ended:
            if route := self._routes.pop(ended.stream, None):
                route.buffer.end(ended.data, ended.fault.error() if ended.fault else None, ended.had_output)
        for stream in ready.flowing:
            if (route := self._routes.get(stream)) and route.listener:
                route.listener.on_first_token()
        for resume in ready.lost:
            if (route := self._routes.get(resume.stream)) and route.listener:
                route.listener.on_replica_lost(resume)
        for stats in ready.stats:
            if take := self._awaiting_stats.pop(stats.stream, None):
                take(stats)
