"""The ingress's side of its socket to one adapter."""

import itertools
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol

from deployments.ingress.streams.buffer import StreamBuffer
from deployments.link.channel import Channel, Flusher
from deployments.link.messages import Abort, AdapterAddress, CallEnded, Fault, Feed, Open, Ready, Resume, StreamStats
from gateway.config.live import LiveConfig
from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError, unavailable
from gateway.protocols import PROTOCOLS

_BULK_BYTES = 16 << 10  # an upstream that sends this much at once can outrun the adapter
_FRAME_TARGET_BYTES = 1 << 20
_LOST = unavailable("The stream adapter was lost.", "adapter_lost")
_TOO_SLOW = GatewayError("The client read the stream too slowly, so it was cut off.", 408, "slow_client")


class Caller(Protocol):
    def flowing(self) -> None: ...

    def lost(self, resume: Resume) -> None: ...


@dataclass(slots=True)
class _Route:
    buffer: StreamBuffer
    plan: ReplyPlan
    backlog_limit: int | None
    caller: Caller | None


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

    def open(
        self,
        model: str,
        plan: ReplyPlan,
        config: LiveConfig,
        buffer: StreamBuffer,
        caller: Caller | None = None,
        **terms: Any,
    ) -> int:
        """`terms` are the later fields of Open."""
        if self._is_lost:
            raise copy(_LOST)
        stream = next(self._stream_ids)
        self._channel.send(Open(stream, model, plan, config.heartbeat_s, **terms))
        limit = config.stream_buffer_bytes if plan.delivery.stream else None
        self._routes[stream] = _Route(buffer, plan, limit, caller)
        return stream

    def on_stats(self, stream: int, take: Callable[[StreamStats], None]) -> None:
        """Call it straight after `open`."""
        self._awaiting_stats[stream] = take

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
                failure = PROTOCOLS[route.plan.protocol].failure_event(error, route.plan, route.buffer.last_output)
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
            if (route := self._routes.get(stream)) and route.caller:
                route.caller.flowing()
        for resume in ready.lost:
            if (route := self._routes.get(resume.stream)) and route.caller:
                route.caller.lost(resume)
        for stats in ready.stats:
            if take := self._awaiting_stats.pop(stats.stream, None):
                take(stats)
