"""Messages and tools as the dictionaries that a template reads."""

from dataclasses import dataclass
from typing import Any

import orjson

from gateway.conversation import Json, Message, Tool, ToolCall

# Templates differ in the name under which they read an earlier turn's reasoning.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_INDIRECT = ("$ref", "anyOf", "oneOf", "allOf")


@dataclass(frozen=True)
class InputStyle:
    """The ways in which templates differ. The defaults suit most."""

    developer_role: bool = False
    text_as_parts: bool = False
    reasoning_as_part: bool = False
    arguments_as_text: bool = False
    complete_tools: bool = False  # it fails on a tool that has no description or no parameters
    defaults_as_text: bool = False  # it fails on a choice of values whose default is not a string
    schemas_in_descriptions: bool = False  # it shows nothing that is behind `$ref`, `anyOf` and the like

    def message(self, message: Message) -> Json:
        role = (
            "system" if message.role == "developer" and not self.developer_role else message.custom_role or message.role
        )
        optional = {
            "name": message.name,
            "tool_calls": [self._call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        } | dict.fromkeys(_REASONING_KEYS, message.reasoning)
        content: str | list[Json] = message.text
        thought = [{"type": "thinking", "thinking": message.reasoning}]
        has_thought = self.reasoning_as_part and message.reasoning
        if self.text_as_parts or message.mixed or has_thought:
            content = (thought if has_thought else []) + [
                {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}
                for piece in message.pieces
            ]
        return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}

    def tool(self, tool: Tool) -> Json:
        function: Json = {"name": tool.full_name, "description": tool.description, "parameters": tool.parameters}
        if self.complete_tools:
            function["description"] = tool.description or ""
            function["parameters"] = {"type": "object", "properties": {}} | (tool.parameters or {})
        if self.defaults_as_text and function["parameters"]:
            function["parameters"] = _with_text_defaults(function["parameters"])
        if self.schemas_in_descriptions and function["parameters"]:
            function |= _with_described_schemas(function["description"], function["parameters"])
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}

    def _call(self, call: ToolCall) -> Json:
        arguments = orjson.dumps(call.input).decode() if self.arguments_as_text else call.input
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _with_described_schemas(description: str | None, schema: Json) -> Json:
    """Returns a tool's description and parameters, with what its template would leave out added to descriptions."""

    def described(argument: Any) -> Any:
        if not isinstance(argument, dict):
            return argument
        shape = {keyword: value for keyword, value in argument.items() if keyword not in ("description", "title")}
        text = orjson.dumps(shape).decode()
        if not any(f'"{keyword}":' in text for keyword in _INDIRECT):
            return argument
        return argument | {"description": f"{argument.get('description') or ''} Schema: {text}".lstrip()}

    if isinstance(schema.get("properties"), dict):
        arguments = {name: described(argument) for name, argument in schema["properties"].items()}
        schema = schema | {"properties": arguments}
    unshown = {keyword: schema[keyword] for keyword in (*_INDIRECT, "$defs", "definitions") if keyword in schema}
    if unshown:
        description = f"{description or ''} Its schema also has: {orjson.dumps(unshown).decode()}".lstrip()
    return {"description": description, "parameters": schema}


def _with_text_defaults(schema: Json) -> Json:
    def changed(argument: Any) -> Any:
        is_choice = isinstance(argument, dict) and argument.keys() & {"enum", "oneOf"}
        if not is_choice or isinstance(argument.get("default", ""), str):
            return argument
        return argument | {"default": orjson.dumps(argument["default"]).decode()}

    if not isinstance(arguments := schema.get("properties"), dict):
        return schema
    return schema | {"properties": {name: changed(argument) for name, argument in arguments.items()}}
