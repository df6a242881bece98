"""Writes repaired events for a client of the upstream's own protocol."""

from gateway.errors import GatewayError
from gateway.protocols import operation_named
from gateway.protocols.common.wire import DONE
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.repair import Repair
from gateway.relay.formats import upstream_format
from gateway.relay.renaming import Renamer
from gateway.sse.framing import Frame
from gateway.sse.payloads import Payload, dump, text_at


class PassthroughWriter:
    def __init__(self, plan: RelayPlan, repair: Repair) -> None:
        self._plan = plan
        self._repair = repair
        self._format = upstream_format(plan)
        self._done = DONE if self._format.ends_with_done else b""
        self._renamer = Renamer(self._format.model_paths, plan.reply.model)
        self._array_lead = b"[" if plan.reply.delivery.as_json_array else b""

    @property
    def has_output(self) -> bool:
        return self._repair.has_output

    def json(self, payload: Payload, data: bytes | None) -> bytes:
        """`data` is the text that the value was read from."""
        for holder, name in self._format.signatures(payload.value) if self._plan.signer.marks else ():
            if signature := text_at(holder, name):
                payload.set(holder, name, self._plan.signer.marked(signature))
        if payload.is_changed or data is None:
            return dump(self._renamer.in_value(payload.value))
        return self._renamer.in_text(data, payload.value)

    def write(self, payloads: list[Payload]) -> bytes:
        return b"".join(map(self._event, payloads))

    def other(self, frame: Frame) -> bytes:
        """A comment, or `[DONE]`."""
        return frame.raw if self._format.takes_comments else b""

    def end(self, body: bytes | None) -> bytes:
        if self._array_lead:
            return b"]"
        return b"" if body is None else self._done

    def heartbeat(self) -> bytes:
        if (events := self._repair.heartbeat()) is not None:
            return self.write(events)
        return operation_named(self._plan.reply.operation).reply.stream_writer(self._plan.reply).heartbeat()

    def fail(self, error: GatewayError, reported: list[Payload]) -> bytes:
        for payload in reported:
            redacted = self._plan.redactor.error_value(payload.value)
            if redacted != payload.value:
                payload.is_changed = True
            payload.value = redacted
        if payloads := reported or self._repair.failure(error):
            return self.write(payloads) + self._done
        last_output = b"," if self._array_lead == b"," else b""
        return operation_named(self._plan.reply.operation).reply.failure_event(error, self._plan.reply, last_output)

    def _event(self, payload: Payload) -> bytes:
        frame = payload.frame
        data = self.json(payload, frame.data if frame else None)
        if self._array_lead:
            lead, self._array_lead = self._array_lead, b","
            return b"%b%b\n" % (lead, data)
        if frame:
            return frame.raw if data is frame.data else frame.with_data(data)
        name = text_at(payload.value, "type") if self._format.names_events else ""
        return b"event: %b\ndata: %b\n\n" % (name.encode(), data) if name else b"data: %b\n\n" % data
