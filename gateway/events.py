"""A reply in no protocol's terms: the chunks an engine makes, and the events that writers encode."""

from typing import Any, Literal

from msgspec import Struct, structs

from gateway.conversation import ToolKind
from gateway.errors import GatewayError

FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "malformed_call"]


class TokenScore(Struct, array_like=True, gc=False):
    logprob: float
    top: list[tuple[int, float]] = []  # token id and logprob, likeliest first
    rank: int = 0  # of a prompt's token


class EngineChunk(Struct, array_like=True, omit_defaults=True, gc=False):
    """The new tokens of one choice. It crosses the link by position: add fields only at the end."""

    token_ids: list[int]
    choice: int = 0
    finish_reason: Literal["stop", "length"] | None = None  # with "stop", the last of `token_ids` is an end token
    cached_tokens: int = 0  # read from a choice's first chunk
    logprobs: list[TokenScore] | None = None
    prompt_logprobs: list[TokenScore | None] | None = None
    queued_s: float = 0  # inside the engine, in a first chunk
    cache_writes: int = 0  # the prompt's tokens that it has added to the cache, in a first chunk


class Logprob(Struct, gc=False):
    token: bytes  # not always whole characters
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[bytes, float]]
    offset: int  # where it starts in the choice's text


class ChoiceTokens(Struct):
    """What a choice has had so far, for a reply that shows more than text."""

    ids: list[int] = []
    cached: int = 0
    prompt_logprobs: list[Any] | None = None  # as vLLM writes them


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0  # among the output tokens
    cache_writes: int = 0  # among the prompt's
    cache_writes_1h: int = 0  # among those, the ones that Claude keeps for an hour

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(structs.astuple(self), structs.astuple(other), strict=True)))


class Start(Struct, gc=False):
    choice: int
    cached_tokens: int = 0
    cache_writes: int = 0


class Text(Struct, gc=False):
    choice: int
    text: str
    logprobs: list[Logprob] | None = None


class Reasoning(Struct, gc=False):
    choice: int
    text: str
    signature: str | None = None  # it signs the run of reasoning so far, and ends it


class CallStart(Struct, gc=False):
    """The call lasts until an event other than Arguments."""

    choice: int
    index: int
    id: str
    name: str
    kind: ToolKind = "function"
    namespace: str | None = None


class Arguments(Struct, gc=False):
    """More of the open call's JSON, or of its free text."""

    choice: int
    index: int
    text: str


class Finish(Struct, gc=False):
    choice: int
    reason: FinishReason
    stop_string: str | None = None


class End(Struct):
    """Every choice has finished."""

    usage: Usage


class Failure(Struct):
    error: GatewayError


Content = Text | Reasoning | CallStart | Arguments
ChoiceEvent = Start | Content | Finish
Event = ChoiceEvent | End | Failure
