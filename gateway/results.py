"""These are the shapes of replies, for the Python client's type hints."""

from typing import Any, Literal, NotRequired, TypedDict


class PromptTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: NotRequired[int]


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Transcript(TypedDict):
    text: str  # the subtitles, if the format is `srt` or `vtt`
    usage: NotRequired[dict[str, Any]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[dict[str, Any]]]


class ChatUsage(TypedDict):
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
    system_fingerprint: NotRequired[str]
    prompt_token_ids: NotRequired[list[int] | None]
    prompt_logprobs: NotRequired[list[Any] | None]


class _ChoiceFields(TypedDict):
    index: int
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "tool_calls", "content_filter", "function_call"] | None
    stop_reason: NotRequired[str | None]
    token_ids: NotRequired[list[int] | None]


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


class ChatChoice(_ChoiceFields):
    message: ChatMessage


class ChatChunkChoice(_ChoiceFields):
    delta: ChatDelta


class CompletionChoice(_ChoiceFields):
    text: str
    prompt_token_ids: NotRequired[list[int] | None]
    prompt_logprobs: NotRequired[list[Any] | None]


class ChatCompletion(_Envelope):
    choices: list[ChatChoice]
    usage: ChatUsage


class ChatChunk(_Envelope):
    choices: list[ChatChunkChoice]
    usage: NotRequired[ChatUsage | None]


class Completion(_Envelope):
    choices: list[CompletionChoice]
    usage: ChatUsage


class CompletionChunk(_Envelope):
    choices: list[CompletionChoice]
    usage: NotRequired[ChatUsage | None]


# The types below name the top-level fields. What is inside them is as the protocol's own reference describes it.
Object = dict[str, Any]


class Response(TypedDict):
    id: str
    object: str
    created_at: int
    model: str
    status: str
    output: list[Object]
    usage: Object | None
    error: Object | None
    incomplete_details: Object | None
    previous_response_id: str | None
    store: bool


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Object]
    stop_reason: str
    stop_sequence: str | None
    usage: Object


class GeneratedContent(TypedDict):
    candidates: list[Object]
    modelVersion: str
    responseId: str
    usageMetadata: NotRequired[Object]


class InfillResult(TypedDict):
    content: str
    stop: bool
    stop_type: NotRequired[str]
    tokens_evaluated: NotRequired[int]
    tokens_predicted: NotRequired[int]
    truncated: NotRequired[bool]


class Embeddings(TypedDict):
    object: str
    model: str
    data: list[Object]
    usage: Object


class Scores(_Envelope):
    data: list[Object]
    usage: Object


class ContentEmbedding(TypedDict):
    embedding: Object


class ContentEmbeddings(TypedDict):
    embeddings: list[Object]


class Ranking(TypedDict):
    results: list[Object]
    usage: NotRequired[Object]


class Images(TypedDict):
    created: int
    data: list[Object]


class TokenCount(TypedDict, total=False):
    input_tokens: int
    totalTokens: int  # Gemini's name for it


class Tokens(TypedDict):
    count: int
    max_model_len: int | None
    token_strs: list[str] | None
    tokens: list[int]


class Detokenized(TypedDict):
    prompt: str
    content: str  # the same, under llama.cpp's name


class Deletion(TypedDict):
    id: str
    object: str
    deleted: bool


class ListPage(TypedDict):
    object: str
    data: list[Object]
    has_more: bool
    first_id: str | None
    last_id: str | None


class Model(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None


class Models(TypedDict):
    object: str
    data: list[Model]


class Props(TypedDict):
    default_generation_settings: Object
    total_slots: int
    model_alias: str
    chat_template: str
    modalities: dict[str, bool]


class Health(TypedDict):
    status: Literal["ok", "unavailable"]
    problems: list[str]
    ready_replicas: dict[str, int]
    fast_path: bool
    config_error: str | None
    store: Literal["ok", "down", "damaged", "off"]
    upstreams: dict[str, Literal["ok", "resting", "failing"]]
    warnings: NotRequired[list[str]]


class LastFailure(TypedDict):
    time: float
    cause: str
    backend: NotRequired[str]  # an upstream's host and port


class BudgetUse(TypedDict):
    key: str | None  # None for a team's own budget
    team: str | None
    per: Literal["day", "week", "month"]
    tokens: int | None
    cost: float | None
    used_tokens: int
    used_cost: float
    left_tokens: int | None
    left_cost: float | None
    renews_at: int


class UsageReport(TypedDict):
    by: list[str]
    since: float | None  # the time that it covers, in Unix seconds
    until: float | None
    rows: list[Object]
    budgets: list[BudgetUse]
    incomplete: bool  # some records wait, since the store takes no writes
