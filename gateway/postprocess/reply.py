"""A whole reply: every choice's events through the protocol's writer."""

from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError
from gateway.events import End, EngineChunk, Failure, Usage
from gateway.postprocess.choice import ChoiceDecoder
from gateway.postprocess.vocabulary import Vocabulary
from gateway.protocols import PROTOCOLS


class Reply:
    def __init__(self, plan: ReplyPlan, vocabulary: Vocabulary) -> None:
        self._plan = plan
        self._writer = PROTOCOLS[plan.protocol].writer(plan)
        self.choices = [ChoiceDecoder(index, plan, vocabulary) for index in range(plan.choices)]
        self._unfinished = plan.choices
        self.done = False

    def push(self, chunk: EngineChunk) -> list[bytes]:
        """Tokens that the engine made before it heard of a stop string are dropped."""
        choice = self.choices[chunk.choice]
        if self.done or choice.finished:
            return []
        events = choice.push(chunk)
        if choice.finished:
            self._unfinished -= 1
            if not self._unfinished:
                events.append(End(self._usage()))
        wire: list[bytes] = []
        for event in events:
            wire += self._writer.write(event)
        self.done = not self._unfinished
        return wire

    def fail(self, error: GatewayError) -> list[bytes]:
        if self.done:
            return []
        self.done = True
        return self._writer.write(Failure(error))

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(self._plan.prompt_lengths),
            # A prompt counts once, however many choices share it.
            cached_tokens=sum(choice.cached_tokens for choice in self.choices[:: self._plan.n]),
            output_tokens=sum(choice.output_tokens for choice in self.choices),
        )
