"""The legal order of events, which every writer keeps."""

from abc import ABC, abstractmethod
from typing import Literal

from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError
from gateway.events import Arguments, CallStart, ChoiceTokens, End, Event, Failure, Finish, Reasoning, Start, Text

Phase = Literal["new", "open", "calling", "finished", "closed"]

# For each choice. End and Failure move all choices at once.
NEXT: dict[tuple[Phase, type[Event]], Phase] = {
    ("new", Start): "open",
    ("open", Text): "open",
    ("open", Reasoning): "open",
    ("open", CallStart): "calling",
    ("open", Finish): "finished",
    ("calling", Arguments): "calling",
    ("calling", CallStart): "calling",
    ("calling", Text): "open",
    ("calling", Reasoning): "open",
    ("calling", Finish): "finished",
    ("finished", End): "closed",
    ("new", Failure): "closed",
    ("open", Failure): "closed",
    ("calling", Failure): "closed",
    ("finished", Failure): "closed",
}


def _after(phase: Phase, event: Event) -> Phase:
    if (after := NEXT.get((phase, type(event)))) is None:
        raise GatewayError(f"{type(event).__name__} came while a choice was {phase}.", 500, "internal_error")
    return after


class Writer(ABC):
    def __init__(self, plan: ReplyPlan) -> None:
        self._plan = plan
        self._phases: list[Phase] = ["new"] * plan.choices
        is_detailed = plan.prompts or plan.delivery.running_usage
        self.tokens = [ChoiceTokens() for _ in self._phases] if is_detailed else []  # its owner fills them in
        self.cut_text: Text | None = None  # its owner says so if the output limit ends a choice right after this

    def write(self, event: Event) -> list[bytes]:
        if isinstance(event, (End, Failure)):
            after = [_after(phase, event) for phase in self._phases]
            wire = self._encode(event)  # first, so that a failure can still follow if this raises
            self._phases = after
            return wire
        self._phases[event.choice] = _after(self._phases[event.choice], event)
        return self._encode(event)

    def heartbeat(self) -> bytes:
        """What keeps a silent stream open, such as an SSE comment. By default, nothing does."""
        return b""

    @abstractmethod
    def _encode(self, event: Event) -> list[bytes]:
        """The bytes for one event, if it has any. Events come in a legal order."""
