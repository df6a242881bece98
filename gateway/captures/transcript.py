"""A `Transcriber` writes down a local reply for its capture, beside the client's own writer."""

from dataclasses import dataclass, field

from gateway.captures.capture import CapturedChoice, Transcript
from gateway.captures.chat_form import assistant_message
from gateway.conversation import ReplyPlan
from gateway.events import Arguments, CallStart, EngineChunk, Event, Finish, Reasoning, Text, TokenScore
from gateway.protocols.common.parts import WholeChoice


@dataclass(slots=True)
class _Choice:
    awaits_echo: bool  # its first text is then the prompt
    whole: WholeChoice = field(default_factory=WholeChoice)
    is_finished: bool = False
    token_ids: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    prose_tokens: int = 0  # up to its last text before any call
    has_call: bool = False
    prompt_scores: list[tuple[float, int]] | None = None


class Transcriber:
    def __init__(self, plan: ReplyPlan) -> None:
        self._scored_tokens = plan.scored_tokens
        self._choices = [_Choice(awaits_echo=bool(plan.echoes)) for _ in range(plan.choices)]
        self.expanded_prompt: list[int] | None = None

    def take(self, chunk: EngineChunk, events: list[Event], output_tokens: int) -> None:
        """Note a chunk and the events that it became. Its choice has `output_tokens` now, and none after a stop."""
        choice = self._choices[chunk.choice]
        taken = output_tokens - len(choice.token_ids)
        choice.token_ids += chunk.token_ids[:taken]
        if chunk.logprobs:
            choice.scores += chunk.logprobs[:taken]
        if chunk.prompt_logprobs and self._scored_tokens:
            last = chunk.prompt_logprobs[-self._scored_tokens :]
            choice.prompt_scores = [(score.logprob, _rank_of(score)) for score in last if score]

        choice.has_call = choice.has_call or any(isinstance(event, CallStart) for event in events)
        for event in events:
            self._take_event(choice, event)

    def transcript(self) -> Transcript:
        return Transcript([_captured(choice) for choice in self._choices], self.expanded_prompt)

    def _take_event(self, choice: _Choice, event: Event) -> None:
        if isinstance(event, Text) and choice.awaits_echo:
            choice.awaits_echo = False
        elif isinstance(event, Text | Reasoning | CallStart | Arguments):
            choice.whole.add(event)
            # A call's markup is held back, so no event shows where it begins. It begins after the last text.
            if not choice.has_call:
                choice.prose_tokens = len(choice.token_ids)
        elif isinstance(event, Finish):
            choice.whole.finish(event)
            choice.is_finished = True


def _rank_of(score: TokenScore) -> int:
    """Of tokens that tie, as they often do in 16 bits, vLLM ranks none first."""
    if score.top and score.logprob >= score.top[0][1]:
        return 1
    return score.rank


def _captured(choice: _Choice) -> CapturedChoice:
    captured = CapturedChoice(assistant_message(choice.whole), token_ids=choice.token_ids)
    captured.prompt_scores = choice.prompt_scores
    if choice.is_finished:
        captured.finish_reason = choice.whole.reason
    if choice.has_call:
        captured.calls_from = choice.prose_tokens
    if choice.scores:
        captured.logprobs = [score.logprob for score in choice.scores]
    if any(score.top for score in choice.scores):
        captured.top_logprobs = [score.top for score in choice.scores]
    return captured
