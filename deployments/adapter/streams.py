"""The adapter's open streams, between step frames and the ingress."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from deployments.adapter.outbox import Outbox
from deployments.adapter.race import Race, Signal, State
from deployments.link.channel import Channel
from deployments.link.messages import Abort, CallEnded, Entry, Open, Order, Stop
from deployments.log import logger
from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError, internal, unavailable
from gateway.events import EngineChunk
from gateway.postprocess.reply import Reply

HEADER_WAIT_S = 10.0
DRAIN_S = 5.0


@dataclass(slots=True)
class _Stream:
    id: int
    reply: Reply
    offsets: list[int]  # the tokens received, by choice
    heartbeat_s: float | None
    attempt: int = 0
    race: Race = field(default_factory=Race)
    link: Channel | None = None
    heartbeat: asyncio.TimerHandle | None = None
    drain: asyncio.TimerHandle | None = None
    last_output_at: float = 0.0


class Streams:
    def __init__(self, replies: Mapping[str, Callable[[ReplyPlan], Reply]], outbox: Outbox) -> None:
        self._replies = replies
        self._outbox = outbox
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, _Stream] = {}

    def __len__(self) -> int:
        return len(self._open)

    def take_order(self, order: Order) -> None:
        if isinstance(order, Open):
            self._start(order)
            return
        if (stream := self._open.get(order.stream)) is None:
            return
        cause = order.fault.error() if order.fault else None
        match order:
            case CallEnded():
                self._signal(stream, Signal.CALL_FAILED if cause else Signal.CALL_RETURNED, cause)
            case Abort() if cause:
                self._signal(stream, Signal.BROKEN, cause)
            case Abort():
                self._forget(stream)

    def take_step(self, entries: list[Entry], link: Channel) -> None:
        now = self._loop.time()
        for entry in entries:
            stream = self._open.get(entry.stream)
            if stream is None or entry.attempt != stream.attempt:
                # Also what stops a generation whose call Serve failed to cancel.
                if entry.chunk and not entry.chunk.finish_reason:
                    link.send(Stop(entry.stream, entry.attempt, None))
                continue
            stream.link = link
            try:
                self._take_entry(stream, entry, now)
            except GatewayError as error:
                self._signal(stream, Signal.BROKEN, error)
            except Exception:
                logger.exception("A stream failed in the adapter.")
                self._signal(stream, Signal.BROKEN, internal())

    def link_lost(self, link: Channel) -> None:
        for stream in [each for each in self._open.values() if each.link is link]:
            self._signal(stream, Signal.BROKEN, unavailable("The model's replica was lost.", "replica_lost"))

    def _start(self, order: Open) -> None:
        try:
            reply = self._replies[order.model](order.plan)
        except Exception:
            logger.exception("A stream did not start in the adapter.")
            self._outbox.ended(order.stream, b"", internal())
            return
        stream = self._open[order.stream] = _Stream(order.stream, reply, [0] * order.plan.choices, order.heartbeat_s)
        if order.plan.delivery.stream:
            wait = min(HEADER_WAIT_S, order.heartbeat_s or HEADER_WAIT_S)
            stream.heartbeat = self._loop.call_later(wait, self._beat, stream, 0.0)
        self._outbox.opened(stream.id)

    def _take_entry(self, stream: _Stream, entry: Entry, now: float) -> None:
        if (chunk := entry.chunk) is None:
            raise entry.fault.error() if entry.fault else internal()
        if entry.offset != stream.offsets[chunk.choice]:
            raise unavailable("Tokens were lost or repeated on the way from the replica.", "link_failed")
        stream.offsets[chunk.choice] += len(chunk.token_ids)
        data = self._decode(stream, chunk)
        if stream.reply.done:
            self._signal(stream, Signal.BROKEN if stream.reply.error else Signal.LAST_TOKENS, stream.reply.error, data)
            return
        if stream.race.state is State.WAITING:
            stream.race.signal(Signal.TOKENS)
        if data:
            stream.last_output_at = now
            self._outbox.output(stream.id, data)

    def _decode(self, stream: _Stream, chunk: EngineChunk) -> bytes:
        data = b"".join(stream.reply.push(chunk))
        if stream.reply.choices[chunk.choice].finished and not chunk.finish_reason and stream.link:
            stream.link.send(Stop(stream.id, stream.attempt, chunk.choice))
        return data

    def _signal(
        self, stream: _Stream, signal: Signal, cause: GatewayError | None = None, last_data: bytes = b""
    ) -> None:
        match stream.race.signal(signal, cause):
            case State.SUCCEEDED:
                self._outbox.ended(stream.id, last_data, None)
                self._forget(stream)
            case State.FAILED:
                error = stream.race.error
                self._outbox.ended(stream.id, last_data or b"".join(stream.reply.fail(error)), error)
                self._forget(stream)
            case State.DRAINING if stream.drain is None:
                stream.drain = self._loop.call_later(DRAIN_S, self._signal, stream, Signal.DRAIN_OVER)

    def _forget(self, stream: _Stream) -> None:
        del self._open[stream.id]
        for timer in filter(None, [stream.heartbeat, stream.drain]):
            timer.cancel()

    def _beat(self, stream: _Stream, output_seen_at: float) -> None:
        """With heartbeats off, this runs once, and its empty output releases the headers."""
        quiet_since = stream.last_output_at
        if quiet_since == output_seen_at:
            self._outbox.output(stream.id, stream.reply.heartbeat() if stream.heartbeat_s else b"")
            quiet_since = self._loop.time()
        if stream.heartbeat_s:
            stream.heartbeat = self._loop.call_at(
                quiet_since + stream.heartbeat_s, self._beat, stream, stream.last_output_at
            )
