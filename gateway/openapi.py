"""`/openapi.json`, from the routes and the models that read their requests."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from gateway.conversation import Json
from gateway.protocols import PROTOCOLS, operations
from gateway.protocols.common.protocol import Operation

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
    requests = {each.request_model: each for each in operations() if each.request_model}
    references, schemas = models_json_schema(
        [(model, "validation") for model in requests],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Lenient,
    )
    bodies = {}
    for model, operation in requests.items():
        required = schemas["$defs"][model.__name__].get("required", [])
        if "model" in required and _may_omit_model(operation):
            required.remove("model")
        for path in [*operation.routes, *(operation.counting.paths if operation.counting else ())]:
            bodies[path] = {"schema": references[model, "validation"]}
    streamed = {path for each in operations() if each.task == "generate" for path in each.routes}
    paths: dict[str, Json] = {}
    for method, path in routes:
        described = _operation(method, path, bodies.get(path, _OBJECT), path in streamed)
        paths.setdefault(path.replace(":path}", "}"), {})[method.lower()] = described
    schemes = _security_schemes()
    return {
        "openapi": "3.1.0",
        "info": {"title": "raygate", "version": version("raygate")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": schemes},
        "security": [{name: []} for name in schemes],
    }


def _may_omit_model(operation: Operation) -> bool:
    return operation.has_default_model or all("{model" in path for path in operation.routes)


def _security_schemes() -> Json:
    schemes = {"bearer": {"type": "http", "scheme": "bearer"}}
    for protocol in PROTOCOLS:
        for place, name in [("header", protocol.key_header), ("query", protocol.key_parameter)]:
            if name:
                schemes[name] = {"type": "apiKey", "in": place, "name": name}
    return schemes


def _operation(method: str, path: str, body: Json, streams: bool) -> Json:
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
    return operation | {"security": []} if path.startswith(("/health", "/ping")) else operation
