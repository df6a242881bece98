"""This module rewrites OpenAPI's `nullable`, which JSON Schema lacks and so would ignore."""

from typing import Any

from gateway.conversation import Json

# These keywords hold a schema or a list of schemas, and the next ones hold schemas by name.
_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
}
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
# Beside `type` and `enum`, only these can forbid null. Every other keyword is about values of another type.
_MAY_FORBID_NULL = {"const", "$ref", "$dynamicRef", "anyOf", "oneOf", "allOf", "not", "if", "then", "else"}


def without_nullable(schema: Any) -> Any:
    """Return a schema that allows null wherever this one has `nullable: true`."""
    if isinstance(schema, list):
        return [without_nullable(part) for part in schema]
    if not isinstance(schema, dict):
        return schema

    made = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS:
            made[keyword] = without_nullable(value)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            made[keyword] = {name: without_nullable(part) for name, part in value.items()}
        else:
            made[keyword] = value
    if made.pop("nullable", False) is True:
        return _or_null(made)
    return made


def _or_null(schema: Json) -> Json:
    """Allow null too. As little as possible moves, since a `$ref` may point into the schema."""
    made = {keyword: value for keyword, value in schema.items() if keyword not in _MAY_FORBID_NULL}
    conditions = {keyword: value for keyword, value in schema.items() if keyword in _MAY_FORBID_NULL}
    if conditions:
        made["anyOf"] = [conditions, {"type": "null"}]

    types = made.get("type")
    if isinstance(types, str):
        types = [types]
    if isinstance(types, list) and "null" not in types:
        made["type"] = [*types, "null"]
    if isinstance(made.get("enum"), list) and None not in made["enum"]:
        made["enum"] = [*made["enum"], None]
    return made
