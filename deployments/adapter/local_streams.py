"""These streams turn a local model's tokens into a client's bytes.

The usual way of a token is `take_step`, `_take_entry`, `_take_tokens` and `_send`. Whatever may end a stream goes
through `_signal`.
"""

import asyncio
import math
import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec import msgpack

from deployments.adapter.outbox import Outbox
from deployments.adapter.stream_output import StreamOutput
from deployments.adapter.stream_state import Signal, State, StreamProgress
from deployments.link.channel import Channel
from deployments.link.messages import Abort, CallEnded, Entry, Open, Progress, Replay, Resume, Stop, StreamStats
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.conversation import ReplyPlan
from gateway.errors import REPLICA_LEAVING, GatewayError, Retry, internal, link_failed, replica_lost, too_complex
from gateway.events import EngineChunk
from gateway.postprocess.reply import LocalReply

# A stream's frames get this long to arrive after its call has ended.
DRAIN_S = 5.0
# This bounds the encoded entries of an unstreamed reply, which take many times their size while they are kept.
_MAX_WHOLE_BYTES = 16 << 20
_TOO_LARGE = "The reply is too large to be sent whole. Stream it, or ask for fewer choices, tokens or logprobs."
# A stream with more work than this takes too long to write on the event loop, so a thread writes it.
_MOST_WORK = 4096

_encode = msgpack.Encoder().encode


@dataclass(slots=True)
class _Stream:
    """This is the state of one reply. It outlives an attempt, so that the reply can go on at another replica."""

    id: int
    reply: LocalReply
    output: StreamOutput
    made: list["array[int]"]  # each choice's tokens so far
    failovers: int  # how many are allowed
    room_bytes: float  # how many more bytes of entries it may take
    work: int  # one for each tool in each choice, and one for each logprob so far
    moves: int = 0  # the attempts that were planned, and so are no failovers
    started_at: float | None = None
    first_token_at: float | None = None
    # While a thread has the reply, whatever else happens to the stream waits here. At other times this is None.
    deferred: deque[Callable[[], None]] | None = None

    # The rest belongs to the current attempt.
    attempt: int = 0
    progress: StreamProgress = field(default_factory=StreamProgress)
    link: Channel | None = None
    drain_timer: asyncio.TimerHandle | None = None

    @property
    def may_resume(self) -> bool:
        return self.progress.error.retry is Retry.ON_ANOTHER_REPLICA and self.attempt - self.moves < self.failovers

    @property
    def is_sent_away(self) -> bool:
        return self.progress.error.code == REPLICA_LEAVING

    @property
    def has_used_engine(self) -> bool:
        if self.first_token_at:
            return True
        # A client that leaves while its prompt is being read has used the engine all the same.
        return self.started_at is not None and not self.reply.error

    def begin_next_attempt(self) -> None:
        if self.drain_timer:
            self.drain_timer.cancel()
        self.attempt += 1
        self.progress = StreamProgress()
        self.link = None
        self.drain_timer = None


class LocalStreams:
    """This holds all of an adapter's open streams of local models."""

    def __init__(self, reply_makers: Mapping[str, Callable[[ReplyPlan], LocalReply]], outbox: Outbox) -> None:
        self._reply_makers = reply_makers
        self._outbox = outbox
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, _Stream] = {}

    def __len__(self) -> int:
        return len(self._streams)

    def progress(self) -> dict[int, Progress]:
        progress = {}
        for stream in self._streams.values():
            tokens = sum(map(len, stream.made))
            progress[stream.id] = Progress(tokens, stream.first_token_at)
        return progress

    # Opening a stream

    def open(self, command: Open) -> None:
        plan = command.plan
        try:
            make_reply = self._reply_makers[command.model]
            reply = make_reply(plan)
        except Exception:
            logger.exception("A stream did not start in the stream adapter.")
            self._outbox.ended(command.stream, b"", internal())
            self._outbox.stats(StreamStats(command.stream))
            return

        stream = _Stream(
            id=command.stream,
            reply=reply,
            output=StreamOutput(command, reply, self._outbox),
            made=[array("i") for _ in range(plan.choices)],
            failovers=command.failovers,
            room_bytes=math.inf if plan.delivery.stream else _MAX_WHOLE_BYTES,
            work=_work_of_tools(plan),
        )
        self._streams[stream.id] = stream
        if command.replay:
            self._replay(stream, command.replay)

    def _replay(self, stream: _Stream, replay: Replay) -> None:
        """Take again the entries that a lost adapter took, and then ask for a new call."""
        stream.attempt = replay.attempt
        stream.moves = replay.moves
        for encoded in stream.output.replaying(replay):
            entry = msgpack.decode(encoded, type=Entry)
            self._take_entry(stream, entry, now=0, replayed=encoded)
            if stream.id not in self._streams:
                return
        self._resume(stream, is_replayed=True)

    # The way of a token

    def take_step(self, entries: list[Entry], link: Channel) -> None:
        """Give each entry of a replica's frame to its stream."""
        now = self._loop.time()
        for entry in entries:
            stream = self._streams.get(entry.stream)
            if stream is None or entry.attempt != stream.attempt:
                # Nobody wants these tokens. This also stops a generation whose call Serve failed to cancel.
                if entry.chunk and not entry.chunk.finish_reason:
                    link.send(Stop(entry.stream, entry.attempt, None))
                continue

            stream.link = link
            if stream.deferred is None:
                self._take_entry(stream, entry, now)
            else:
                stream.deferred.append(partial(self.take_step, [entry], link))

    def _take_entry(self, stream: _Stream, entry: Entry, now: float, replayed: bytes | None = None) -> None:
        """Check an entry, record it, and act on it. Any failure ends this stream alone.

        In a replay, `replayed` is the encoded entry, which the ingress's journal has already.
        """
        try:
            _check(stream, entry)

            encoded = replayed
            if encoded is None:
                encoded = _encode(entry)
                self._outbox.taken(stream.id, encoded)
            stream.output.inputs += 1
            stream.room_bytes -= len(encoded)
            if stream.room_bytes < 0:
                raise too_complex(_TOO_LARGE)

            if entry.chunk is None:
                _note_start(stream, entry)
            else:
                self._take_tokens(stream, entry.chunk, now, may_use_thread=replayed is None)
        except GatewayError as error:
            self._signal(stream, Signal.BROKEN, error)
        except Exception:
            logger.exception("A stream failed in the stream adapter.")
            self._signal(stream, Signal.BROKEN, internal())

    def _take_tokens(self, stream: _Stream, chunk: EngineChunk, now: float, may_use_thread: bool) -> None:
        """Have the reply turn the tokens into bytes of the client's protocol, and send those."""
        if stream.first_token_at is None:
            _note_first_token(stream, chunk)
        stream.made[chunk.choice].fromlist(chunk.token_ids)
        if chunk.logprobs or chunk.prompt_logprobs:
            stream.work += _work_of_logprobs(chunk)

        if may_use_thread and stream.work > _MOST_WORK:
            self._hand_to_thread(stream, chunk)
            return
        wire = stream.reply.push(chunk)
        self._send(stream, chunk, wire, now)

    def _send(self, stream: _Stream, chunk: EngineChunk, wire: list[bytes], now: float) -> None:
        """Send the bytes that a chunk has become, and end the stream if they are its last."""
        reply = stream.reply
        data = b"".join(wire)

        # A stop string ends a choice here, and the engine does not know of it.
        ended_before_engine = reply.choices[chunk.choice].finished and not chunk.finish_reason
        if ended_before_engine and stream.link:
            stream.link.send(Stop(stream.id, stream.attempt, chunk.choice))

        if reply.done:
            if reply.error:
                self._signal(stream, Signal.BROKEN, reply.error, last_data=data)
            else:
                self._signal(stream, Signal.LAST_TOKENS, last_data=data)
            return

        if stream.progress.state is State.WAITING:
            stream.progress.signal(Signal.TOKENS)
            self._outbox.flowing(stream.id)
        if data:
            stream.output.send(data, now)

    # Replies that are slow to write

    def _hand_to_thread(self, stream: _Stream, chunk: EngineChunk) -> None:
        stream.deferred = deque()
        stream.output.is_paused = True
        spawn(self._push_in_thread(stream, chunk, stream.deferred))

    async def _push_in_thread(self, stream: _Stream, chunk: EngineChunk, deferred: deque[Callable[[], None]]) -> None:
        try:
            try:
                wire = await asyncio.to_thread(stream.reply.push, chunk)
            finally:
                stream.deferred = None
                stream.output.is_paused = False
            self._send(stream, chunk, wire, self._loop.time())
        except Exception:
            logger.exception("A stream failed in the stream adapter.")
            self._signal(stream, Signal.BROKEN, internal())
        self._catch_up(stream, deferred)

    def _catch_up(self, stream: _Stream, deferred: deque[Callable[[], None]]) -> None:
        """Do, in order, what had to wait while a thread had the reply."""
        while deferred and stream.id in self._streams:
            action = deferred.popleft()
            action()
            if stream.deferred is not None:
                # A thread has the reply again, so the rest waits for that one.
                stream.deferred.extend(deferred)
                return

    # Ending a stream

    def take_ending(self, command: CallEnded | Abort) -> None:
        stream = self._streams.get(command.stream)
        if stream is None:
            return
        if stream.deferred is not None:
            stream.deferred.append(partial(self.take_ending, command))
        elif isinstance(command, CallEnded):
            self._call_ended(stream, command)
        else:
            self._abort(stream, command)

    def link_lost(self, link: Channel) -> None:
        orphans = [stream for stream in self._streams.values() if stream.link is link]
        for stream in orphans:
            self._signal(stream, Signal.BROKEN, replica_lost())

    def _call_ended(self, stream: _Stream, command: CallEnded) -> None:
        if command.attempt != stream.attempt:
            return
        if command.fault and command.fault.code == REPLICA_LEAVING:
            # Tokens that are still on their way are made again, which is quicker than waiting to see if there are any.
            self._signal(stream, Signal.BROKEN, command.fault.error())
        elif command.fault:
            self._signal(stream, Signal.CALL_FAILED, command.fault.error())
        else:
            self._signal(stream, Signal.CALL_RETURNED)

    def _abort(self, stream: _Stream, command: Abort) -> None:
        if command.only_if_waiting is not None:
            is_that_attempt = stream.attempt == command.only_if_waiting
            if not is_that_attempt or stream.progress.state is not State.WAITING:
                return
        if command.fault:
            self._signal(stream, Signal.BROKEN, command.fault.error())
        else:
            self._forget(stream)

    def _signal(
        self, stream: _Stream, signal: Signal, cause: GatewayError | None = None, last_data: bytes = b""
    ) -> None:
        """Move the stream through the table in `stream_state.py`, and do what its new state asks for."""
        if stream.deferred is not None:
            stream.deferred.append(partial(self._signal, stream, signal, cause))
            return

        match stream.progress.signal(signal, cause):
            case State.SUCCEEDED:
                stream.output.end(last_data, None)
                self._forget(stream)
            case State.FAILED if stream.is_sent_away:
                stream.moves += 1
                self._resume(stream, is_planned=True)
            case State.FAILED if stream.may_resume:
                self._resume(stream)
            case State.FAILED:
                error = stream.progress.error
                # A reply that failed by itself has written its failure already.
                failure = last_data or b"".join(stream.reply.fail(error))
                stream.output.end(failure, error)
                self._forget(stream)
            case State.DRAINING if stream.drain_timer is None:
                stream.drain_timer = self._loop.call_later(DRAIN_S, self._signal, stream, Signal.DRAIN_OVER)

    def _resume(self, stream: _Stream, is_replayed: bool = False, is_planned: bool = False) -> None:
        """Ask the ingress for a new call. The reply keeps its state, so stop strings and parsers do not see the cut."""
        cause = "The stream adapter was lost."
        if not is_replayed:
            cause = stream.progress.error.message
        stream.begin_next_attempt()
        made: list[list[int] | None] = []
        for choice, tokens in zip(stream.reply.choices, stream.made, strict=True):
            if choice.finished:
                made.append(None)
            else:
                made.append(tokens.tolist())
        self._outbox.lost(Resume(stream.id, stream.attempt, made, is_replayed, is_planned, cause))

    def _forget(self, stream: _Stream) -> None:
        """Drop a stream, and send its stats."""
        del self._streams[stream.id]

        failovers = stream.attempt - stream.moves
        stats = StreamStats(
            stream.id, started_at=stream.started_at, first_token_at=stream.first_token_at, failovers=failovers
        )
        if stream.has_used_engine:
            stats.usage = stream.reply.usage()
        if stream.reply.transcriber:
            stats.transcript = stream.reply.transcriber.transcript()
        self._outbox.stats(stats)

        stream.output.close()
        if stream.drain_timer:
            stream.drain_timer.cancel()


def _check(stream: _Stream, entry: Entry) -> None:
    """Raise the entry's fault, or an error if its tokens do not follow those that came before."""
    if entry.fault:
        raise entry.fault.error()
    if entry.chunk and entry.offset != len(stream.made[entry.chunk.choice]):
        raise link_failed("Some tokens were lost or repeated between the model's replica and the gateway.")


def _note_start(stream: _Stream, entry: Entry) -> None:
    """Note that a replica has taken the job."""
    if stream.started_at is None:
        stream.started_at = time.monotonic()
    if entry.prompt_length:
        stream.reply.expand_prompt(entry.prompt_length, entry.prompt)


def _note_first_token(stream: _Stream, chunk: EngineChunk) -> None:
    stream.first_token_at = time.monotonic()
    if stream.started_at is None:
        stream.started_at = stream.first_token_at
    # The engine began on the job only after the job had waited in its queue.
    stream.started_at += chunk.queued_s


def _work_of_tools(plan: ReplyPlan) -> int:
    if not plan.parsing:
        return 0
    return plan.choices * len(plan.parsing.tools)


def _work_of_logprobs(chunk: EngineChunk) -> int:
    work = 0
    for scores in (chunk.logprobs, chunk.prompt_logprobs):
        for score in scores or ():
            if score:
                work += 1 + len(score.top)
    return work
