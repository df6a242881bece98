"""This module puts what an upstream says in a legal order of events: nothing comes between the pieces of a call."""

import codecs
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from gateway.conversation import FREE_TEXT_KEY, Tool, arguments_object
from gateway.events import (
    CALL_SEPARATOR,
    Arguments,
    CallStart,
    End,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Start,
    Text,
    Usage,
)
from gateway.postprocess.stops import StopScanner
from gateway.protocols.common.signed_reasoning import TEXT
from gateway.protocols.upstream.calls import CallIds
from gateway.protocols.upstream.errors import cut_off
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.request import plain_name
from gateway.sse.payloads import is_whole_object, malformed


class _Characters:
    """This joins a surrogate pair that an upstream has cut in two."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-16-le")("replace").decode

    def of(self, text: str) -> str:
        return self._decode(text.encode("utf-16-le", "surrogatepass"))


@dataclass(slots=True, eq=False)
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    characters: _Characters = field(default_factory=_Characters)
    start: CallStart | None = None
    sent: int = 0
    is_ended: bool = False


class OrderedChoice:
    """A reader tells this what one choice says. What follows an unfinished call waits until that call is over."""

    def __init__(self, index: int, plan: RelayPlan, ids: CallIds, events: list[Event]) -> None:
        self._index = index
        self._plan = plan
        self._ids = ids
        self._events = events
        self._waiting: deque[Text | Reasoning | _Call] = deque()
        self._calls: dict[Hashable, _Call] = {}
        self._started_calls = 0
        self._characters = _Characters()
        # Not every upstream has stop strings. Where it has obeyed them, none is left to find.
        self._stops = StopScanner(plan.reply.delivery.stop, plan.reply.delivery.include_stop)
        self._is_muted = plan.wants_no_output  # nothing more goes to the client
        self._is_closing = False
        self._is_started = False
        self._is_unsigned = False  # its latest reasoning
        self._last_text = ""
        self._is_text_ended = False
        self.reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.has_unreadable_call = False

    def text(self, text: str) -> None:
        text = self._characters.of(text)
        if not text or self._is_muted:
            return
        self._sign()
        released = self._stops.push(text)
        if released:
            self._add_text(released)
        self._is_muted = self._stops.matched is not None

    def reasoning(self, text: str, signature: str | None = None) -> None:
        text = self._characters.of(text)
        if (text or signature) and not self._is_muted:
            self._flush_text()
            self._is_unsigned = not signature
            self._add(Reasoning(self._index, text, signature))

    def call(self, key: Hashable, id: str = "", name: str = "", arguments: str = "", ends_text: bool = False) -> None:
        """Take any piece of the call that `key` stands for.

        A call `ends_text` if what follows it is a new text. Chat's one text may go on past a call in mid-sentence.
        """
        call = self._calls.get(key)
        if call is None:
            if self._is_muted or (self._calls and self._plan.makes_one_call):
                return
            self._flush_text()
            self._sign()
            self._is_text_ended = ends_text and bool(self._last_text)
            call = _Call()
            self._calls[key] = call
            self._waiting.append(call)

        if call.is_ended and arguments.strip():
            raise malformed("a tool call got more arguments after it had ended")
        if name and call.start:
            raise malformed("a tool call got more of its name after it had begun")
        call.id = call.id or id
        call.name += call.characters.of(name)
        arguments = call.characters.of(arguments)
        if arguments:
            call.pieces.append(arguments)
        self._release()

    def end_call(self, key: Hashable) -> None:
        call = self._calls.get(key)
        if call:
            call.is_ended = True
            self._release()

    def close(self) -> None:
        if self.reason is None:
            raise cut_off()
        if self._stops.matched:
            self.reason = "stop"
            self.stop_string = self._stops.matched
        elif self._plan.wants_no_output:
            self.reason = "length"

        self._is_closing = True
        self._flush_text()
        self._sign()
        for call in self._calls.values():
            call.is_ended = True
        self._release()

        reason = self.reason
        if reason == "stop" and self._calls:
            reason = "tool_calls"
        elif reason == "tool_calls" and not self._calls:
            reason = "stop"
        self._emit(Finish(self._index, reason, self.stop_string))

    def _flush_text(self) -> None:
        held = self._stops.flush()
        if held:
            self._add_text(held)

    def _add_text(self, text: str) -> None:
        event = Text(self._index, text)
        if self._is_text_ended:
            self._is_text_ended = False
            has_line_break = self._last_text.endswith("\n") or text.startswith("\n")
            if not has_line_break:
                event.separator = CALL_SEPARATOR
        self._last_text = text
        self._add(event)

    def _sign(self) -> None:
        if self._is_unsigned and self._plan.signer.signs_text:
            self.reasoning("", self._plan.signer.pack(TEXT, {}))

    def _add(self, event: Text | Reasoning) -> None:
        self._waiting.append(event)
        self._release()

    def _release(self) -> None:
        while self._waiting:
            first = self._waiting[0]
            if not isinstance(first, _Call):
                self._emit(first)
            elif not self._send(first):
                return
            self._waiting.popleft()

    def _send(self, call: _Call) -> bool:
        """Send what can go out of a call, and return whether the call is over."""
        if not call.name:
            if call.is_ended:
                raise malformed("a tool call has no name")
            return False
        if call.start is None:
            if not (call.pieces or call.is_ended or self._is_whole_name(call.name)):
                return False
            call.start = self._start(call)
        is_last = len(self._waiting) == 1
        if not is_last and is_whole_object(call.pieces):
            call.is_ended = True

        if call.start.kind == "free_text":
            text = _free_text_of(call)
        else:
            text = "".join(call.pieces[call.sent :])
            if call.is_ended and arguments_object("".join(call.pieces)) is None:
                if is_last and not self._is_closing:
                    return False  # only the finish reason tells whether it was cut off
                is_cut_off = is_last and self.reason in ("length", "content_filter")
                if not is_cut_off:
                    text = self._settled(call, text)

        call.sent = len(call.pieces)
        if text:
            self._emit(Arguments(self._index, call.start.index, text))
        return call.is_ended

    def _is_whole_name(self, name: str) -> bool:
        """Return whether a name, which may come in pieces, is a tool's and begins no other's."""
        fitting = {known for tool in self._plan.tools for known in _names_of(tool) if known.startswith(name)}
        return fitting == {name}

    def _settled(self, call: _Call, unsent: str) -> str:
        """Return the rest of a finished call whose arguments are not an object."""
        if not any(map(str.strip, call.pieces)):
            return "{}"
        self.has_unreadable_call = True
        return unsent

    def _start(self, call: _Call) -> CallStart:
        tool = next((tool for tool in self._plan.tools if call.name in _names_of(tool)), Tool(call.name))
        given_id = call.id if call.id.isascii() else ""
        id = self._ids.unique(given_id)
        start = CallStart(self._index, self._started_calls, id, tool.name, tool.kind, tool.namespace)
        self._started_calls += 1
        self._emit(start)
        return start

    def _emit(self, event: Event) -> None:
        if not self._is_started:
            self._is_started = True
            self._events.append(Start(self._index))
        self._events.append(event)


def _free_text_of(call: _Call) -> str:
    """Return a free-text call's input. It comes inside an object, so it is known only at the call's end."""
    if not call.is_ended:
        return ""
    whole = "".join(call.pieces)
    arguments = arguments_object(whole) or {}
    return str(arguments.get(FREE_TEXT_KEY, whole))


def _names_of(tool: Tool) -> tuple[str, str]:
    return tool.full_name, plain_name(tool.full_name)


class OrderedReply:
    """This holds the choices of one relayed reply, and the events that are ready for the client's writer."""

    def __init__(self, plan: RelayPlan) -> None:
        self._events: list[Event] = []
        ids = CallIds(plan)
        self._choices = [OrderedChoice(index, plan, ids, self._events) for index in range(plan.reply.choices)]
        self.plan = plan

    def choice(self, index: int | None = None) -> OrderedChoice:
        index = index or 0
        if index >= len(self._choices):
            raise malformed("it has more choices than were asked for")
        return self._choices[index]

    @property
    def has_unreadable_call(self) -> bool:
        return any(choice.has_unreadable_call for choice in self._choices)

    def drain(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def close(self, usage: Usage) -> list[Event]:
        for choice in self._choices:
            choice.close()
        return [*self.drain(), End(usage)]
