"""A draft refers to all that a capture is made from. Making one costs a request nothing, and a thread does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.captures.capture import Capture, CapturedChoice, Transcript
from gateway.captures.chat_form import request_of
from gateway.captures.relayed import relayed_choices
from gateway.conversation import Json
from gateway.preprocess.limits import ModelFacts, settle_sampling
from gateway.preprocess.prepare import EngineRequest
from gateway.protocols import read_conversation
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.endpoint import Incoming
from gateway.usage.outcome import RequestOutcome
from gateway.usage.records import printable

_BYTES_PER_TOKEN = 48  # as a Python number in a list, and as text
# Each setting that bends the choice of a token has the values at which it does not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_tokens"], (None, 0)),
    **dict.fromkeys(["logit_bias", "allowed_token_ids", "bad_words"], (None, [], {})),
    "repetition_penalty": (None, 1),
}


class Draft(ABC):
    @property
    @abstractmethod
    def size(self) -> int:
        """Return about how many bytes it keeps alive."""

    @abstractmethod
    def capture(self, outcome: RequestOutcome, now: float) -> Capture:
        """Make the capture, or raise `GatewayError` if raygate cannot read the request. `now` is when that ended."""


@dataclass(slots=True)
class LocalDraft(Draft):
    prepared: EngineRequest
    vocabulary: str
    fingerprint: str | None
    facts: Callable[[], ModelFacts | None]  # a model that was loaded for this request has them only later
    transcript: Transcript | None = None

    @property
    def size(self) -> int:
        tokens = sum(len(prompt.token_ids) for prompt in self.prepared.prompts)
        if self.transcript:
            tokens += sum(len(choice.token_ids or ()) for choice in self.transcript.choices)
        return tokens * _BYTES_PER_TOKEN + sum(len(image.data) for image in self.prepared.prompts[0].images)

    def capture(self, outcome: RequestOutcome, now: float) -> Capture:
        prompts = self.prepared.prompts
        transcript = self.transcript or Transcript([])
        request = request_of(self.prepared.conversation, [prompt.text for prompt in prompts])
        capture = _capture_of(outcome, now, request, transcript.choices)
        capture.prompt_token_ids = [prompt.token_ids for prompt in prompts]
        if transcript.expanded_prompt:
            capture.prompt_token_ids = [transcript.expanded_prompt]
        capture.vocabulary = self.vocabulary
        capture.fingerprint = self.fingerprint
        capture.is_greedy = self._is_greedy()
        capture.is_cut = prompts[0].is_cut
        capture.has_images = bool(prompts[0].images)
        return capture

    def _is_greedy(self) -> bool:
        facts = self.facts()
        if facts is None or self.prepared.grammar or self.prepared.thinking_budget:
            return False
        settings = settle_sampling(self.prepared.conversation.sampling, 0, facts)
        takes_likeliest = settings.get("temperature") == 0 or settings.get("top_k") == 1
        return takes_likeliest and all(settings.get(name) in values for name, values in _NEUTRAL.items())


@dataclass(slots=True)
class RelayedDraft(Draft):
    incoming: Incoming  # with its history, and as its guards left it
    plan: RelayPlan
    request_bytes: int
    received: Sequence[bytes] = ()

    @property
    def size(self) -> int:
        return 2 * self.request_bytes + sum(map(len, self.received))

    def capture(self, outcome: RequestOutcome, now: float) -> Capture:
        fields = dict(self.incoming.fields)
        conversation = read_conversation(self.incoming.operation, fields, keeps_pdfs=True, refuses=False)
        choices = []
        if outcome.status == 200:
            choices = relayed_choices(self.plan, conversation, self.received)
        return _capture_of(outcome, now, request_of(conversation, []), choices)


def _capture_of(outcome: RequestOutcome, now: float, request: Json, choices: list[CapturedChoice]) -> Capture:
    caller = outcome.caller
    total_s = outcome.ended_at - caller.began_at
    return Capture(
        id=printable(caller.request_id),
        time=now - total_s,
        key=caller.key.name,
        key_id=caller.key.id,
        team=caller.key.team,
        model=outcome.model or "",
        request=request,
        choices=choices,
        status=outcome.status,
        code=outcome.code,
        output_tokens=outcome.usage.output_tokens,
        cost=outcome.cost,
        total_s=total_s,
    )
