"""The shapes of replies, for the Python client's type hints."""

from typing import Any, Literal, NotRequired, TypedDict


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class _Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str


class _Choice(TypedDict):
    index: int
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "tool_calls", "content_filter"] | None


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None  # None only beside calls
    refusal: None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]


class ChatDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning: str
    reasoning_content: str
    tool_calls: list[dict[str, Any]]


class ChatChoice(_Choice):
    message: ChatMessage


class ChatChunkChoice(_Choice):
    delta: ChatDelta


class CompletionChoice(_Choice):
    text: str


class ChatCompletion(_Envelope):
    choices: list[ChatChoice]
    usage: Usage


class ChatChunk(_Envelope):
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage | None]


class Completion(_Envelope):
    choices: list[CompletionChoice]
    usage: Usage


class CompletionChunk(_Envelope):
    choices: list[CompletionChoice]
    usage: NotRequired[Usage | None]
