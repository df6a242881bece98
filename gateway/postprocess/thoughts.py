"""This module tells a reply's reasoning from its answer, by the markers around the reasoning."""

from typing import Literal, NamedTuple

from gateway.conversation import Parsing
from gateway.formats.reasoning import Markers
from gateway.postprocess.padding import indent_in
from gateway.postprocess.parsed import Parsed, Parser, joined
from gateway.postprocess.stops import partial_match_start


class MarkerIds(NamedTuple):
    """These are the tokens at which a `ThoughtParser` begins or ends a thought."""

    end: int | None  # None if the end marker is several tokens
    calls: frozenset[int] = frozenset()  # a call's first token ends a thought too
    restart: int | None = None  # a start marker that is a special token, and so is never just mentioned


class ThoughtParser:
    """This parser takes the reasoning out of one choice's output, and passes the answer to the parser of calls.

    It is in one of three states. At the `start`, it waits for the first word, which shows whether a `thought` or the
    `answer` begins. A thought lasts until its end marker or a call. Only a `restart` token leads out of the answer.
    """

    def __init__(self, markers: Markers, ids: MarkerIds, parsing: Parsing, answer_parser: Parser | None) -> None:
        self._markers = markers
        self._answer_parser = answer_parser
        # A model that spells a marker out is only quoting it, so markers are normally known by their token ids.
        # A grammar cannot tell the two apart, so under one they are known by their text.
        self._ids = ids
        if parsing.grammar_has_reasoning:
            self._ids = MarkerIds(end=None)

        self._state: Literal["start", "thought", "answer"] = "start"
        self._starts_in_thought = parsing.reasons
        self._undecided: list[tuple[str, list[int]]] = []  # what has been fed in the state `start`
        self._held = ""  # text that may be the start of a marker
        self._unclosed_thought: list[str] = []  # kept while it may turn out to be the answer
        self._keeps_whitespace = parsing.keeps_whitespace
        self._padding: str | None = None  # It is set from a thought's end until the answer's first word.
        self._has_ended_thought = False
        self._has_answer = False
        self._has_calls = False

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        parsed = self._feed(text, token_ids, is_last)

        may_be_answer = self._markers.may_hold_answer and not self._has_ended_thought and not self._has_answer
        if may_be_answer:
            self._unclosed_thought.append(parsed.reasoning)
            if is_last and self._state == "thought":
                # The model has skipped its thought, and the end marker with it.
                answer = "".join(self._unclosed_thought)
                return joined([parsed, self._end_thought("", answer, [], is_last)])
        return parsed

    def _feed(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        if self._state == "answer" and self._ids.restart in token_ids and not self._has_calls:
            self._state = "start"
            self._starts_in_thought = False

        if self._state == "start":
            return self._take_start(text, token_ids, is_last)
        if self._state == "thought":
            return self._take_thought(text, token_ids, is_last)
        return self._take_answer(text, token_ids, is_last)

    def _take_start(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        """Wait until the reply's first word shows whether it is a marker, and then leave the state `start`."""
        start = self._markers.start
        end = self._markers.end
        self._undecided.append((text, token_ids))
        seen = _text_of(self._undecided).lstrip()
        may_become_marker = any(marker.startswith(seen) and marker != seen for marker in (start, end))
        if may_become_marker and not is_last:
            return Parsed()

        pieces = self._undecided
        self._undecided = []

        if seen.startswith(start):
            self._state = "thought"
            return self._take_thought(seen.removeprefix(start), [], is_last)

        # Gemma may write the token of its start marker without the word that usually follows it.
        for place, (_, piece_ids) in enumerate(pieces):
            if self._ids.restart in piece_ids:
                self._state = "thought"
                return self._take_thought(_text_of(pieces[place + 1 :]), token_ids, is_last)

        is_spelt_out = self._ids.end is not None and self._ids.end not in token_ids
        is_quoted_in_thought = self._starts_in_thought and is_spelt_out
        if seen.startswith(end) and not is_quoted_in_thought:
            return self._end_thought("", seen.removeprefix(end), [], is_last)

        # The reply begins with no marker, so the prompt decides, and the pieces that have waited are fed again.
        if self._starts_in_thought:
            self._state = "thought"
        else:
            self._state = "answer"
        results = [self._feed(piece, piece_ids, is_last=False) for piece, piece_ids in pieces[:-1]]
        results.append(self._feed(text, token_ids, is_last))
        return joined(results)

    def _take_thought(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        begins_call = self._answer_parser and not self._ids.calls.isdisjoint(token_ids)
        if begins_call:
            return self._end_thought("", text, token_ids, is_last)

        lacks_end_token = self._ids.end is not None and self._ids.end not in token_ids
        if lacks_end_token:
            return Parsed(reasoning=text)

        thought, end, answer = (self._held + text).partition(self._markers.end)
        if end:
            return self._end_thought(thought, answer, [], is_last)

        cut = len(thought)
        if not is_last:
            cut = partial_match_start(thought, self._markers.end)
        self._held = thought[cut:]
        return Parsed(reasoning=thought[:cut])

    def _end_thought(self, thought: str, answer: str, token_ids: list[int], is_last: bool) -> Parsed:
        """Go to the state `answer`, given the last of the thought and the first of the answer."""
        self._state = "answer"
        self._held = ""
        self._has_ended_thought = True
        is_exact = not self._has_answer and self._keeps_whitespace == "all"
        if not self._has_answer and not is_exact:
            self._padding = ""
        return joined(
            [Parsed(reasoning=thought, begins_answer=is_exact), self._take_answer(answer, token_ids, is_last)]
        )

    def _take_answer(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        if self._has_ended_thought and self._markers.answer_tags:
            text = self._without_answer_tags(text, is_last)
        if self._padding is None:
            return self._read_answer(text, token_ids, is_last)

        body = text.lstrip()
        self._padding += text.removesuffix(body)
        start = Parsed()
        if body:
            if self._keeps_whitespace == "indent":
                start = Parsed(text=indent_in(self._padding), begins_answer=True)
            self._padding = None
        # A format may know a call by its first character, so the indent goes around the answer's parser.
        return joined([start, self._read_answer(body, token_ids, is_last)])

    def _read_answer(self, text: str, token_ids: list[int], is_last: bool) -> Parsed:
        if text:
            self._has_answer = True
        elif not is_last:
            return Parsed()
        if self._answer_parser is None:
            return Parsed(text=text)

        parsed = self._answer_parser.feed(text, token_ids, is_last)
        if parsed.calls:
            self._has_calls = True
        return parsed

    def _without_answer_tags(self, text: str, is_last: bool) -> str:
        text = self._held + text
        for tag in self._markers.answer_tags:
            text = text.replace(tag, "")

        cut = len(text)
        if not is_last:
            cut = min(partial_match_start(text, tag) for tag in self._markers.answer_tags)
        self._held = text[cut:]
        return text[:cut]


def _text_of(pieces: list[tuple[str, list[int]]]) -> str:
    return "".join(text for text, _ in pieces)


class AfterReasoning:
    """This parser chains two others. The first takes out the reasoning, and the second reads the calls in the rest."""

    def __init__(self, reasoning_parser: Parser, answer_parser: Parser) -> None:
        self._reasoning_parser = reasoning_parser
        self._answer_parser = answer_parser

    def feed(self, text: str, token_ids: list[int], is_last: bool = False) -> Parsed:
        parsed = self._reasoning_parser.feed(text, token_ids, is_last)
        answer = self._answer_parser.feed(parsed.text, [], is_last)
        return joined([Parsed(reasoning=parsed.reasoning), answer])
