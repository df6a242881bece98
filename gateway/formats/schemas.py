"""What a parser must know of a tool's schema: the type of each argument, and its fixed words."""

from typing import Any

_MAX_STEPS = 64
_TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def argument_types(schema: dict[str, Any] | None) -> dict[str, Any]:
    """Formats that write every value as text need these, and vLLM's parsers do not follow `$ref` to find them."""
    root = schema or {}
    arguments: dict[str, list[dict[str, Any]]] = {}
    for branch in _branches(root, root):
        properties = branch.get("properties")
        for name, argument in properties.items() if isinstance(properties, dict) else ():
            arguments.setdefault(name, []).extend(_branches(argument, root))
    summaries = {name: _summary(branches) for name, branches in arguments.items()}
    return {"type": "object", "properties": {name: each for name, each in summaries.items() if each["type"]}}


def _summary(branches: list[dict[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {"type": sorted({name for branch in branches for name in _types(branch)})}
    if words := [value for branch in branches for value in _values(branch) if isinstance(value, str)]:
        summary["enum"] = words
    return summary


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or combines. The bound ends cycles."""
    found: list[dict[str, Any]] = []
    waiting = [schema]
    while waiting and len(found) < _MAX_STEPS:
        if isinstance(branch := waiting.pop(), dict):
            found.append(branch)
            waiting.append(_target(branch.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(branch.get(keyword))
    return found


def _target(reference: Any, root: dict[str, Any]) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _types(schema: dict[str, Any]) -> list[str]:
    if stated := [each for each in _listed(schema.get("type")) if isinstance(each, str)]:
        return stated
    of_values = [_TYPE_OF_VALUE.get(type(value), "null") for value in _values(schema)]
    return [*of_values, "object"] if "properties" in schema else of_values


def _values(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
