"""`/openapi.json`, from the routes and the models that read their requests."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from gateway.conversation import Json
from gateway.protocols import PROTOCOLS
from gateway.protocols.anthropic.request import MessagesRequest
from gateway.protocols.cohere.rerank import RerankRequest
from gateway.protocols.gemini.embeddings import BatchRequest, EmbedRequest
from gateway.protocols.gemini.request import GenerateRequest
from gateway.protocols.llama_cpp.infill import InfillRequest
from gateway.protocols.openai.chat import ChatRequest
from gateway.protocols.openai.completions import CompletionRequest
from gateway.protocols.openai.embeddings import EmbeddingsRequest
from gateway.protocols.responses.request import ResponsesRequest
from gateway.routes import MODEL_ROUTES

_REQUESTS: dict[str, type[BaseModel]] = {
    "chat": ChatRequest,
    "completions": CompletionRequest,
    "responses": ResponsesRequest,
    "anthropic": MessagesRequest,
    "gemini": GenerateRequest,
    "infill": InfillRequest,
    "embeddings": EmbeddingsRequest,
    "embed_content": EmbedRequest,
    "batch_embed_contents": BatchRequest,
    "rerank": RerankRequest,
}
_MODEL_OUTSIDE_BODY = (GenerateRequest, InfillRequest, RerankRequest)
_KINDS = {path: kind for path, (kind, _) in MODEL_ROUTES.items()} | {
    path: kind for kind, protocol in PROTOCOLS.items() for path in protocol.count_paths
}
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    "x-goog-api-key": {"type": "apiKey", "in": "header", "name": "x-goog-api-key"},
    "key": {"type": "apiKey", "in": "query", "name": "key"},
}
_OBJECT = {"schema": {"type": "object"}}


class _Lenient(GenerateJsonSchema):
    """The readers take more forms than their types say."""

    def function_before_schema(self, schema: Any) -> Json:
        full = self.generate_inner(schema["schema"])
        if schema["function"]["function"].__name__ == "_drop_nulls":
            return full
        return {"anyOf": [full, {"description": "A shorter form, such as a string or a list's only item"}]}

    def function_plain_schema(self, schema: Any) -> Json:
        return {"type": ["string", "array"]}


def openapi(routes: Iterable[tuple[str, str]]) -> Json:
    """`routes` has each method and path."""
    references, schemas = models_json_schema(
        [(model, "validation") for model in _REQUESTS.values()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Lenient,
    )
    for model in _MODEL_OUTSIDE_BODY:
        schemas["$defs"][model.__name__]["required"].remove("model")
    paths: dict[str, Json] = {}
    for method, path in routes:
        request = _REQUESTS.get(_KINDS.get(path, ""))
        body = {"schema": references[request, "validation"]} if request else _OBJECT
        paths.setdefault(path.replace(":path}", "}"), {})[method.lower()] = _operation(method, path, body)
    return {
        "openapi": "3.1.0",
        "info": {"title": "raygate", "version": version("raygate")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _SCHEMES},
        "security": [{name: []} for name in _SCHEMES],
    }


def _operation(method: str, path: str, body: Json) -> Json:
    streams = path in MODEL_ROUTES and _KINDS[path] in PROTOCOLS
    reply: Json = {"application/json": _OBJECT} | ({"text/event-stream": {}} if streams else {})
    operation: Json = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)", path)
        ],
        "responses": {
            "200": {"description": "The reply, in the route's protocol", "content": reply},
            "default": {"description": "An error, in the route's protocol", "content": {"application/json": _OBJECT}},
        },
    }
    if method == "POST":
        operation["requestBody"] = {"required": True, "content": {"application/json": body}}
    return operation | {"security": []} if path == "/health" else operation
