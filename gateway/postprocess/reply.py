"""A whole reply: every choice's events through the protocol's writer."""

from typing import TYPE_CHECKING

from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError
from gateway.events import End, EngineChunk, Failure, Start, Usage
from gateway.postprocess.choice import ChoiceDecoder
from gateway.postprocess.parsing_choice import ParsingChoiceDecoder
from gateway.postprocess.vocabulary import Vocabulary
from gateway.protocols import operation_named

if TYPE_CHECKING:
    from gateway.formats.vllm_parsers import Parsers


def choice_decoder(index: int, plan: ReplyPlan, vocabulary: Vocabulary, parsers: "Parsers | None") -> ChoiceDecoder:
    if plan.parsing and parsers:
        return ParsingChoiceDecoder(index, plan, vocabulary, plan.parsing, parsers.start)
    return ChoiceDecoder(index, plan, vocabulary)


class Reply:
    def __init__(self, plan: ReplyPlan, vocabulary: Vocabulary, parsers: "Parsers | None" = None) -> None:
        self._plan = plan
        self._writer = operation_named(plan.operation).reply.writer(plan)
        self.choices = [choice_decoder(index, plan, vocabulary, parsers) for index in range(plan.choices)]
        self._unfinished = plan.choices
        self.has_output = False  # more than opening events
        self.done = False
        self.error: GatewayError | None = None

    def push(self, chunk: EngineChunk) -> list[bytes]:
        """Tokens that the engine made before it heard of a stop string are dropped."""
        choice = self.choices[chunk.choice]
        if self.done or choice.finished:
            return []
        try:
            events = choice.push(chunk)
        except GatewayError as error:
            return self.fail(error)
        if choice.finished:
            self._unfinished -= 1
            if not self._unfinished:
                events.append(End(self.usage()))
        wire: list[bytes] = []
        for event in events:
            wire += (written := self._writer.write(event))
            if written and not self.has_output:
                self.has_output = not isinstance(event, Start)
        self.done = not self._unfinished
        return wire

    def expand_prompt(self, length: int) -> None:
        """The prompt's length with its images, which only the engine knows. The writer shares the plan."""
        self._plan.prompt_lengths[0] = length

    def fail(self, error: GatewayError) -> list[bytes]:
        if self.done:
            return []
        self.done, self.error = True, error
        return self._writer.write(Failure(error))

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(self._plan.prompt_lengths),
            # A prompt counts once, however many choices share it.
            cached_tokens=sum(choice.cached_tokens for choice in self.choices[:: self._plan.n]),
            output_tokens=sum(choice.output_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )
