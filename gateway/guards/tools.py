"""This module lists a request's tools and calls in Chat's form, for the guards that judge those by their names."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.conversation import Json
from gateway.sse.payloads import objects_at, text_at

_SCHEMAS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_ARGUMENTS = ("arguments", "input", "args")
_CALLS = ("function_call", "custom_tool_call", "mcp_call", "tool_use", "server_tool_use", "mcp_tool_use")


def tools_in(fields: Json) -> list[Json]:
    """Return the tools of a request in any protocol. One that has no name, such as a hosted one, has only a type."""
    return [tool for given in _objects_under(fields, "tools", "functions") for tool in _tools_of(given)]


def calls_in(fields: Json) -> list[Json]:
    """Return the calls in a request's conversation."""
    calls: list[Json] = []
    for item in _objects_under(fields, "messages", "input", "contents"):
        for part in [item, *_objects_under(item, "content", "parts")]:
            calls += _calls_of(part)
    return calls


def _tools_of(given: Json) -> Iterator[Json]:
    members = _objects_under(given, "function", "custom", "tools", "functionDeclarations", "function_declarations")
    if members:
        for member in members:
            yield from _tools_of(member)
    elif text_at(given, "name"):
        function: Json = {"name": given["name"]}
        if text_at(given, "description"):
            function["description"] = given["description"]
        for schema in _objects_under(given, *_SCHEMAS):
            function["parameters"] = schema
        yield {"type": "function", "function": function}
    elif text_at(given, "type"):
        yield {"type": given["type"]}
    else:
        yield from ({"type": name} for name in given)  # as in Gemini's `{"googleSearch": {}}`


def _calls_of(part: Json) -> Iterator[Json]:
    if text_at(part, "type") in _CALLS:
        yield _call(part, text_at(part, "call_id") or text_at(part, "id"))
    for function in _objects_under(part, "function_call", "functionCall"):
        yield _call(function, text_at(function, "id"))
    for call in objects_at(part, "tool_calls"):
        for function in _objects_under(call, "function", "custom"):
            yield _call(function, text_at(call, "id"))


def _call(function: Json, id: str) -> Json:
    arguments: Any = next((function[name] for name in _ARGUMENTS if name in function), {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    called = {"name": text_at(function, "name"), "arguments": arguments}
    return {"id": id or "call", "type": "function", "function": called}


def _objects_under(holder: Json, *names: str) -> list[Json]:
    """Return the objects under these names, each of which may have one or a list."""
    found = []
    for name in names:
        if isinstance(holder.get(name), dict):
            found.append(holder[name])
        else:
            found += objects_at(holder, name)
    return found
