"""What every protocol's repair does."""

from typing import Any

from gateway.errors import GatewayError
from gateway.protocols.upstream.errors import ReportedFailure, cut_off, error_in, is_error, may_be_quoted
from gateway.protocols.upstream.plan import RelayPlan
from gateway.sse.payloads import Payload, object_at, text_at


class Repair:
    """Checks and corrects one reply of an upstream. This base class suits a route that has no stream."""

    def __init__(self, plan: RelayPlan) -> None:
        self._plan = plan
        self.has_output = False  # anything but opening events and heartbeats
        self.is_over = False  # the terminal event has come

    def take(self, payload: Payload) -> list[Payload]:
        if is_error(payload.value) or (payload.frame and payload.frame.name == b"error"):
            error = error_in(payload.value)
            raise ReportedFailure(error, [payload] if may_be_quoted(error) and self._is_own_error(payload) else [])
        return self._repair_event(payload)

    def close(self, said_done: bool) -> list[Payload]:
        """What must go out ahead of `[DONE]` or the end. Raises if the reply is not whole."""
        if not self.is_over:
            raise cut_off()
        return []

    def may_repeat(self, taken: Payload) -> bool:
        """Whether the same event again, with any other text, would pass as this one did and change no state."""
        return False

    def repair_body(self, body: Payload) -> None:
        """For an unstreamed reply that stays one."""

    def as_stream(self, body: Any) -> list[Any]:
        """The events that an unstreamed reply stands for."""
        raise cut_off()

    def heartbeat(self) -> list[Payload] | None:
        """None if the protocol's heartbeat does not depend on what was sent."""
        return None

    def failure(self, error: GatewayError) -> list[Payload] | None:
        """None if the protocol's failure event does not depend on what was sent."""
        return None

    def _repair_event(self, payload: Payload) -> list[Payload]:
        """The events to send for this one. It must set `has_output` at the first output, and `is_over` at the end."""
        raise cut_off()

    def _is_own_error(self, payload: Payload) -> bool:
        """Whether the protocol's clients would raise it."""
        return payload.frame is not None and bool(text_at(object_at(payload.value, "error"), "message"))
