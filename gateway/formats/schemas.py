"""Reading a schema: its types, its fixed values and its parts."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_MAX_STEPS = 64
_TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def branches_of(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or combines. The bound ends cycles."""
    found: list[dict[str, Any]] = []
    waiting = [schema]
    while waiting and len(found) < _MAX_STEPS:
        if isinstance(branch := waiting.pop(), dict):
            found.append(branch)
            waiting += [branch.get("else"), branch.get("then"), referred(branch.get("$ref"), root)]
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += listed(branch.get(keyword))[::-1]
    return found


def subschemas(plain: Any) -> Iterator[dict[str, Any]]:
    """A plain schema, and all those inside it."""
    if isinstance(plain, dict):
        yield plain
        named = [each for name in ("properties", "patternProperties", "$defs") for each in plain.get(name, {}).values()]
        others = [
            each
            for name in ("anyOf", "items", "prefixItems", "additionalProperties")
            for each in listed(plain.get(name))
        ]
        for each in named + others:
            yield from subschemas(each)


def referred(reference: Any, root: dict[str, Any]) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def types_of(schema: dict[str, Any]) -> list[str]:
    if stated := [each for each in listed(schema.get("type")) if isinstance(each, str)]:
        return stated
    of_values = [_TYPE_OF_VALUE.get(type(value), "null") for value in values_of(schema)]
    return [*of_values, "object"] if "properties" in schema else of_values


def values_of(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
