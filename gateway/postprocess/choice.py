"""One choice's tokens as events."""

import codecs

from gateway.conversation import Json, Prompt, ReplyPlan
from gateway.events import EngineChunk, Event, Finish, Logprob, Start, Text, TokenScore
from gateway.postprocess.stops import IndentScanner, StopScanner
from gateway.postprocess.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChoiceDecoder:
    """Works a token at a time, so the result does not depend on how tokens were grouped into chunks."""

    def __init__(self, index: int, plan: ReplyPlan, vocabulary: Vocabulary) -> None:
        delivery = plan.delivery
        self._index = index
        self._plan = plan
        self._vocabulary = vocabulary
        self._hidden_ids = vocabulary.special_ids if delivery.skip_special_tokens else frozenset()
        self._utf8 = _Utf8Decoder("replace")
        self._stops = StopScanner(delivery.stop, delivery.include_stop) if delivery.stop else None
        if delivery.min_indent:
            self._stops = IndentScanner(delivery.stop, delivery.min_indent)
        self._scores_all = delivery.details.token_ids  # so that logprobs and ids pair up
        self._unhidden: set[str] = set()
        self._started = False
        self._decoded_length = 0
        self._released_length = 0
        self._held_logprobs: list[Logprob] = []
        self.finished = False
        self.cached_tokens = self.cache_writes = 0
        self.output_tokens = 0
        self.reasoning_tokens = 0

    def push(self, chunk: EngineChunk) -> list[Event]:
        events = [] if self._started else self._start(chunk)
        if self._plan.echo_only:
            self.finished = True
            return [*events, Finish(self._index, "length")]
        text = self._decode(chunk)
        stop_string = self._stops.matched if self._stops else None
        reason = "stop" if stop_string else chunk.finish_reason
        if reason and self._stops:
            text += self._stops.flush()
        if self._unhidden and not stop_string:
            text = self._without_unhidden(text)
        self._released_length += len(text)
        logprobs = (
            self._release_logprobs(bool(reason) and (self._scores_all or not stop_string))
            if self._held_logprobs
            else None
        )
        if text or logprobs:
            events.append(Text(self._index, text, logprobs))
        if reason:
            self.finished = True
            events.append(Finish(self._index, reason, stop_string))
        return events

    def _start(self, chunk: EngineChunk) -> list[Event]:
        self._started = True
        self.cached_tokens = chunk.cached_tokens
        self.cache_writes = chunk.cache_writes if self._plan.delivery.shows_cache_writes else 0
        start = Start(self._index, chunk.cached_tokens, self.cache_writes)
        if not self._plan.echoes:
            return [start]
        prompt = self._plan.echoes[self._index // self._plan.n]
        self._decoded_length = self._released_length = len(prompt.text)
        logprobs = (
            self._prompt_logprobs(prompt, chunk.prompt_logprobs)
            if chunk.prompt_logprobs and self._plan.echo_logprobs is not None
            else None
        )
        return [start, Text(self._index, prompt.text, logprobs)]

    def _decode(self, chunk: EngineChunk) -> str:
        token_ids, stops = chunk.token_ids, self._stops
        shows_end_token = self._plan.delivery.include_stop and not self._plan.schema  # which it would break
        drops_end_token = chunk.finish_reason == "stop" and not shows_end_token
        text = ""
        for place, token_id in enumerate(token_ids):
            self.output_tokens += 1
            is_dropped = drops_end_token and place == len(token_ids) - 1
            if is_dropped and not self._scores_all:
                break
            is_hidden = is_dropped or (token_id in self._hidden_ids and not self._is_in_stop(token_id))
            piece = "" if is_hidden else self._utf8.decode(self._vocabulary[token_id])
            if chunk.logprobs:
                self._held_logprobs.append(self._logprob(token_id, chunk.logprobs[place], self._decoded_length))
                self._decoded_length += len(piece)
            if stops is None:
                text += piece
                continue
            text += stops.push(piece, may_stop=self.output_tokens > self._plan.min_tokens)
            if stops.matched:
                break
        return text

    def _is_in_stop(self, token_id: int) -> bool:
        """The scanner must see a special token that a stop string has."""
        text = self._vocabulary[token_id].decode()
        if is_in_stop := any(text in stop for stop in self._plan.delivery.stop):
            self._unhidden.add(text)
        return is_in_stop

    def _without_unhidden(self, text: str) -> str:
        for each in self._unhidden:
            text = text.replace(each, "")
        return text

    def _release_logprobs(self, all_of_them: bool) -> list[Logprob]:
        """A token's logprob goes out with its text, so those of a stop string never do."""
        ready = [each for each in self._held_logprobs if all_of_them or each.offset < self._released_length]
        del self._held_logprobs[: len(ready)]
        return ready

    def _prompt_logprobs(self, prompt: Prompt, scores: list[TokenScore | None]) -> list[Logprob]:
        utf8, length, logprobs = _Utf8Decoder("replace"), 0, []
        for token_id, score in zip(prompt.token_ids, scores, strict=True):
            logprobs.append(logprob := self._logprob(token_id, score, length))
            logprob.top = logprob.top if self._plan.echo_logprobs == -1 else logprob.top[: self._plan.echo_logprobs]
            length += len(utf8.decode(self._vocabulary[token_id]))
        # The tokenizer may have put BOS or a space ahead of the caller's text.
        for logprob in logprobs:
            logprob.offset = max(0, logprob.offset - (length - len(prompt.text)))
        return logprobs

    def ranked(self, token_id: int, score: TokenScore, count: int) -> dict[str, Json]:
        """A prompt's token and its `count` likeliest alternatives, as vLLM writes them."""
        top = score.top if count < 0 else score.top[:count]
        scores = [(token_id, score.logprob, score.rank), *((*each, rank) for rank, each in enumerate(top, 1))]
        return {
            str(id): {
                "logprob": max(_LOWEST_LOGPROB, logprob),
                "rank": rank,
                "decoded_token": self._vocabulary[id].decode(errors="replace"),
            }
            for id, logprob, rank in scores
        }

    def _logprob(self, token_id: int, score: TokenScore | None, offset: int) -> Logprob:
        if score is None:
            return Logprob(self._shown(token_id), None, [], offset)
        top = [(self._shown(other), max(_LOWEST_LOGPROB, logprob)) for other, logprob in score.top]
        return Logprob(self._shown(token_id), max(_LOWEST_LOGPROB, score.logprob), top, offset)

    def _shown(self, token_id: int) -> bytes:
        return b"token_id:%d" % token_id if self._plan.delivery.details.ids_for_tokens else self._vocabulary[token_id]
