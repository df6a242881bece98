"""This module is where a token's way back begins. It takes the engine's chunks, and returns the client's bytes."""

from msgspec.structs import replace

from gateway.captures.transcript import Transcriber
from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError
from gateway.events import End, EngineChunk, Event, Failure, Finish, Start, Text, Usage
from gateway.formats.parsers import Parsers
from gateway.postprocess.choice import ChoiceDecoder
from gateway.postprocess.logprobs import ranked_logprobs
from gateway.postprocess.parsing_choice import ParsingChoiceDecoder
from gateway.postprocess.schema_check import SchemaCheck
from gateway.postprocess.vocabulary import Vocabulary
from gateway.protocols import operation_named


def choice_decoder(index: int, plan: ReplyPlan, vocabulary: Vocabulary, parsers: Parsers | None) -> ChoiceDecoder:
    if plan.parsing and parsers:
        return ParsingChoiceDecoder(index, plan, vocabulary, plan.parsing, parsers.start)
    return ChoiceDecoder(index, plan, vocabulary)


class LocalReply:
    """The stream adapter and the library keep one of these for each reply of a local model.

    Each choice has a decoder that turns its tokens into events. One writer encodes them all in the client's protocol.
    """

    def __init__(self, plan: ReplyPlan, vocabulary: Vocabulary, parsers: Parsers | None = None) -> None:
        self._plan = plan
        self._vocabulary = vocabulary
        self._writer = operation_named(plan.operation).reply.writer(plan)
        self.choices = [choice_decoder(index, plan, vocabulary, parsers) for index in range(plan.choices)]
        self._unfinished_choices = plan.choices

        self._schema_checks: list[SchemaCheck] = []
        if plan.schema or plan.call_schemas:
            self._schema_checks = [SchemaCheck(plan) for _ in self.choices]

        self.transcriber: Transcriber | None = None
        if plan.is_transcribed:
            self.transcriber = Transcriber(plan)

        self.has_output = False  # whether more than opening events has been written
        self.done = False
        self.error: GatewayError | None = None

    def push(self, chunk: EngineChunk) -> list[bytes]:
        """Take one choice's next tokens, and return what to send to the client."""
        choice = self.choices[chunk.choice]
        if self.done or choice.finished:
            return []  # the engine made these tokens before it heard of a stop string

        events: list[Event] = []
        try:
            events = choice.push(chunk)
            if self._schema_checks:
                for event in events:
                    self._schema_checks[chunk.choice].take(event)
        except GatewayError as error:
            return self.fail(error)
        finally:
            if self.transcriber:  # the tokens that a reply fails on are the ones to look at
                self.transcriber.take(chunk, events, choice.output_tokens)

        if self._writer.tokens:
            self._record_tokens(choice, chunk)
        if choice.finished:
            self._finish_choice(events)

        wire: list[bytes] = []
        for event in events:
            try:
                written = self._writer.write(event)
            except GatewayError as error:
                return wire + self.fail(error)
            wire += written
            if written and not self.has_output:
                self.has_output = not isinstance(event, Start)

        self.done = self._unfinished_choices == 0
        return wire

    def _record_tokens(self, choice: ChoiceDecoder, chunk: EngineChunk) -> None:
        """Tell the writer a choice's token ids and its prompt's logprobs, for a reply that shows more than text."""
        tokens = self._writer.tokens[chunk.choice]
        taken = choice.output_tokens - len(tokens.ids)  # the decoder takes no tokens after a stop string
        tokens.ids += chunk.token_ids[:taken]
        tokens.cached = choice.cached_tokens

        alternatives = self._plan.delivery.details.prompt_logprobs
        if chunk.prompt_logprobs and alternatives is not None:
            prompt = self._plan.prompts[chunk.choice // self._plan.n]
            tokens.prompt_logprobs = [
                ranked_logprobs(self._vocabulary, token_id, score, alternatives)
                for token_id, score in zip(prompt.token_ids, chunk.prompt_logprobs, strict=True)
            ]

    def _finish_choice(self, events: list[Event]) -> None:
        """Count a choice as finished. If it is the last one, add the reply's end to its `events`."""
        match events[-2:]:
            case [Text() as last_text, Finish(reason="length")]:
                self._writer.cut_text = last_text

        self._unfinished_choices -= 1
        if self._unfinished_choices == 0:
            events.append(End(self.usage()))

    def expand_prompt(self, length: int, token_ids: list[int] | None = None) -> None:
        """Record the prompt with its images expanded, which only the engine knows.

        The plan is changed in place, since the writer shares it.
        """
        self._plan.prompt_lengths[0] = length
        if self.transcriber:
            self.transcriber.expanded_prompt = token_ids
        if self._plan.prompts and token_ids:
            self._plan.prompts[0] = replace(self._plan.prompts[0], token_ids=token_ids)

    def fail(self, error: GatewayError) -> list[bytes]:
        if self.done:
            return []
        self.done = True
        self.error = error
        return self._writer.write(Failure(error))

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def usage(self) -> Usage:
        # A prompt counts once, however many choices share it.
        first_choices = self.choices[:: self._plan.n]
        return Usage(
            prompt_tokens=sum(self._plan.prompt_lengths),
            cached_tokens=sum(choice.cached_tokens for choice in first_choices),
            output_tokens=sum(choice.output_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
            cache_writes=self.choices[0].cache_writes,
        )
