"""This module gathers a choice's events into parts. A part is a run of text, a run of reasoning, or one call."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal, assert_never

from gateway.conversation import ReplyPlan, arguments_object
from gateway.errors import GatewayError
from gateway.events import (
    Arguments,
    CallStart,
    ChoiceTokens,
    Content,
    End,
    Event,
    Failure,
    Finish,
    FinishReason,
    Logprob,
    Reasoning,
    Start,
    Text,
    Usage,
)
from gateway.protocols.common.writer import Writer


@dataclass(slots=True)
class Part:
    kind: Literal["text", "reasoning", "call"]
    index: int
    call: CallStart | None = None
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    is_cut_off: bool = False
    signature: str = ""
    separator: str = ""  # it goes ahead of a text, where that is joined to the text before a call

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> dict[str, Any] | None:
        return arguments_object(self.text)


@dataclass(slots=True)
class WholeChoice:
    parts: list[Part] = field(default_factory=list)
    reason: FinishReason = "length"
    stop_string: str | None = None
    tokens: ChoiceTokens = field(default_factory=ChoiceTokens)

    def add(self, event: Content) -> Part:
        """Add an event, and return the part that it went into."""
        if isinstance(event, CallStart):
            self.parts.append(Part("call", len(self.parts), event))
            return self.parts[-1]
        if not isinstance(event, Arguments):
            kind: Literal["text", "reasoning"] = "text" if isinstance(event, Text) else "reasoning"
            if not self.parts or self.parts[-1].kind != kind or self.parts[-1].signature:
                self.parts.append(Part(kind, len(self.parts)))
                if isinstance(event, Text):
                    self.parts[-1].separator = event.separator
        part = self.parts[-1]
        part.pieces.append(event.text)
        if isinstance(event, Text):
            if event.logprobs:
                part.logprobs += event.logprobs
        elif isinstance(event, Reasoning):
            part.signature = event.signature or ""
        return part

    def finish(self, event: Finish) -> None:
        self.reason = event.reason
        self.stop_string = event.stop_string
        if self.parts:
            self.parts[-1].is_cut_off = self.is_cut_off or event.reason == "malformed_call"

    @property
    def is_cut_off(self) -> bool:
        return self.reason in ("length", "content_filter")

    @property
    def signatures(self) -> str:
        return "".join(part.signature for part in self.parts)

    def joined(self, kind: str) -> str:
        return "".join(part.separator + part.text for part in self.parts if part.kind == kind)

    @property
    def logprobs(self) -> list[Logprob]:
        return [logprob for part in self.parts for logprob in part.logprobs]


class PartWriter(Writer):
    """This writes for a protocol that has one choice, and that closes each part before it opens the next."""

    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan)
        self._choice = WholeChoice()
        self._open_part: Part | None = None

    def _encode(self, event: Event) -> list[bytes]:
        match event:
            case Text() | Reasoning() | Arguments() | CallStart():
                part = self._choice.add(event)
                wire = []
                if part is not self._open_part:
                    wire = self._close_open_part() + self._open(part)
                    self._open_part = part
                if isinstance(event, CallStart) or (part.signature and not event.text):
                    return wire
                return wire + self._delta(part, event)
            case Start():
                return self._start(event)
            case Finish():
                self._choice.finish(event)
                return self._close_open_part()
            case End():
                return self._end(event.usage)
            case Failure():
                if self._open_part:
                    self._open_part.is_cut_off = True
                return self._fail(event.error)
        assert_never(event)

    def _close_open_part(self) -> list[bytes]:
        part = self._open_part
        if part is None:
            return []
        self._open_part = None
        return self._close(part)

    @abstractmethod
    def _start(self, event: Start) -> list[bytes]: ...

    @abstractmethod
    def _open(self, part: Part) -> list[bytes]: ...

    @abstractmethod
    def _delta(self, part: Part, event: Text | Reasoning | Arguments) -> list[bytes]: ...

    @abstractmethod
    def _close(self, part: Part) -> list[bytes]: ...

    @abstractmethod
    def _end(self, usage: Usage) -> list[bytes]: ...

    @abstractmethod
    def _fail(self, error: GatewayError) -> list[bytes]: ...
