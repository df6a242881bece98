"""An `AdapterLink` is the ingress's side of its socket to the adapter. Its streams outlive both of those."""

import asyncio
import itertools
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Protocol

from deployments.ingress.streams.buffer import StreamBuffer
from deployments.ingress.streams.journal import Journal
from deployments.link.channel import Channel, Flusher
from deployments.link.messages import (
    Abort,
    AdapterAddress,
    CallEnded,
    Fault,
    Feed,
    Open,
    Ping,
    Ready,
    Resume,
    StreamStats,
)
from gateway.config.live import LiveConfig
from gateway.conversation import ReplyPlan
from gateway.errors import Blame, GatewayError, unavailable
from gateway.protocols import operation_named

_WINDOW_BYTES = 16 << 10  # how far one upstream may get ahead of the adapter, and so of every other stream
_FEED_GAP_S = 0.003  # upstreams' events come one by one, and each frame costs system calls and a wake-up
_COMMENT = b": ping\n\n"
_LOST = unavailable("The stream adapter was lost.", "adapter_lost", Blame.GATEWAY)
_TOO_SLOW = GatewayError(
    "The client read the stream too slowly, so it was cut off.", 408, "slow_client", blame=Blame.GATEWAY
)


class StreamListener(Protocol):
    def on_first_token(self) -> None: ...

    def on_replica_lost(self, resume: Resume) -> None: ...


@dataclass(slots=True)
class _Route:
    """This says where the bytes of one open stream go."""

    buffer: StreamBuffer
    journal: Journal
    backlog_limit: int | None
    listener: StreamListener | None
    fed_up_to: int = 0  # where its last piece ended, among all bytes that the link was fed
    ahead_bytes: int = 0  # fed since the adapter last had worked through all of its pieces


class AdapterLink:
    def __init__(self, channel: Channel, address: AdapterAddress) -> None:
        self._channel = channel
        self.address = address
        self._stream_ids = itertools.count()
        self._routes: dict[int, _Route] = {}
        self._journals: dict[int, Journal] = {}  # each until the adapter has given its stream's stats
        self.silent_ticks = 0
        self._fed: list[tuple[int, bytes]] = []
        self._fed_bytes = 0
        self._worked_bytes = 0  # of those, that the adapter is through with
        self._has_worked = asyncio.Event()
        self._flusher = Flusher(self._flush, _FEED_GAP_S)
        self._filled: list[StreamBuffer] = []
        self._passing = Flusher(self._pass_on)

    def __len__(self) -> int:
        return len(self._routes.keys() | self._journals.keys())

    def new_stream(self) -> int:
        """Return a stream's number. Open it before the next `await`, since the adapter expects them in order."""
        return next(self._stream_ids)

    def open(
        self,
        command: Open,
        buffer: StreamBuffer,
        config: LiveConfig,
        take_stats: Callable[[StreamStats], None],
        listener: StreamListener | None = None,
    ) -> Journal:
        """Open a stream in the adapter. `take_stats` is called once, however the stream ends."""
        self._channel.send(command)
        backlog_limit = None
        if command.plan.delivery.stream:
            backlog_limit = config.stream_buffer_bytes
        journal = Journal(command, take_stats)
        self._journals[command.stream] = journal
        self._routes[command.stream] = _Route(buffer, journal, backlog_limit, listener)
        if command.replay:
            for data in command.replay.inputs:
                journal.take(data)
        return journal

    async def feed(self, stream: int, data: bytes) -> None:
        """Pass on an upstream's bytes, in one frame with those of all others. An upstream that is ahead waits alone."""
        for start in range(0, len(data), _WINDOW_BYTES):
            route = self._routes.get(stream)
            if route is None:
                return
            piece = data[start : start + _WINDOW_BYTES]
            route.journal.take(piece)
            self._fed.append((stream, piece))
            self._flusher.request()

            if route.fed_up_to <= self._worked_bytes:
                route.ahead_bytes = 0
            route.ahead_bytes += len(piece)
            self._fed_bytes += len(piece)
            route.fed_up_to = self._fed_bytes
            while route.ahead_bytes >= _WINDOW_BYTES and route.fed_up_to > self._worked_bytes:
                self._flush()
                self._has_worked.clear()
                await self._has_worked.wait()

    def give_up(self, stream: int, error: GatewayError, attempt: int) -> None:
        """Fail the stream, unless the attempt's first token has come."""
        if stream in self._routes:
            self._channel.send(Abort(stream, Fault.of(error), only_if_waiting=attempt))

    def fail_all(self, error: GatewayError) -> None:
        """End each stream with its protocol's failure event."""
        for stream in self._routes:
            self._end(Abort(stream, Fault.of(error)))

    def call_ended(self, stream: int, fault: Fault | None, attempt: int = 0) -> None:
        route = self._routes.get(stream)
        if route is None:
            return
        command = CallEnded(stream, fault, attempt)
        if route.journal.opening.relay:
            self._end(command)
        else:  # a local stream's call is made again after a replay, so its end is not kept for one
            self._channel.send(command)

    def close(self, stream: int) -> None:
        if self._routes.pop(stream, None):
            self._end(Abort(stream))

    async def run(self) -> None:
        """Deliver frames until the adapter is lost. From then until `attach`, commands reach only the journals."""
        async for ready in self._channel.frames(Ready):
            self._deliver(ready)
        self.fail_lost(only_hopeless=True)

    def attach(self, channel: Channel, address: AdapterAddress) -> None:
        """Give every stream to a new adapter."""
        self.fail_lost(only_hopeless=True)
        self._channel = channel
        self.address = address
        self.silent_ticks = 0
        self._fed = []  # the journals have it
        self._worked_bytes = self._fed_bytes
        self._has_worked.set()
        for journal in self._journals.values():
            for command in journal.replay():
                channel.send(command)

    def disconnect(self) -> None:
        self._channel.abort()

    def fail_lost(self, only_hopeless: bool = False) -> None:
        """End streams with no adapter's help."""
        for stream, journal in list(self._journals.items()):
            if only_hopeless and journal.can_replay:
                continue
            del self._journals[stream]
            journal.take_stats(StreamStats(stream))
            route = self._routes.pop(stream, None)
            if route:
                plan = journal.opening.plan
                error = copy(_LOST)
                failure = operation_named(plan.operation).reply.failure_event(error, plan, route.buffer.last_output)
                route.buffer.end(failure, error)

    def tick(self) -> None:
        """Count a second of silence. Ticks stand in for time, so that a pause of the ingress blames nobody."""
        self.silent_ticks += 1
        if self.silent_ticks > 1:
            self._channel.send(Ping())
        if self.silent_ticks > 2:
            self._beat_in_adapters_place()

    def _beat_in_adapters_place(self) -> None:
        now = time.monotonic()
        for route in self._routes.values():
            opening = route.journal.opening
            quiet_s = now - (route.buffer.last_put_at or route.journal.opened_at)
            if opening.plan.delivery.stream and opening.heartbeat_s and quiet_s >= opening.heartbeat_s:
                route.buffer.put(_stateless_heartbeat(opening.plan), now)
                route.buffer.pass_on()

    def _end(self, command: CallEnded | Abort) -> None:
        """Send a command that ends a stream, behind the stream's last bytes, and keep it for a replay."""
        self._flush()
        journal = self._journals.get(command.stream)
        if journal:
            journal.endings.append(command)
        self._channel.send(command)

    def _flush(self) -> None:
        if self._fed:
            self._channel.send(Feed(self._fed))
            self._fed = []

    def _pass_on(self) -> None:
        filled = self._filled
        self._filled = []
        for buffer in filled:
            buffer.pass_on()

    def _deliver(self, ready: Ready) -> None:
        """Hand out one frame of the adapter. The order matters: the journal has an input before its output leaves."""
        self.silent_ticks = 0
        if ready.fed_bytes:
            self._worked_bytes += ready.fed_bytes
            self._has_worked.set()
        self._note_inputs(ready)
        self._deliver_output(ready)
        self._deliver_news(ready)

    def _note_inputs(self, ready: Ready) -> None:
        for stream, data in ready.taken:
            journal = self._journals.get(stream)
            if journal:
                journal.take(data)
        for stream, inputs in ready.beats:
            journal = self._journals.get(stream)
            if journal:
                journal.beats.append(inputs)

    def _deliver_output(self, ready: Ready) -> None:
        now = time.monotonic()
        for stream, data in ready.output:
            route = self._routes.get(stream)
            if route is None:
                continue
            if route.backlog_limit and route.buffer.backlog_bytes > route.backlog_limit:
                route.backlog_limit = None
                self._end(Abort(stream, Fault.of(_TOO_SLOW)))
            route.journal.sent_bytes += len(data)
            route.buffer.put(data, now)
            self._filled.append(route.buffer)
        self._passing.request()

    def _deliver_news(self, ready: Ready) -> None:
        for ended in ready.ended:
            route = self._routes.pop(ended.stream, None)
            if route:
                error = ended.fault.error() if ended.fault else None
                route.buffer.end(ended.data, error, ended.had_output)
        for stream in ready.flowing:
            route = self._routes.get(stream)
            if route and route.listener:
                route.listener.on_first_token()
        for resume in ready.lost:
            route = self._routes.get(resume.stream)
            if route and route.listener:
                route.journal.attempt = resume.attempt
                if resume.is_planned:
                    route.journal.moves += 1
                route.listener.on_replica_lost(resume)
        for stats in ready.stats:
            journal = self._journals.pop(stats.stream, None)
            if journal:
                journal.take_stats(stats)


def _stateless_heartbeat(plan: ReplyPlan) -> bytes:
    reply_format = operation_named(plan.operation).reply
    if reply_format.opened_by:  # its own heartbeat is an event, whose number the adapter would give to another
        return _COMMENT
    return reply_format.stream_writer(plan).heartbeat()
