"""A relayed reply: an upstream's bytes in, a client's bytes out."""

from collections.abc import Callable
from contextlib import suppress

from gateway.errors import GatewayError
from gateway.protocols import operation_named
from gateway.protocols.upstream.errors import ReportedFailure, error_in, is_error
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.folded_reply import FoldingWriter
from gateway.relay.formats import upstream_format
from gateway.relay.passthrough_reply import PassthroughWriter
from gateway.relay.rename_fast_path import RenameFastPath
from gateway.relay.translated_reply import TranslatingWriter
from gateway.sse.framing import Frame, Framer, too_large
from gateway.sse.payloads import Payload, load

# Repair and translation keep a stream's text, so a stream is bounded too, at this many times an event's limit.
STREAM_FACTOR = 4


class RelayedReply:
    """Its methods return output. If the reply fails, `failure` is what goes out after that."""

    def __init__(self, plan: RelayPlan) -> None:
        self._plan = plan
        self._framer = Framer(plan.max_bytes)
        self._repair = upstream_format(plan).repair(plan)
        self._passthrough = PassthroughWriter(plan, self._repair)
        self._streams = plan.reply.delivery.stream
        self._generates = operation_named(plan.operation).task == "generate" and not plan.counts_tokens
        self.meter = self._repair.meter
        self._sink: PassthroughWriter | FoldingWriter | TranslatingWriter = self._passthrough
        if plan.translates:
            self._sink = TranslatingWriter(plan, self.meter)
        elif not self._streams:
            self._sink = FoldingWriter(plan, self._repair)
        self._fast_path = RenameFastPath()
        self._room = STREAM_FACTOR * plan.max_bytes
        self._output: list[bytes] = []
        self._last_output = b""
        self.done = False
        self.error: GatewayError | None = None
        self.failure = b""

    @property
    def has_output(self) -> bool:
        """Whether more than opening events and heartbeats has been returned."""
        return self._sink.has_output

    @property
    def is_over(self) -> bool:
        """Whether the terminal event has come, so that at most `[DONE]` is still to."""
        return self._repair.is_over

    def push(self, data: bytes) -> bytes:
        return self._run(lambda: self._push(data))

    def finish(self, cause: GatewayError | None = None) -> bytes:
        """`cause` is why the bytes ended early. It is the failure, unless the reply was whole all the same."""
        return self._run(lambda: self._finish(cause))

    def fail(self, error: GatewayError, reported: list[Payload] | None = None) -> None:
        if not self.done:
            self.done = True
            self.error = self._plan.redactor.error(error, keeps_own_fields=not self._plan.translates)
            self.failure = self._plan.redactor.output(self._sink.fail(self.error, reported or []))

    def last_resort(self, error: GatewayError) -> bytes:
        """The failure's bytes, after an exception has left the state in doubt."""
        return operation_named(self._plan.reply.operation).reply.failure_event(
            error, self._plan.reply, self._last_output
        )

    def heartbeat(self) -> bytes:
        return b"" if self.done else self._sink.heartbeat()

    def _run(self, work: Callable[[], None]) -> bytes:
        if self.done:
            return b""
        try:
            work()
        except ReportedFailure as failure:
            self.fail(failure.error, failure.payloads)
        except GatewayError as error:
            self.fail(error)
        data = self._plan.redactor.output(b"".join(self._output))
        self._output.clear()
        self._last_output = data or self._last_output
        return data

    def _push(self, data: bytes) -> None:
        is_too_long, data = len(data) > self._room, data[: self._room]
        self._room -= len(data)
        for event in self._framer.cut(data):
            self.meter.events += 1
            if written := self._fast_path.write(event):
                self._output.append(written)
                continue
            self._fast_path = RenameFastPath()
            self._take(Frame(event))
            if self.done:
                return
        if self._framer.overflow or is_too_long:
            raise self._framer.overflow or too_large("a stream", STREAM_FACTOR * self._plan.max_bytes)

    def _finish(self, cause: GatewayError | None) -> None:
        rest = self._framer.rest()
        try:
            if self._framer.is_body:
                self._take_body(rest)
            elif rest.strip() and _is_whole(frame := Frame(rest)):
                self._take(frame.terminated())
            if not self.done:
                self._close()
        except GatewayError as error:
            raise cause or error from None

    def _take(self, frame: Frame) -> None:
        data = frame.data
        if data is None:
            # Gemini sends an error bare, and llama.cpp has sent it in a field of its own.
            if (bare := frame.raw.lstrip()).startswith(b"error:"):
                raise ReportedFailure(error_in(load(bare.removeprefix(b"error:"))), [])
            if bare.startswith(b"{"):
                self._write(Payload(load(bare)))
            else:
                self._output.append(self._sink.other(frame))
        elif (word := data.strip()) == b"[DONE]":
            self._close(done=frame)
        elif word:
            self._write(payload := Payload(load(data), frame))
            if self._sink is self._passthrough and not payload.is_changed and self._repair.may_repeat(payload):
                self._fast_path.learn(frame.raw, self._output[-1])

    def _take_body(self, data: bytes) -> None:
        body = Payload(load(data))
        if is_error(body.value):
            raise ReportedFailure(error_in(body.value), [])
        if self._generates:
            self.meter.read_body(body.value)
        if self._generates or self._streams:
            for value in self._repair.as_stream(body.value):
                self._write(Payload(value))
            # A body that is whole JSON was not cut off. Gemini's array is a stream, which may have been.
            self._close(body=data, is_whole=isinstance(body.value, dict))
            return
        self._repair.repair_body(body)
        if body.is_changed:
            self.meter.repairs += 1
        self._output.append(self._passthrough.json(body, data))
        self.done = True

    def _write(self, payload: Payload) -> None:
        repaired = self._repair.take(payload)
        if payload.frame:
            self.meter.repairs += sum(each.is_changed or not each.frame for each in repaired)
        self._output.append(self._sink.write(repaired))

    def _close(self, done: Frame | None = None, body: bytes | None = None, is_whole: bool = False) -> None:
        closing = self._repair.close(said_done=is_whole or done is not None)
        self.meter.repairs += len(closing)
        self._output.append(self._sink.write(closing))
        if done:
            self._output.append(self._sink.other(done))
        self._output.append(self._sink.end(body))
        self.done = True


def _is_whole(last: Frame) -> bool:
    """A last event that lacks its blank line may lack more, and is then no fault of its own: the stream was cut."""
    data = last.data or last.raw[max(last.raw.find(b"{"), 0) :]
    with suppress(GatewayError):
        return data.strip() == b"[DONE]" or isinstance(load(data), dict | list)
    return False
