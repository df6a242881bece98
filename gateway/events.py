"""These types hold a reply in no protocol's terms: an engine's chunks, and the events that writers encode."""

from typing import Any, Literal

from msgspec import Struct, structs

from gateway.conversation import ToolKind
from gateway.errors import GatewayError

FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "malformed_call"]

# A blank line keeps a heading or a list after a call what it is in Markdown.
CALL_SEPARATOR = "\n\n"


class TokenScore(Struct, array_like=True, gc=False):
    """An engine gives this for each token of a request that asks for logprobs."""

    logprob: float
    top: list[tuple[int, float]] = []  # token id and logprob, likeliest first
    rank: int = 0  # of a prompt's token


class EngineChunk(Struct, array_like=True, omit_defaults=True, gc=False):
    """A chunk has the new tokens of one choice. It crosses the link by position, so add fields only at the end."""

    token_ids: list[int]
    choice: int = 0
    finish_reason: Literal["stop", "length"] | None = None  # with "stop", the last of `token_ids` is an end token
    cached_tokens: int = 0  # read from a choice's first chunk
    logprobs: list[TokenScore] | None = None
    prompt_logprobs: list[TokenScore | None] | None = None
    queued_s: float = 0  # inside the engine, in a first chunk
    cache_writes: int = 0  # the prompt's tokens that it has added to the cache, in a first chunk


class Logprob(Struct, gc=False):
    """This is a token's score as a reply shows it, with bytes in place of ids."""

    token: bytes  # not always whole characters
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[bytes, float]]
    offset: int  # where it starts in the choice's text


class ChoiceTokens(Struct):
    """A writer keeps a choice's tokens here, for a reply that shows more than text."""

    ids: list[int] = []
    cached: int = 0
    prompt_logprobs: list[Any] | None = None  # as vLLM writes them


class Usage(Struct, frozen=True):
    """This counts the tokens of one reply, or of several added together."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0  # among the output tokens
    cache_writes: int = 0  # among the prompt's
    cache_writes_1h: int = 0  # among those, the ones that Claude keeps for an hour
    audio_ms: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        pairs = zip(structs.astuple(self), structs.astuple(other), strict=True)
        return Usage(*(own + others for own, others in pairs))


class Start(Struct, gc=False):
    """This is the first event of a choice."""

    choice: int
    cached_tokens: int = 0
    cache_writes: int = 0


class Text(Struct, gc=False):
    """This event has more of a choice's answer."""

    choice: int
    text: str
    logprobs: list[Logprob] | None = None
    separator: str = ""  # it goes ahead of this text, only where that is joined to the text before a call


class Reasoning(Struct, gc=False):
    """This event has more of a choice's reasoning."""

    choice: int
    text: str
    signature: str | None = None  # it signs the run of reasoning so far, and ends it


class CallStart(Struct, gc=False):
    """This event opens a call, which lasts until an event other than Arguments."""

    choice: int
    index: int
    id: str
    name: str
    kind: ToolKind = "function"
    namespace: str | None = None


class Arguments(Struct, gc=False):
    """This event has more of the open call's JSON, or of its free text."""

    choice: int
    index: int
    text: str


class Finish(Struct, gc=False):
    """This is the last event of a choice."""

    choice: int
    reason: FinishReason
    stop_string: str | None = None


class End(Struct):
    """This event ends a reply in which every choice has finished."""

    usage: Usage


class Failure(Struct):
    """This event ends a reply that has failed, in place of `End`."""

    error: GatewayError


Content = Text | Reasoning | CallStart | Arguments
ChoiceEvent = Start | Content | Finish
Event = ChoiceEvent | End | Failure
