"""Splits one choice's output into reasoning, text and calls.

When the parser is fed depends only on the tokens, never on how they were grouped into chunks.
"""

from gateway.conversation import Parsing
from gateway.errors import GatewayError
from gateway.events import CallStart, Content, Reasoning, Text
from gateway.postprocess.calls import Calls
from gateway.postprocess.parsed import Parsed, Parser

# Parsers rescan all that they have seen. Feeding them in batches that grow with it keeps the cost of a token level.
_BATCH_SHARE_IN_CALLS = 32
_BATCH_SHARE_IN_PROSE = 2048


class _Trimmer:
    """Holds back trailing whitespace, which may only be padding ahead of a marker."""

    def __init__(self) -> None:
        self.skips_leading = False
        self.held = ""

    def push(self, text: str) -> str:
        text = text.lstrip() if self.skips_leading else text
        body = text.rstrip()
        if not body:
            self.held += text
            return ""
        released, self.held, self.skips_leading = self.held + body, text[len(body) :], False
        return released

    def restart(self) -> None:
        self.held, self.skips_leading = "", True


class Splitter:
    def __init__(self, choice: int, parsing: Parsing, parser: Parser, call_id_prefix: str) -> None:
        self._choice = choice
        self._parser = parser
        self._must_call = parsing.tool_choice.mode == "required"
        self.calls = Calls(choice, parsing, call_id_prefix)
        self._pieces: list[str] = []  # that the parser has not had yet
        self._token_ids: list[int] = []
        self._fed = 0
        self._fed_at_last_prose = 0
        self._text_after_call = ""
        self._hidden: dict[str, None] = {}  # in a fixed order, since a replay must give the same text
        self._reasoning, self._text = _Trimmer(), _Trimmer()
        self._reasoning.skips_leading = True
        self._text.skips_leading = parsing.reasons
        self.reasoning_tokens = 0
        self.is_unreadable = False

    def push(self, token_id: int, piece: str, is_marker: bool, is_hidden: bool) -> list[Content]:
        """Parsers want a marker token alone. One that `is_hidden` is kept out of the text."""
        events = self._feed() if is_marker and self._pieces else []
        self._token_ids.append(token_id)
        self._pieces.append(piece)
        if is_hidden:
            self._hidden[piece] = None
        batch = max((self._fed - self._fed_at_last_prose) // _BATCH_SHARE_IN_CALLS, self._fed // _BATCH_SHARE_IN_PROSE)
        if piece and (is_marker or len(self._pieces) > batch):
            events += self._feed()
        return events

    def finish(self, is_cut_off: bool) -> list[Content]:
        """At a cut-off, what the parser still holds is half a marker or half a call, and stays out of the reply."""
        events = self._feed(is_last=not is_cut_off)
        if self.is_unreadable:
            return events
        if not is_cut_off:
            if self._must_call and not self.calls.count:
                message = "The model ended its reply without making the required tool call."
                raise GatewayError(message, 500, "engine_error")
            events += self.calls.close()
        if self.calls.count:
            return events + self._release_text_after_call()
        return [*events, Text(self._choice, self._text.held)] if self._text.held else events

    def _feed(self, is_last: bool = False) -> list[Content]:
        text = "".join(self._pieces)
        token_ids = self._token_ids
        self._fed += len(token_ids)
        self._pieces = []
        self._token_ids = []
        return self._take(self._parser.feed(text, token_ids, is_last))

    def _take(self, parsed: Parsed) -> list[Content]:
        events: list[Content] = []
        if self.is_unreadable:
            return events
        self.is_unreadable = parsed.is_unreadable
        if parsed.reasoning:
            self._fed_at_last_prose = self.reasoning_tokens = self._fed
            if text := self._reasoning.push(self._visible(parsed.reasoning)):
                events.append(Reasoning(self._choice, text))
        # In a forced reply, text is only padding, or a marker that the grammar let the model spell out.
        if parsed.text and not self._must_call:
            self._fed_at_last_prose = self._fed
            events += self._take_text(self._visible(parsed.text))
        for piece in parsed.calls:
            events += self._around_calls(self.calls.take(piece))
        return events

    def _visible(self, text: str) -> str:
        for marker in self._hidden:
            text = text.replace(marker, "")
        return text

    def _take_text(self, text: str) -> list[Content]:
        text = self._text.push(text)
        if self.calls.count:
            self._text_after_call += text  # the open call may yet go on
            return []
        return [Text(self._choice, text)] if text else []

    def _around_calls(self, call_events: list[Content]) -> list[Content]:
        events: list[Content] = []
        for event in call_events:
            if isinstance(event, CallStart):
                events += self._release_text_after_call()
                self._text.restart()
            events.append(event)
        return events

    def _release_text_after_call(self) -> list[Content]:
        text, self._text_after_call = self._text_after_call, ""
        return [Text(self._choice, text)] if text else []
