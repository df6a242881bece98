"""What a protocol supplies, and the fold that makes an unstreamed reply from a stream's events."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from gateway.conversation import Conversation, ReplyPlan
from gateway.errors import GatewayError
from gateway.events import End, Event, Failure, Finish, FinishReason, Logprob, Text, Usage
from gateway.protocols.writer import Writer


@dataclass(slots=True)
class WholeChoice:
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reason: FinishReason = "length"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True, slots=True)
class Protocol:
    path: str
    input_param: str  # the field that an error about the prompt names
    read: Callable[[dict[str, Any]], Conversation]
    stream_writer: Callable[[ReplyPlan], Writer]
    whole_body: Callable[[ReplyPlan, list[WholeChoice], Usage], Any]
    error_body: Callable[[GatewayError], Any]
    failure_event: Callable[[GatewayError], bytes]  # ends a stream whose writer is lost

    def writer(self, plan: ReplyPlan) -> Writer:
        return self.stream_writer(plan) if plan.delivery.stream else _Fold(plan, self)


class _Fold(Writer):
    def __init__(self, plan: ReplyPlan, protocol: Protocol) -> None:
        super().__init__(plan)
        self._protocol = protocol
        self._choices = [WholeChoice() for _ in range(plan.choices)]

    def _encode(self, event: Event) -> list[bytes]:
        match event:
            case Text():
                self._choices[event.choice].pieces.append(event.text)
                self._choices[event.choice].logprobs += event.logprobs or ()
            case Finish():
                self._choices[event.choice].reason = event.reason
            case End():
                return [orjson.dumps(self._protocol.whole_body(self._plan, self._choices, event.usage))]
            case Failure():
                return [orjson.dumps(self._protocol.error_body(event.error))]
        return []
