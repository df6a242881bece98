"""This module splits one choice's output into reasoning, text and calls.

When the parser is fed depends only on the tokens, never on how they were grouped into chunks.
"""

from gateway.conversation import Parsing
from gateway.errors import GatewayError
from gateway.events import CallStart, Content, Reasoning, Text
from gateway.postprocess.calls import CallEvents
from gateway.postprocess.padding import Trimmer
from gateway.postprocess.parsed import CallPiece, Parsed, Parser

# A parser scans all that it has seen again whenever it is fed. So it is fed in batches that grow with the output,
# which keeps the cost of a token level. A batch grows by one token for each of these many.
_TOKENS_OF_CALLS_PER_STEP = 32
_TOKENS_OF_OUTPUT_PER_STEP = 2048


class LeftOutCall:
    """This stands for a further call in a reply that may have only one."""


Found = Content | LeftOutCall


class Splitter:
    """A choice's decoder gives each token to its splitter, which feeds the model's parser and returns tidy events."""

    def __init__(self, choice: int, parsing: Parsing, parser: Parser, call_id_prefix: str) -> None:
        self._choice = choice
        self.parser = parser
        self._must_call = parsing.tool_choice.mode == "required"

        self._unfed_pieces: list[str] = []
        self._unfed_ids: list[int] = []
        self._tokens_fed = 0
        self._tokens_fed_at_last_prose = 0  # prose is reasoning or text

        # This is a set that keeps its order, since a replay must give the same text.
        self._hidden_tokens: dict[str, None] = {}
        self._reasoning = Trimmer(skips_leading_space=True)
        self._text = Trimmer(skips_leading_space=parsing.reasons)
        self._text_after_call = ""
        self._last_call = 0  # its index among the model's calls

        self.calls = CallEvents(choice, parsing, call_id_prefix)
        self.reasoning_tokens = 0
        self.is_unreadable = False

    def push(self, token_id: int, piece: str, is_marker: bool, is_hidden: bool) -> list[Found]:
        """Take one token and its text. The parser sees a token that `is_hidden`, but the client does not."""
        events: list[Found] = []
        if is_marker and self._unfed_pieces:
            events = self._feed()  # parsers want a marker token alone

        self._unfed_ids.append(token_id)
        self._unfed_pieces.append(piece)
        if is_hidden:
            self._hidden_tokens[piece] = None

        tokens_of_calls = self._tokens_fed - self._tokens_fed_at_last_prose
        may_wait = max(tokens_of_calls // _TOKENS_OF_CALLS_PER_STEP, self._tokens_fed // _TOKENS_OF_OUTPUT_PER_STEP)
        is_due = is_marker or len(self._unfed_pieces) > may_wait
        if piece and is_due:
            events += self._feed()
        return events

    def finish(self, is_cut_off: bool) -> list[Found]:
        """Return the choice's last events.

        At a cut-off, what the parser still holds is half a marker or half a call, and stays out of the reply.
        """
        events = self._feed(is_last=not is_cut_off)
        if self.is_unreadable:
            return events

        if not is_cut_off:
            if self._must_call and not self.calls.count:
                message = "The model ended its reply without making the required tool call."
                raise GatewayError(message, 500, "engine_error")
            events += self.calls.close()

        if self.calls.count:
            events += self._release_text_after_call()
        elif rest := self._text.rest():
            events.append(Text(self._choice, rest))
        return events

    def _feed(self, is_last: bool = False) -> list[Found]:
        text = "".join(self._unfed_pieces)
        token_ids = self._unfed_ids
        self._tokens_fed += len(token_ids)
        self._unfed_pieces = []
        self._unfed_ids = []

        parsed = self.parser.feed(text, token_ids, is_last)
        return self._events_for(parsed)

    def _events_for(self, parsed: Parsed) -> list[Found]:
        events: list[Found] = []
        if self.is_unreadable:
            return events
        self.is_unreadable = parsed.is_unreadable

        if parsed.reasoning:
            self._tokens_fed_at_last_prose = self._tokens_fed
            self.reasoning_tokens = self._tokens_fed
            reasoning = self._reasoning.push(self._without_hidden(parsed.reasoning))
            if reasoning:
                events.append(Reasoning(self._choice, reasoning))

        if parsed.begins_answer:
            self._text.begin_exact_text()

        # In a reply that must call a tool, text is only padding, or a marker that the grammar let the model spell out.
        if parsed.text and not self._must_call:
            self._tokens_fed_at_last_prose = self._tokens_fed
            text = self._text.push(self._without_hidden(parsed.text))
            if self.calls.count:
                self._text_after_call += text  # it waits, since the open call may yet go on
            elif text:
                events.append(Text(self._choice, text))

        for piece in parsed.calls:
            self._add_call_events(piece, events)
        return events

    def _add_call_events(self, piece: CallPiece, events: list[Found]) -> None:
        for event in self.calls.take(piece):
            if isinstance(event, CallStart):
                events += self._release_text_after_call()
                self._text.restart()
            events.append(event)

        is_left_out = piece.index >= self.calls.count
        if is_left_out and piece.index > self._last_call:
            events += [*self._release_text_after_call(), LeftOutCall()]
            self._text.restart()
        self._last_call = piece.index

    def _without_hidden(self, text: str) -> str:
        for token in self._hidden_tokens:
            text = text.replace(token, "")
        return text

    def _release_text_after_call(self) -> list[Found]:
        if not self._text_after_call:
            return []
        event = Text(self._choice, self._text_after_call)
        self._text_after_call = ""
        return [event]
