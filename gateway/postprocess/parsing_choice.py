"""This module turns one choice's tokens into events, for a reply that may hold reasoning or calls."""

from collections.abc import Callable
from functools import cached_property

from gateway.conversation import Parsing, ReplyPlan
from gateway.events import CALL_SEPARATOR, CallStart, EngineChunk, Event, Finish, FinishReason, Logprob, Reasoning, Text
from gateway.postprocess.choice import ChoiceDecoder
from gateway.postprocess.parsed import Parser
from gateway.postprocess.splitter import Found, LeftOutCall, Splitter
from gateway.postprocess.stops import PaddingScanner
from gateway.postprocess.text_logprobs import TextLogprobs
from gateway.postprocess.vocabulary import Vocabulary


class ParsingChoiceDecoder(ChoiceDecoder):
    """This decoder splits a choice into reasoning, text and calls before it looks for stop strings.

    Stop strings and logprobs concern only the text, so a stop string never cuts a thought or a call.
    """

    def __init__(
        self,
        index: int,
        plan: ReplyPlan,
        vocabulary: Vocabulary,
        parsing: Parsing,
        start_parser: Callable[[Parsing], Parser],
    ) -> None:
        super().__init__(index, plan, vocabulary)
        if plan.delivery.stop and parsing.tools:
            self._stops = PaddingScanner(plan.delivery.stop, plan.delivery.include_stop)
        self._parsing = parsing
        self._start_parser = start_parser
        self._text_logprobs: TextLogprobs | None = None
        self._separator: str | None = None  # for the next text. It is None until there has been text.
        self._follows_left_out_call = False

    @cached_property
    def _splitter(self) -> Splitter:
        """Make the splitter only at the first token, since a parser for many tools takes long to start."""
        call_id_prefix = f"call_{self._plan.id[:20]}{self._index:02x}"
        parser = self._start_parser(self._parsing)
        return Splitter(self._index, self._parsing, parser, call_id_prefix)

    def push(self, chunk: EngineChunk) -> list[Event]:
        events: list[Event] = []
        if not self._started:
            events = self._start(chunk)
        splitter = self._splitter

        met_stop_string = self._take_tokens(chunk, events)
        if chunk.finish_reason and not met_stop_string and not splitter.is_unreadable:
            last_contents = splitter.finish(is_cut_off=chunk.finish_reason == "length")
            met_stop_string = self._send(last_contents, events)
        self.reasoning_tokens = splitter.reasoning_tokens

        if met_stop_string:
            self._finish("stop", events)
        elif splitter.is_unreadable:
            self._finish("malformed_call", events)
        elif chunk.finish_reason == "stop" and splitter.calls.count:
            self._finish("tool_calls", events)
        elif chunk.finish_reason:
            self._finish(chunk.finish_reason, events)
        return events

    def _take_tokens(self, chunk: EngineChunk, events: list[Event]) -> bool:
        """Add the events for a chunk's tokens to `events`, and return whether a stop string has ended the choice."""
        splitter = self._splitter
        for place, token_id in enumerate(chunk.token_ids):
            self.output_tokens += 1
            is_end_token = chunk.finish_reason == "stop" and place == len(chunk.token_ids) - 1
            if is_end_token:
                if chunk.logprobs and self._scores_every_token:
                    self._held_logprobs.append(self._logprobs.for_token(token_id, chunk.logprobs[place], 0))
                break

            is_marker = token_id in self._vocabulary.added_ids
            is_hidden = token_id in self._hidden_ids and not self._reveal_for_stop(token_id)
            piece = self._utf8.decode(self._vocabulary[token_id])
            if chunk.logprobs:
                self._hold_logprob(self._logprobs.for_token(token_id, chunk.logprobs[place], 0), piece, is_hidden)

            contents = splitter.push(token_id, piece, is_marker, is_hidden)
            met_stop_string = self._send(contents, events)
            if met_stop_string:
                return True
            if splitter.is_unreadable:
                break
        return False

    def _hold_logprob(self, logprob: Logprob, piece: str, is_hidden: bool) -> None:
        if self._scores_every_token:
            self._held_logprobs.append(logprob)
            return
        if self._text_logprobs is None:
            self._text_logprobs = TextLogprobs(self._splitter.parser)
            self._splitter.parser = self._text_logprobs
        self._text_logprobs.add(logprob, piece, is_hidden)

    def _send(self, contents: list[Found], events: list[Event]) -> bool:
        """Add what the splitter has found to `events`, and return whether its text has a stop string."""
        for content in contents:
            if not isinstance(content, Text):
                # A stop string cannot reach across a thought or a call.
                self._flush_stops(events)
                if isinstance(self._stops, PaddingScanner) and not isinstance(content, Reasoning):
                    self._stops.follow_call()
                if isinstance(content, LeftOutCall):
                    self._follows_left_out_call = self._separator == ""
                    continue
                if isinstance(content, CallStart) and self._separator is not None:
                    self._separator = CALL_SEPARATOR
                events.append(content)
            elif self._stops:
                text = self._stops.push(content.text, may_stop=self.output_tokens > self._plan.min_tokens)
                self._send_text(text, events)
                if self._stops.matched:
                    return True
            else:
                self._send_text(content.text, events)
        return False

    def _send_text(self, text: str, events: list[Event]) -> None:
        if self._revealed:
            met_stop_string = self._stops and self._stops.matched
            if not met_stop_string:
                text = self._without_revealed(text)
        if not text:
            return

        logprobs = None
        if self._text_logprobs:
            logprobs = self._text_logprobs.release(text) or None
        elif self._held_logprobs:
            logprobs = self._held_logprobs
            self._held_logprobs = []
        if self._follows_left_out_call:  # every protocol joins this text to the last
            self._follows_left_out_call = False
            text = CALL_SEPARATOR + text
        events.append(Text(self._index, text, logprobs, self._separator or ""))
        self._separator = ""

    def _flush_stops(self, events: list[Event]) -> None:
        if self._stops:
            self._send_text(self._stops.flush(), events)

    def _finish(self, reason: FinishReason, events: list[Event]) -> None:
        self._flush_stops(events)
        if self._scores_every_token and self._held_logprobs:
            events.append(Text(self._index, "", self._held_logprobs))

        stop_string = None
        if self._stops:
            stop_string = self._stops.matched
        self.finished = True
        events.append(Finish(self._index, reason, stop_string))
