"""These types are a capture as it is stored. They are stored by name, so a new field needs a default."""

from typing import Any

from msgspec import Struct

from gateway.conversation import Json
from gateway.errors import CLIENT_LEFT


class CapturedChoice(Struct, omit_defaults=True):
    message: Json  # the assistant's, in Chat's form
    finish_reason: str | None = None  # None if the reply broke off
    token_ids: list[int] | None = None  # on a local model
    logprobs: list[float] | None = None  # of those tokens, if the request asked for them
    top_logprobs: list[list[tuple[int, float]]] | None = None
    calls_from: int | None = None  # the place of the first token that belongs to a tool call
    prompt_scores: list[tuple[float, int]] | None = None  # in a replay: the logprob and rank of its prompt's last ids


class Transcript(Struct, omit_defaults=True):
    """The stream adapter makes this of a local model's reply."""

    choices: list[CapturedChoice]
    expanded_prompt: list[int] | None = None  # with its images as tokens


class Capture(Struct, omit_defaults=True):
    id: str  # of its request
    time: float  # of that request's arrival
    key: str
    key_id: str
    team: str | None
    model: str
    request: dict[str, Any]  # a body for Chat, or for Completions if it has a `prompt`. It names no model.
    choices: list[CapturedChoice]
    status: int = 200
    code: str | None = None
    output_tokens: int = 0
    cost: float = 0
    total_s: float = 0
    # The rest is known only of a local model.
    prompt_token_ids: list[list[int]] | None = None  # Choice `i` answers prompt `i // n`.
    vocabulary: str | None = None  # a hash of the tokenizer's
    fingerprint: str | None = None  # of the model's version
    is_greedy: bool = False  # each token was the likeliest, with no grammar, penalty or bias in the way
    is_cut: bool = False  # the prompt, to fit the window
    has_images: bool = False

    @property
    def is_finished(self) -> bool:
        return self.status == 200 and bool(self.choices) and all(choice.finish_reason for choice in self.choices)

    @property
    def was_cancelled(self) -> bool:
        return self.status == CLIENT_LEFT
