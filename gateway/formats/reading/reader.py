"""This module tells the calls in one choice's answer from its text."""

from contextlib import suppress

import regex

from gateway.conversation import Tool
from gateway.formats.reading.call_group import CallGroup, CallSyntax
from gateway.formats.reading.cursor import Cursor, Incomplete, Match, Memory, Unreadable
from gateway.formats.reading.types import types_by_tool
from gateway.postprocess.parsed import CallPiece, Parsed

# The first of these follows a marker that is meant as a call. The second follows one that a sentence is about.
_STRUCTURE = regex.compile(r"""\s*+(?:(?:\[\s*+)?\{\s*+["']|<[^/]|call:)""")
_SENTENCE = regex.compile(r"[,.:;)] | \w++[ ,.]")
_WORD = regex.compile(r"[\w.-]++")


class _Prose:
    """This follows the text so far, enough to tell whether a call that comes next is only an example."""

    def __init__(self) -> None:
        self.is_empty = True
        self._is_in_fence = False
        self._line_start = ""  # its first visible characters
        self._backticks = 0  # in the line

    @property
    def is_at_line_start(self) -> bool:
        return not self._line_start

    @property
    def is_in_code(self) -> bool:
        return self._is_in_fence or self._backticks % 2 == 1

    def add(self, text: str) -> None:
        if self.is_empty and text.strip():
            self.is_empty = False
        for number, line in enumerate(text.split("\n")):
            if number > 0:
                self._end_line()
            self._line_start = (self._line_start + line).lstrip()[:3]
            self._backticks += line.count("`")

    def _end_line(self) -> None:
        is_fence = self._line_start == "```" and self._backticks % 2 == 1
        if is_fence:
            self._is_in_fence = not self._is_in_fence
        self._line_start = ""
        self._backticks = 0


class CallReader:
    """This parser finds the calls in one choice's answer, for any format that has a `CallSyntax`.

    An open call is read again from its start whenever more of it comes, and only what is new is passed on.
    """

    def __init__(self, syntax: CallSyntax, tools: list[Tool]) -> None:
        self._syntax = syntax
        self._tools = types_by_tool(tools)
        self._held = ""  # from an opening on, or from what may become one
        self._earlier_calls = 0
        self._sent_lengths: list[int] = []  # of the arguments of each call in the held text
        self._memory = Memory()
        self._prose = _Prose()  # since the last call

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        if not self._held and not self._may_open_call(text):
            self._prose.add(text)
            return Parsed(text=text)

        self._held += text
        parsed = Parsed()
        with suppress(Incomplete):
            self._read(parsed, is_growing=not is_last)
        return parsed

    def _may_open_call(self, text: str) -> bool:
        opening = self._syntax.opening.search(text, partial=True)
        return opening is not None and opening.start() < len(text)

    def _read(self, parsed: Parsed, is_growing: bool) -> None:
        """Move as much of the held text into `parsed` as can be told apart."""
        while self._held and not parsed.is_unreadable:
            opening = self._syntax.opening.search(self._held, partial=is_growing)
            if opening is None:
                self._release(parsed, len(self._held))
            elif opening.start() > 0:
                self._release(parsed, opening.start())
            elif opening.partial:
                return
            elif opening["closing"] and self._earlier_calls:
                self._drop(opening.end())  # the marker is left over from a call
            elif opening["closing"] or (opening["bare"] and self._prose.is_in_code):
                self._release(parsed, opening.end())
            else:
                self._read_calls(opening, parsed, is_growing)

    def _read_calls(self, opening: Match, parsed: Parsed, is_growing: bool) -> None:
        """Read the calls that the held text begins with. If it turns out to have none, its opening is only text."""
        is_bare = bool(opening["bare"])
        takes_any_name = not self._prose.is_in_code
        if is_bare:
            takes_any_name = self._prose.is_empty
        group = CallGroup(self._tools, takes_any_name)
        cursor = Cursor(self._held, is_growing, self._memory)

        try:
            self._syntax.read(cursor, group)
        except Unreadable:
            if self._has_sure_call(group, is_bare) or self._was_meant_as_call(opening, cursor):
                parsed.is_unreadable = True
            else:
                self._release(parsed, opening.end())
            return
        except Incomplete:
            if self._has_sure_call(group, is_bare):
                self._send(group, parsed)
            raise

        self._send(group, parsed)
        self._drop(cursor.place)
        self._earlier_calls += len(group.calls)
        self._sent_lengths = []
        self._prose = _Prose()

    def _has_sure_call(self, group: CallGroup, is_bare: bool) -> bool:
        """Return whether unfinished text is surely a call, which takes a marker or the name of an offered tool."""
        if is_bare:
            return any(call.name in self._tools for call in group.calls)
        return bool(group.calls)

    def _was_meant_as_call(self, opening: Match, cursor: Cursor) -> bool:
        """Return whether unreadable text is a broken call. If not, it only mentions a marker or looks like a call."""
        if opening["bare"] or self._prose.is_in_code:
            return False
        if self._prose.is_at_line_start:
            return not cursor.peek(_SENTENCE, opening.end())

        word = cursor.peek(_WORD, opening.end())
        names_tool = word is not None and word[0] in self._tools
        has_structure = cursor.peek(_STRUCTURE, opening.end()) is not None
        return names_tool or has_structure

    def _send(self, group: CallGroup, parsed: Parsed) -> None:
        for place, call in enumerate(group.calls):
            is_new = place == len(self._sent_lengths)
            if is_new:
                self._sent_lengths.append(0)
            arguments = "".join(call.pieces)
            unsent = arguments[self._sent_lengths[place] :]
            self._sent_lengths[place] += len(unsent)
            if is_new or unsent:
                parsed.calls.append(CallPiece(self._earlier_calls + place, call.name, unsent))

    def _release(self, parsed: Parsed, length: int) -> None:
        """Pass the start of the held text on as text."""
        text = self._held[:length]
        parsed.text += text
        self._prose.add(text)
        self._drop(length)

    def _drop(self, length: int) -> None:
        self._held = self._held[length:]
        self._memory = Memory()
