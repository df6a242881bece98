"""These functions read a JSON Schema's types, its fixed values and its parts."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_MAX_BRANCHES = 64  # which also ends a cycle of references
_TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def branches_of(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the schema, and all the schemas that it refers to or combines."""
    found: list[dict[str, Any]] = []
    stack = [schema]
    while stack and len(found) < _MAX_BRANCHES:
        branch = stack.pop()
        if not isinstance(branch, dict):
            continue
        found.append(branch)
        stack += [branch.get("else"), branch.get("then"), referred(branch.get("$ref"), root)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            stack += reversed(listed(branch.get(keyword)))
    return found


def subschemas(plain: Any) -> Iterator[dict[str, Any]]:
    """Yield a plain schema, and all the schemas inside it."""
    if not isinstance(plain, dict):
        return
    yield plain

    children = []
    for keyword in ("properties", "patternProperties", "$defs"):
        children += plain.get(keyword, {}).values()
    for keyword in ("anyOf", "items", "prefixItems", "additionalProperties"):
        children += listed(plain.get(keyword))
    for child in children:
        yield from subschemas(child)


def referred(reference: Any, root: dict[str, Any]) -> Any:
    """Return the part of `root` that a `$ref` points at, or None if it has no such part."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if not isinstance(target, dict):
            return None
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name)
    return target


def types_of(schema: dict[str, Any]) -> list[str]:
    """Return the types that a schema states, or else those that its values and properties imply."""
    stated = [name for name in listed(schema.get("type")) if isinstance(name, str)]
    if stated:
        return stated
    implied = [_TYPE_OF_VALUE.get(type(value), "null") for value in values_of(schema)]
    if "properties" in schema:
        implied.append("object")
    return implied


def values_of(schema: dict[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return listed(schema.get("enum"))


def listed(value: Any) -> list[Any]:
    """Return a list for a keyword's value, which may be a list, one item or absent."""
    if isinstance(value, list):
        return value
    if value is None:
        return []
    return [value]


def json_type_of(value: Any) -> str:
    """Return the name of a value's type in JSON, which has one for all numbers."""
    names = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")
