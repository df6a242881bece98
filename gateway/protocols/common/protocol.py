"""A protocol supplies these types, and shared code learns from them all that it knows of the protocol."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from pydantic import BaseModel

from gateway.conversation import Conversation, Json, Task
from gateway.pooling.batch import Batch
from gateway.protocols.common.reply_format import ReplyFormat
from gateway.protocols.upstream.format import RelayFormat, UpstreamApi
from gateway.speech.transcript import Dictation


@dataclass(frozen=True, slots=True)
class TokenCounting:
    """This describes the routes that count a request's tokens and run no model."""

    paths: tuple[str, ...]
    body: Callable[[int], Json] = lambda count: {"input_tokens": count}


@dataclass(frozen=True, slots=True)
class Operation:
    """An operation is one kind of request that runs a model, such as a chat or an embedding."""

    name: str
    _: KW_ONLY
    routes: Mapping[str, Json]  # each POST path, with the request fields that it implies
    reply: ReplyFormat
    span_name: str  # OpenTelemetry's name for such an operation
    task: Task | None = None  # of the local models that serve it; None if only an upstream can
    read: Callable[[Json], Conversation] | None = None  # for the task `generate`
    read_batch: Callable[[Json], Batch] | None = None  # for the tasks `embed` and `rerank`
    read_dictation: Callable[[Json], Dictation] | None = None  # for the task `transcribe`, whose body is a form
    input_param: str = "input"  # the field that an error about the prompt names
    request_model: type[BaseModel] | None = None  # for /openapi.json
    counting: TokenCounting | None = None
    relay: RelayFormat | None = None  # None if no upstream serves it as it is
    query_fields: Mapping[str, str] = field(default_factory=dict)  # query parameters that replace an implied field
    stream_fields: Json = field(default_factory=lambda: {"stream": True})  # those that ask for SSE
    user_fields: tuple[tuple[str, ...], ...] = (("safety_identifier",), ("user",))  # where it names its end user
    probe: Json | None = None  # the fields of a tiny request, with which a batch asks whether a model is up
    has_default_model: bool = False  # its clients may name no model
    takes_form: bool = False  # a multipart body
    has_audio: bool = False  # in its request or its reply, which need not be JSON
    makes_images: bool = False
    is_stored: bool = False  # in the store of responses


class ListedModel(NamedTuple):
    name: str
    created: int
    window: int | None = None
    task: Task = "generate"
    root: str | None = None  # a local model's source
    parent: str | None = None  # a LoRA's model


@dataclass(frozen=True, slots=True)
class ModelList:
    """This describes `GET /v1/models`, which several protocols have with different bodies."""

    model_body: Callable[[ListedModel], Json]
    list_body: Callable[[list[Json]], Json]
    paths: tuple[str, ...] = ("/v1/models",)  # `is_its_client` decides whose body a path gives


class ClientHints(NamedTuple):
    """These parts of a request tell which protocol's client has sent it."""

    path: str
    headers: Mapping[str, str]
    query: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Protocol:
    operations: tuple[Operation, ...]  # errors on a shared route have the first one's format
    upstream: UpstreamApi | None = None
    model_list: ModelList | None = None
    is_its_client: Callable[[ClientHints], bool] = lambda _: False
    # Where its clients put an API key, if not in `Authorization: Bearer`.
    key_header: str | None = None
    key_parameter: str | None = None
