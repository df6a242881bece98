"""Schemas in the forms that providers take."""

from typing import Any

from gateway.conversation import Json
from gateway.errors import GatewayError, unsupported
from gateway.formats.schemas import referred
from gateway.protocols.common.wire import json_text
from gateway.protocols.upstream.draft import Changes
from gateway.sse.payloads import object_at, objects_at, text_at

_COMBINING = ("allOf", "anyOf", "oneOf")
_NAMING = ("properties", "$defs", "definitions")
_MAX_PARTS = 1000
_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "pattern"),
    *("maxItems", "uniqueItems", "contains", "minContains", "maxContains", "minProperties", "maxProperties"),
    *("propertyNames", "dependentRequired", "not"),
}
_CLAUDES_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")


def cannot_keep_to(param: str, what: str) -> GatewayError:
    return unsupported(param, f"This model's provider cannot keep to a schema that has {what}.")


def with_flat_schema(tool: Json, name: str, changes: Changes) -> Json:
    """With no `allOf`, `anyOf` or `oneOf` at the top of `tool[name]`. The description then has the alternatives."""
    schema = object_at(tool, name)
    if not (combined := {each: schema[each] for each in _COMBINING if each in schema}):
        return tool | {name: {"type": "object"} | schema} if isinstance(tool.get(name), dict) else tool
    if tool.get("strict"):
        raise cannot_keep_to("tools", f"`{min(combined)}` at its top")
    changes.changed.add("tools")
    properties: dict[str, list[Any]] = {}
    required = _gather(schema, schema, properties, [_MAX_PARTS])
    flat = {keyword: value for keyword, value in schema.items() if keyword not in _COMBINING} | {
        "type": "object",
        "properties": {each: forms[0] if len(forms) == 1 else {"anyOf": forms} for each, forms in properties.items()},
        "required": sorted(required),
    }
    description = f"{text_at(tool, 'description')}\n\nThe arguments must also match this schema: {json_text(combined)}"
    return tool | {name: flat, "description": description.lstrip()}


def _gather(schema: Json, root: Json, properties: dict[str, list[Any]], room: list[int], depth: int = 0) -> set[str]:
    """Adds every form of each property to `properties`. Returns the names that are always required."""
    room[0] -= 1
    if room[0] < 0 or depth > 32:
        raise cannot_keep_to("tools", "so many alternatives at its top")
    for name, form in object_at(schema, "properties").items():
        if form not in (forms := properties.setdefault(name, [])):
            forms.append(form)
    listed = schema.get("required")
    required = {each for each in listed if isinstance(each, str)} if isinstance(listed, list) else set()
    target = referred(schema.get("$ref"), root)
    for part in [*objects_at(schema, "allOf"), *[target] * isinstance(target, dict)]:
        required |= _gather(part, root, properties, room, depth + 1)
    for keyword in ("anyOf", "oneOf"):
        if options := [_gather(each, root, properties, room, depth + 1) for each in objects_at(schema, keyword)]:
            required |= set.intersection(*options)
    return required


def closed(schema: Any, param: str) -> Any:
    """With `additionalProperties: false` on every object. Raises for one that is meant to have other members."""
    if isinstance(schema, list):
        return [closed(each, param) for each in schema]
    if not isinstance(schema, dict):
        return schema
    made = schema | {name: closed(schema[name], param) for name in ("items", *_COMBINING) if name in schema}
    for name in filter(schema.get, _NAMING):
        made[name] = {key: closed(each, param) for key, each in object_at(schema, name).items()}
    if "properties" not in schema and "object" not in str(schema.get("type")):
        return made
    if schema.get("additionalProperties", False if "properties" in schema else None) is not False:
        raise cannot_keep_to(param, "an object with `additionalProperties`, or with no `properties`")
    return made | {"additionalProperties": False}


def described_bounds(schema: Any) -> Any:
    """Moves the keywords that Claude refuses into the description, where the model still reads them."""
    if isinstance(schema, list):
        return [described_bounds(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    bounds = {name: value for name, value in schema.items() if _is_bound(name, value)}
    made = {name: value for name, value in schema.items() if name not in bounds}
    for name in made.keys() & {"items", *_COMBINING}:
        made[name] = described_bounds(made[name])
    for name in made.keys() & _NAMING:
        made[name] = {key: described_bounds(part) for key, part in object_at(made, name).items()}
    if "oneOf" in made and "anyOf" not in made:
        made["anyOf"] = made.pop("oneOf")
    if bounds:
        made["description"] = f"{text_at(schema, 'description')}\n\nIt must keep to: {json_text(bounds)}".lstrip()
    return made


def _is_bound(name: str, value: Any) -> bool:
    if name == "minItems":
        return value not in (0, 1)
    if name == "format":
        return value not in _CLAUDES_FORMATS
    return name in _BOUNDS
