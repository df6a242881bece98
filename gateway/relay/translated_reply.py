"""Writes repaired events for a client of another protocol, through the neutral events."""

from gateway.errors import GatewayError
from gateway.events import Event, Failure
from gateway.postprocess.schema_check import SchemaCheck
from gateway.protocols import operation_named
from gateway.protocols.upstream.errors import cut_off
from gateway.protocols.upstream.ordering import OrderedReply
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.formats import upstream_format
from gateway.sse.framing import Frame
from gateway.sse.payloads import Payload


class TranslatingWriter:
    def __init__(self, plan: RelayPlan) -> None:
        self._reply = OrderedReply(plan)
        reader = upstream_format(plan).reader
        self._reader = reader(self._reply) if reader else None
        self._writer = operation_named(plan.reply.operation).reply.writer(plan.reply)
        self._streams = plan.reply.delivery.stream
        self._check = SchemaCheck(plan.reply) if plan.reply.schema else None
        self.has_output = False

    def write(self, payloads: list[Payload]) -> bytes:
        if self._reader is None:
            raise cut_off()
        for payload in payloads:
            if isinstance(payload.value, dict):
                self._reader.take(payload.value)
        return self._encode(self._reply.drain())

    def other(self, frame: Frame) -> bytes:
        return b""

    def end(self, was_body: bool) -> bytes:
        return self._encode(self._reply.close())

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def fail(self, error: GatewayError, reported: list[Payload]) -> bytes:
        return b"".join(self._writer.write(Failure(error)))

    def _encode(self, events: list[Event]) -> bytes:
        if self._check:
            for event in events:
                self._check.take(event)
        data = b"".join([piece for event in events for piece in self._writer.write(event)])
        if self._streams and data:
            self.has_output = True
        return data
