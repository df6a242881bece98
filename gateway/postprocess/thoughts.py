"""Tells a reply's reasoning from its answer, by the markers around the reasoning."""

from typing import Literal, NamedTuple

from gateway.conversation import Parsing
from gateway.formats.reasoning import Markers
from gateway.postprocess.parsed import Parsed, Parser, joined
from gateway.postprocess.stops import open_match


class MarkerIds(NamedTuple):
    end: int | None  # None if the end marker is several tokens
    calls: frozenset[int] = frozenset()  # a call's first token ends a thought too
    restart: int | None = None  # a start marker that is a special token, and so is never just mentioned


class ThoughtParser:
    """One choice's. The answer goes on to `answer_parser`, which reads its calls."""

    def __init__(self, markers: Markers, ids: MarkerIds, parsing: Parsing, answer_parser: Parser | None) -> None:
        self._markers = markers
        # A model that spells a marker out is quoting it. A grammar cannot tell the two apart, and has to be followed.
        self._ids = MarkerIds(None) if parsing.grammar_has_reasoning else ids
        self._is_open = parsing.reasons
        self._answer_parser = answer_parser
        self._state: Literal["start", "thought", "answer"] = "start"
        self._undecided: list[tuple[str, list[int]]] = []
        self._held = ""  # text that may be the start of a marker
        self._has_thought = self._skips_whitespace = self._has_calls = False
        self._has_answer = False
        self._thought: list[str] = []  # kept while it may turn out to be the answer

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        parsed = self._feed(text, token_ids, is_last)
        if self._markers.may_hold_answer and not self._has_thought and not self._has_answer:
            self._thought.append(parsed.reasoning)
            if is_last and self._state == "thought":  # it has skipped its thought, and with it the end marker
                return joined([parsed, self._end_thought("", "".join(self._thought), [], is_last)])
        return parsed

    def _feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        if self._state == "answer" and self._ids.restart in token_ids and not self._has_calls:
            self._state, self._is_open = "start", False
        if self._state == "start":
            return self._begin(text, token_ids, is_last)
        if self._state == "thought":
            return self._think(text, token_ids, is_last)
        return self._take_answer(text, token_ids, is_last)

    def _begin(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        """Waits until the reply's first word shows whether it is a marker."""
        self._undecided.append((text, token_ids))
        seen = "".join(text for text, _ in self._undecided).lstrip()
        start, end = self._markers.start, self._markers.end
        if not is_last and any(marker.startswith(seen) and marker != seen for marker in (start, end)):
            return Parsed()
        undecided, self._undecided = self._undecided, []
        if seen.startswith(start):
            self._state = "thought"
            return self._think(seen.removeprefix(start), [], is_last)
        for place, (_, ids) in enumerate(undecided):
            if self._ids.restart in ids:  # Gemma's start marker, without the word that usually follows it
                self._state = "thought"
                return self._think("".join(text for text, _ in undecided[place + 1 :]), token_ids, is_last)
        if seen.startswith(end) and (not self._is_open or self._ids.end in (None, *token_ids)):
            return self._end_thought("", seen.removeprefix(end), [], is_last)
        self._state = "thought" if self._is_open else "answer"
        *earlier, last = undecided
        return joined([*(self._feed(*each) for each in earlier), self._feed(*last, is_last)])

    def _think(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        if self._answer_parser and not self._ids.calls.isdisjoint(token_ids):
            return self._end_thought("", text, token_ids, is_last)
        if self._ids.end is not None and self._ids.end not in token_ids:
            return Parsed(text)
        thought, end, answer = (self._held + text).partition(self._markers.end)
        if end:
            return self._end_thought(thought, answer, [], is_last)
        cut = len(thought) if is_last else open_match(thought, self._markers.end)
        self._held = thought[cut:]
        return Parsed(thought[:cut])

    def _end_thought(self, thought: str, answer: str, token_ids: list[int], is_last: bool) -> Parsed:
        self._state, self._held, self._has_thought = "answer", "", True
        self._skips_whitespace = not self._has_answer
        return joined([Parsed(thought), self._take_answer(answer, token_ids, is_last)])

    def _take_answer(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        if self._has_thought and self._markers.answer_tags:
            text = self._without_answer_tags(text, is_last)
        if self._skips_whitespace:  # a format that knows a call by its first character would miss it
            text = text.lstrip()
            self._skips_whitespace = not text
        self._has_answer = self._has_answer or bool(text)
        if self._answer_parser is None or not (text or is_last):
            return Parsed(text=text)
        parsed = self._answer_parser.feed(text, token_ids, is_last)
        self._has_calls = self._has_calls or bool(parsed.calls)
        return parsed

    def _without_answer_tags(self, text: str, is_last: bool) -> str:
        text = self._held + text
        for tag in self._markers.answer_tags:
            text = text.replace(tag, "")
        cut = len(text) if is_last else min(open_match(text, tag) for tag in self._markers.answer_tags)
        self._held = text[cut:]
        return text[:cut]


class AfterReasoning:
    """Passes the answer that one parser has told from the reasoning to another, which reads its calls."""

    def __init__(self, reasoning_parser: Parser, answer_parser: Parser) -> None:
        self._reasoning_parser = reasoning_parser
        self._answer_parser = answer_parser

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        parsed = self._reasoning_parser.feed(text, token_ids, is_last)
        return joined([Parsed(parsed.reasoning), self._answer_parser.feed(parsed.text, [], is_last)])
