"""Gemini's dialect of schemas, as JSON Schema."""

from typing import Any

from pydantic.alias_generators import to_camel

_RENAMED = {"ref": "$ref", "defs": "$defs"}
_NAMED_SCHEMAS = {"properties", "$defs", "definitions", "patternProperties"}
_SCHEMAS = {"items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "additionalProperties"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
_MAX_DEPTH = 100


def json_schema(schema: Any, depth: int = 0) -> Any:
    """Plain JSON Schema passes unchanged."""
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(schema, list):
        return [json_schema(each, depth + 1) for each in schema]
    if not isinstance(schema, dict):
        return schema
    made = {}
    for given, value in schema.items():
        key = _RENAMED.get(given) or (to_camel(given) if "_" in given else given)
        made[key] = _converted(key, value, depth)
    if isinstance(order := made.pop("propertyOrdering", None), list) and isinstance(made.get("properties"), dict):
        first = [name for name in order if isinstance(name, str) and name in made["properties"]]
        made["properties"] = dict.fromkeys(first) | made["properties"]
    if made.get("type") in ("integer", "number") and isinstance(made.get("enum"), list):
        made["enum"] = [_number(each) for each in made["enum"]]  # Gemini's enums hold only strings
    if made.get("format") == "enum":
        del made["format"]
    return {"anyOf": [made, {"type": "null"}]} if made.pop("nullable", False) is True else made


def _converted(key: str, value: Any, depth: int) -> Any:
    if key in _NAMED_SCHEMAS and isinstance(value, dict):
        return {name: json_schema(each, depth + 1) for name, each in value.items()}
    if key in _SCHEMAS:
        return json_schema(value, depth + 1)
    if key in _COUNTS:
        return _number(value)  # protobuf's JSON writes 64-bit integers as strings
    if key == "type":
        return [_lower(each) for each in value] if isinstance(value, list) else _lower(value)
    if key == "$ref" and isinstance(value, str) and value.startswith("#/defs/"):
        return value.replace("defs", "$defs", 1)
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    is_integer = isinstance(value, str) and len(value) < 19 and value.removeprefix("-").isdecimal()
    return int(value) if is_integer else value
