"""Tells the calls in one choice's answer from its text."""

from contextlib import suppress

import regex

from gateway.conversation import Tool
from gateway.formats.reading.cursor import Cursor, Incomplete, Match, Progress, Unreadable
from gateway.formats.reading.section import Section, Syntax
from gateway.formats.reading.types import Types
from gateway.postprocess.calls import by_name
from gateway.postprocess.parsed import CallPiece, Parsed

_STRUCTURE = regex.compile(r"\s*+(?:[{\[<]|call:)")


class CallReader:
    """An open call is read again from its start whenever more of it comes, and only what is new is passed on."""

    def __init__(self, syntax: Syntax, tools: list[Tool]) -> None:
        self._syntax = syntax
        self._tools = {name: Types.of(tool.parameters) for name, tool in by_name(tools).items()}
        self._held = ""  # from an opening on, or from what may become one
        self._earlier_calls = 0
        self._sent: list[int] = []  # for each call in the held text, how much of its arguments
        self._backticks = 0
        self._is_at_line_start = True

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        self._held += text
        parsed = Parsed()
        self._read(parsed, "ended" if is_last else "growing")
        return parsed

    def cut_off(self) -> Parsed:
        """Closes the calls that were only waiting to see what follows them."""
        parsed = Parsed()
        calls, end, rest = self._held.rpartition(self._syntax.call_end or "\0")
        if self._sent and end:
            self._held = calls + end
            self._read(parsed, "cut_off")
            self._held += rest
        if not self._sent:
            self._read(parsed, "growing")
        parsed.is_unreadable = False  # the finish reason says that the reply is not whole
        return parsed

    def _read(self, parsed: Parsed, progress: Progress) -> None:
        with suppress(Incomplete):
            while self._held and not parsed.is_unreadable:
                opening = self._syntax.opening.search(self._held, partial=progress == "growing")
                if opening is None or opening.start() > 0:
                    self._release(parsed, opening.start() if opening else len(self._held))
                elif opening.partial:
                    return
                else:
                    self._read_from(opening, parsed, progress)

    def _read_from(self, opening: Match, parsed: Parsed, progress: Progress) -> None:
        is_in_code = self._backticks % 2 == 1
        if opening["closing"]:
            if self._earlier_calls:
                self._held = self._held[opening.end() :]
            else:
                self._release(parsed, opening.end())
            return
        is_clear = self._is_at_line_start or not opening["bare"]
        section = Section(self._tools, takes_any_name=is_clear and not is_in_code)
        cursor = Cursor(self._held, progress)
        try:
            self._syntax.read(cursor, section)
        except Unreadable:
            parsed.is_unreadable = bool(section.calls) or (not is_in_code and self._was_meant_as_call(opening, cursor))
            if not parsed.is_unreadable:
                self._release(parsed, opening.end())
            return
        except Incomplete:
            self._send(section, parsed)
            raise
        self._send(section, parsed)
        self._held = self._held[cursor.place :]
        self._earlier_calls += len(section.calls)
        self._sent = []
        self._is_at_line_start = True

    def _was_meant_as_call(self, opening: Match, cursor: Cursor) -> bool:
        """If not, the text only mentions a marker, or only looks like a call."""
        if opening["bare"]:
            return False
        return self._is_at_line_start or cursor.peek(_STRUCTURE, opening.end()) is not None

    def _send(self, section: Section, parsed: Parsed) -> None:
        for place, call in enumerate(section.calls):
            is_new = place == len(self._sent)
            if is_new:
                self._sent.append(0)
            more = "".join(call.pieces)[self._sent[place] :]
            self._sent[place] += len(more)
            if is_new or more:
                parsed.calls.append(CallPiece(self._earlier_calls + place, call.name, more))

    def _release(self, parsed: Parsed, length: int) -> None:
        text = self._held[:length]
        self._held = self._held[length:]
        parsed.text += text
        self._backticks += text.count("`")
        if visible := text.rstrip(" \t"):
            self._is_at_line_start = visible.endswith("\n")
