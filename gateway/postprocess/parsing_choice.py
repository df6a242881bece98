"""One choice's tokens as events, where they may hold reasoning or calls."""

from collections.abc import Callable
from functools import cached_property

from gateway.conversation import Parsing, ReplyPlan
from gateway.events import Content, EngineChunk, Event, Finish, FinishReason, Text
from gateway.postprocess.choice import ChoiceDecoder
from gateway.postprocess.parsed import Parser
from gateway.postprocess.splitter import Splitter
from gateway.postprocess.vocabulary import Vocabulary


class ParsingChoiceDecoder(ChoiceDecoder):
    """Stop strings and logprobs concern only the text, so a stop string never cuts a thought or a call."""

    def __init__(
        self, index: int, plan: ReplyPlan, vocabulary: Vocabulary, parsing: Parsing, start: Callable[[Parsing], Parser]
    ) -> None:
        super().__init__(index, plan, vocabulary)
        self._parsing, self._start_parser = parsing, start

    @cached_property
    def _splitter(self) -> Splitter:
        """Made at the first token, since a parser for many tools takes long to start."""
        call_id_prefix = f"call_{self._plan.id[:20]}{self._index:02x}"
        return Splitter(self._index, self._parsing, self._start_parser(self._parsing), call_id_prefix)

    def push(self, chunk: EngineChunk) -> list[Event]:
        events = [] if self._started else self._start(chunk)
        is_stopped = self._take_tokens(chunk, events)
        if chunk.finish_reason and not is_stopped and not self._splitter.is_unreadable:
            is_stopped = self._pass_on(self._splitter.finish(is_cut_off=chunk.finish_reason == "length"), events)
        self.reasoning_tokens = self._splitter.reasoning_tokens
        if is_stopped or chunk.finish_reason or self._splitter.is_unreadable:
            self._flush_stops(events)
            if self._scores_all and self._held_logprobs:
                events.append(Text(self._index, "", self._held_logprobs))
            reason = "stop" if is_stopped else self._reason(chunk)
            self.finished = True
            events.append(Finish(self._index, reason, self._stops.matched if self._stops else None))
        return events

    def _reason(self, last: EngineChunk) -> FinishReason:
        if self._splitter.is_unreadable:
            return "malformed_call"
        if last.finish_reason == "length":
            return "length"
        return "tool_calls" if self._splitter.calls.count else "stop"

    def _take_tokens(self, chunk: EngineChunk, events: list[Event]) -> bool:
        """Returns whether a stop string ended the choice."""
        for place, token_id in enumerate(chunk.token_ids):
            self.output_tokens += 1
            is_end = chunk.finish_reason == "stop" and place == len(chunk.token_ids) - 1
            is_marker = token_id in self._vocabulary.added_ids
            if chunk.logprobs and (self._scores_all or not (is_marker or is_end)):
                self._held_logprobs.append(self._logprob(token_id, chunk.logprobs[place], 0))
            if is_end:
                break
            is_hidden = token_id in self._hidden_ids and not self._is_in_stop(token_id)
            piece = self._utf8.decode(self._vocabulary[token_id])
            if self._pass_on(self._splitter.push(token_id, piece, is_marker, is_hidden), events):
                return True
            if self._splitter.is_unreadable:
                break
        return False

    def _pass_on(self, contents: list[Content], events: list[Event]) -> bool:
        for content in contents:
            if not isinstance(content, Text):
                self._flush_stops(events)
                self._held_logprobs = self._held_logprobs if self._scores_all else []
                events.append(content)
                continue
            text = content.text
            if self._stops:
                text = self._stops.push(text, may_stop=self.output_tokens > self._plan.min_tokens)
            self._send_text(text, events)
            if self._stops and self._stops.matched:
                return True
        return False

    def _flush_stops(self, events: list[Event]) -> None:
        if self._stops:
            self._send_text(self._stops.flush(), events)

    def _send_text(self, text: str, events: list[Event]) -> None:
        if text := text if self._stops and self._stops.matched else self._without_unhidden(text):
            logprobs, self._held_logprobs = self._held_logprobs, []
            events.append(Text(self._index, text, logprobs or None))
