"""Reading a schema: the type of each argument and its fixed words, which a parser must know, and its parts."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_MAX_STEPS = 64
_MAX_DEPTH, _MAX_NESTED = 8, 512
_TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def argument_types(schema: dict[str, Any] | None, is_nested: bool = False) -> dict[str, Any]:
    """Formats that write every value as text need these, and vLLM's parsers do not follow `$ref` to find them.

    With `is_nested`, also the types of what is inside arrays and objects.
    """
    root = schema or {}
    steps = iter(range(_MAX_NESTED if is_nested else 0))  # a schema that refers to itself has no last level

    def properties(branches: list[dict[str, Any]], depth: int) -> dict[str, Any]:
        members: dict[str, list[dict[str, Any]]] = {}
        for branch in branches:
            declared = branch.get("properties")
            for name, member in declared.items() if isinstance(declared, dict) else ():
                members.setdefault(name, []).extend(branches_of(member, root))
        summaries = {name: summary(each, depth) for name, each in members.items()}
        return {name: each for name, each in summaries.items() if each["type"]}

    def summary(branches: list[dict[str, Any]], depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {"type": sorted({name for branch in branches for name in types_of(branch)})}
        if words := [value for branch in branches for value in _values(branch) if isinstance(value, str)]:
            found["enum"] = words
        if depth < _MAX_DEPTH and {"object", "array"} & {*found["type"]} and next(steps, None) is not None:
            items = [each for branch in branches for each in branches_of(branch.get("items"), root)]
            found |= {"properties": properties(branches, depth + 1), "items": summary(items, depth + 1)}
        return found

    return {"type": "object", "properties": properties(branches_of(root, root), 0)}


def branches_of(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or combines. The bound ends cycles."""
    found: list[dict[str, Any]] = []
    waiting = [schema]
    while waiting and len(found) < _MAX_STEPS:
        if isinstance(branch := waiting.pop(), dict):
            found.append(branch)
            waiting.append(referred(branch.get("$ref"), root))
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
    of_values = [_TYPE_OF_VALUE.get(type(value), "null") for value in _values(schema)]
    return [*of_values, "object"] if "properties" in schema else of_values


def _values(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
