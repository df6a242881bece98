"""Gemini's row in the table of protocols."""

import re
from collections.abc import Callable

from pydantic import BaseModel
from yarl import URL

from gateway.conversation import Json
from gateway.pooling.batch import Batch
from gateway.protocols.common.protocol import ClientHints, ListedModel, ModelList, Operation, Protocol, TokenCounting
from gateway.protocols.common.reply_format import ReplyFormat
from gateway.protocols.gemini import embeddings, passthrough, reply, request, rewrites, upstream_request
from gateway.protocols.gemini.repair import GeminiRepair
from gateway.protocols.gemini.upstream_reply import GeminiReader
from gateway.protocols.upstream.format import Call, RelayFormat, UpstreamApi, with_path

_KEY_HEADER, _KEY_PARAMETER = "x-goog-api-key", "key"
_VERSIONS = ("v1beta", "v1")
_OWN_PATH = re.compile(r"/v1beta/|/v1/models/.*:\w+(Contents?|Tokens)$")
_METHODS = {
    "generate": ["generateContent", "streamGenerateContent", "countTokens"],
    "embed": ["embedContent", "batchEmbedContents"],
}
_REPLY = ReplyFormat(
    reply.ContentStream,
    reply.whole_body,
    reply.error_body,
    reply.failure_event,
    failure_pause_s=0.25,
    has_malformed_finish=True,
)


def _routes(method: str, **implied: object) -> dict[str, Json]:
    return {f"/{version}/models/{{model:path}}:{method}": implied for version in _VERSIONS}


def _url(base: URL, call: Call) -> URL:
    root = base.path.rstrip("/")
    root += "/publishers/google" * bool(re.search(r"/projects/[^/]+/locations/[^/]+$", root))  # Vertex's
    root = root if root.endswith(("/v1", "/v1beta", "/v1alpha", "/publishers/google")) else f"{root}/v1beta"
    method = "countTokens" if call.counts_tokens else "streamGenerateContent" if call.streams else "generateContent"
    url = with_path(base, f"{root}/models/{call.model}:{method}")
    return url.update_query(alt="sse") if call.streams else url


def _embedding(name: str, method: str, read: Callable[[Json], Batch], model: type[BaseModel]) -> Operation:
    return Operation(
        name,
        routes=_routes(method),
        reply=_REPLY,
        span_name="embeddings",
        task="embed",
        read_batch=read,
        request_model=model,
    )


def _model_body(model: ListedModel) -> Json:
    limits = {"inputTokenLimit": model.window, "outputTokenLimit": model.window} if model.window else {}
    methods = _METHODS.get(model.task, [])
    return {"name": f"models/{model.name}", "displayName": model.name, "supportedGenerationMethods": methods, **limits}


def _is_its_client(hints: ClientHints) -> bool:
    return _KEY_HEADER in hints.headers or _KEY_PARAMETER in hints.query or bool(_OWN_PATH.search(hints.path))


_GENERATE_CONTENT = Operation(
    name="gemini",
    routes=_routes("generateContent", stream=False) | _routes("streamGenerateContent", stream=True, alt="json"),
    reply=_REPLY,
    span_name="generate_content",
    task="generate",
    read=request.read,
    input_param="contents",
    request_model=request.GenerateRequest,
    counting=TokenCounting(tuple(_routes("countTokens")), lambda count: {"totalTokens": count}),
    relay=RelayFormat(
        url=_url,
        repair=GeminiRepair,
        write_request=upstream_request.write,
        reader=GeminiReader,
        can_limit_calls=False,
        unwrap_count=passthrough.unwrap_count,
        wrap_count=passthrough.wrap_count,
        call_id_path="contents.*.parts.*.functionCall.id",
        reasoning_paths=("contents.*.parts.*.thought", "contents.*.parts.*.thoughtSignature"),
        rewrites=rewrites.REWRITES,
        signatures=passthrough.signatures,
        pass_through=passthrough.write,
        limit_output=passthrough.limit_output,
        plan_reply=passthrough.plan_reply,
        model_paths=(("modelVersion",),),
        takes_comments=False,
    ),
    query_fields={"$alt": "alt", "alt": "alt"},
    stream_fields={"stream": True, "alt": "sse"},
)

GEMINI = Protocol(
    operations=(
        _GENERATE_CONTENT,
        _embedding("embed_content", "embedContent", embeddings.read_one, embeddings.EmbedRequest),
        _embedding("batch_embed_contents", "batchEmbedContents", embeddings.read_batch, embeddings.BatchRequest),
    ),
    upstream=UpstreamApi(
        "gemini", _GENERATE_CONTENT.name, headers=lambda key: {_KEY_HEADER: key} if key else {}, model_prefix="models/"
    ),
    model_list=ModelList(
        _model_body, lambda models: {"models": models}, tuple(f"/{each}/models" for each in _VERSIONS)
    ),
    is_its_client=_is_its_client,
    key_header=_KEY_HEADER,
    key_parameter=_KEY_PARAMETER,
)
