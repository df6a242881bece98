"""This module writes `/openapi.json`, from the routes and the models that read their requests."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from gateway.conversation import Json
from gateway.protocols import PROTOCOLS, operations
from gateway.protocols.common.protocol import Operation

_OBJECT = {"schema": {"type": "object"}}
_RECORDING = {"schema": {"type": "object", "properties": {"file": {"format": "binary"}}, "required": ["file"]}}


class _Lenient(GenerateJsonSchema):
    """This generator writes looser schemas, since the readers take more forms than their types say."""

    def function_before_schema(self, schema: Any) -> Json:
        full = self.generate_inner(schema["schema"])
        if schema["function"]["function"].__name__ == "_drop_nulls":
            return full
        return {"anyOf": [full, {"description": "A shorter form, such as a string or a list's only item"}]}

    def function_plain_schema(self, schema: Any) -> Json:
        return {"type": ["string", "array"]}


def openapi(routes: Iterable[tuple[str, str]]) -> Json:
    """Return the document for `routes`, which has each method and path."""
    bodies, schemas = _request_bodies()
    streamed_paths: set[str] = set()
    for operation in operations():
        if operation.task == "generate":
            streamed_paths.update(operation.routes)
    recording_paths = {path for operation in operations() if operation.read_dictation for path in operation.routes}

    paths: dict[str, Json] = {}
    for method, path in routes:
        description = _describe_route(method, path, bodies.get(path, _OBJECT), streams=path in streamed_paths)
        if path in recording_paths:
            description["requestBody"]["content"] = {"multipart/form-data": _RECORDING}
        shown_path = path.replace(":path}", "}")
        paths.setdefault(shown_path, {})[method.lower()] = description

    schemes = _security_schemes()
    return {
        "openapi": "3.1.0",
        "info": {"title": "raygate", "version": version("raygate")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": schemes},
        "security": [{name: []} for name in schemes],
    }


def _request_bodies() -> tuple[dict[str, Json], Json]:
    """Return the request body of each path, and the schemas that those refer to."""
    by_model = {operation.request_model: operation for operation in operations() if operation.request_model}
    references, document = models_json_schema(
        [(model, "validation") for model in by_model],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Lenient,
    )
    schemas = document["$defs"]

    bodies = {}
    for model, operation in by_model.items():
        required = schemas[model.__name__].get("required", [])
        if "model" in required and _may_omit_model(operation):
            required.remove("model")

        paths = list(operation.routes)
        if operation.counting:
            paths += operation.counting.paths
        for path in paths:
            bodies[path] = {"schema": references[model, "validation"]}
    return bodies, schemas


def _may_omit_model(operation: Operation) -> bool:
    return operation.has_default_model or all("{model" in path for path in operation.routes)


def _security_schemes() -> Json:
    schemes = {"bearer": {"type": "http", "scheme": "bearer"}}
    for protocol in PROTOCOLS:
        for place, name in [("header", protocol.key_header), ("query", protocol.key_parameter)]:
            if name:
                schemes[name] = {"type": "apiKey", "in": place, "name": name}
    return schemes


def _describe_route(method: str, path: str, body: Json, streams: bool) -> Json:
    reply: Json = {"application/json": _OBJECT}
    if streams:
        reply["text/event-stream"] = {}

    description: Json = {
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
        description["requestBody"] = {"required": True, "content": {"application/json": body}}
    if path.startswith(("/health", "/ping")):
        description["security"] = []
    return description
