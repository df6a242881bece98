"""Tells the calls in one choice's answer from its text."""

from contextlib import suppress

import regex

from gateway.conversation import Tool
from gateway.formats.reading.cursor import Cursor, Incomplete, Match, Memory, Unreadable
from gateway.formats.reading.section import Section, Syntax
from gateway.formats.reading.types import Types
from gateway.postprocess.calls import by_name
from gateway.postprocess.parsed import CallPiece, Parsed

# What follows a marker that is meant as a call, and what follows one that a sentence is about.
_STRUCTURE = regex.compile(r"""\s*+(?:(?:\[\s*+)?\{\s*+["']|<[^/]|call:)""")
_SENTENCE = regex.compile(r"[,.:;)] | \w++[ ,.]")
_WORD = regex.compile(r"[\w.-]++")


class _Prose:
    """Follows the text so far, as far as it tells whether a call that comes next is only an example."""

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
        self.is_empty = self.is_empty and not text.strip()
        for number, line in enumerate(text.split("\n")):
            if number > 0:
                self._is_in_fence ^= self._line_start == "```" and self._backticks % 2 == 1
                self._line_start = ""
                self._backticks = 0
            self._line_start = (self._line_start + line).lstrip()[:3]
            self._backticks += line.count("`")


class CallReader:
    """An open call is read again from its start whenever more of it comes, and only what is new is passed on."""

    def __init__(self, syntax: Syntax, tools: list[Tool]) -> None:
        self._syntax = syntax
        self._tools = {name: Types.of(tool.parameters) for name, tool in by_name(tools).items()}
        self._held = ""  # from an opening on, or from what may become one
        self._earlier_calls = 0
        self._sent: list[int] = []  # for each call in the held text, how much of its arguments
        self._memory = Memory()
        self._prose = _Prose()  # since the last call

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        self._held += text
        parsed = Parsed()
        self._read(parsed, is_growing=not is_last)
        return parsed

    def _read(self, parsed: Parsed, is_growing: bool) -> None:
        with suppress(Incomplete):
            while self._held and not parsed.is_unreadable:
                opening = self._syntax.opening.search(self._held, partial=is_growing)
                if opening is None or opening.start() > 0:
                    self._release(parsed, opening.start() if opening else len(self._held))
                elif opening.partial:
                    return
                else:
                    self._read_from(opening, parsed, is_growing)

    def _read_from(self, opening: Match, parsed: Parsed, is_growing: bool) -> None:
        is_bare = bool(opening["bare"])
        if opening["closing"] and self._earlier_calls:
            self._drop(opening.end())
            return
        if opening["closing"] or (is_bare and self._prose.is_in_code):
            self._release(parsed, opening.end())
            return
        section = Section(self._tools, takes_any_name=self._prose.is_empty if is_bare else not self._prose.is_in_code)
        cursor = Cursor(self._held, is_growing, self._memory)
        try:
            self._syntax.read(cursor, section)
        except Unreadable:
            parsed.is_unreadable = self._is_sure(section, is_bare) or self._was_meant_as_call(opening, cursor)
            if not parsed.is_unreadable:
                self._release(parsed, opening.end())
            return
        except Incomplete:
            if self._is_sure(section, is_bare):
                self._send(section, parsed)
            raise
        self._send(section, parsed)
        self._drop(cursor.place)
        self._earlier_calls += len(section.calls)
        self._sent = []
        self._prose = _Prose()

    def _is_sure(self, section: Section, is_bare: bool) -> bool:
        """With no marker and no name that was offered, only a whole call counts as one."""
        return any(not is_bare or call.name in self._tools for call in section.calls)

    def _was_meant_as_call(self, opening: Match, cursor: Cursor) -> bool:
        """If not, the text only mentions a marker, or only looks like a call."""
        if opening["bare"] or self._prose.is_in_code:
            return False
        if self._prose.is_at_line_start:
            return not cursor.peek(_SENTENCE, opening.end())
        word = cursor.peek(_WORD, opening.end())
        return bool(cursor.peek(_STRUCTURE, opening.end()) or (word and word[0] in self._tools))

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
        parsed.text += text
        self._prose.add(text)
        self._drop(length)

    def _drop(self, length: int) -> None:
        self._held = self._held[length:]
        self._memory = Memory()
