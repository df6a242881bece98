"""What a tool's schema allows at one place in its arguments."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from gateway.conversation import Json
from gateway.formats.schemas import branches_of, listed, referred, types_of, values_of
from gateway.sse.payloads import object_at

_EVERY_KIND = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
# Schemas that people write by hand often have Python's names.
_OTHER_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}
_OTHER_NAMES |= {"dict": "object", "tuple": "array"}
_MAX_STEPS = 64  # which ends a cycle of references
_MAX_PATTERNS = 16


class Types:
    """It may allow more than the schema does, and never less."""

    def __init__(self, schemas: list[Any], root: Json) -> None:
        self._schemas = schemas
        self._root = root
        self._members: dict[str, Types] = {}
        self._items: dict[int, Types] = {}

    @classmethod
    def of(cls, schema: Json | None) -> "Types":
        return cls([schema], schema or {})

    @cached_property
    def kinds(self) -> frozenset[str]:
        """JSON Schema's names for the types. It has them all where the schema names none."""
        each_kinds = [self._kinds_of(schema, iter(range(_MAX_STEPS))) for schema in self._schemas]
        stated = [kinds for kinds in each_kinds if kinds and kinds != _EVERY_KIND]
        return frozenset().union(*stated) or _EVERY_KIND

    @property
    def wants_text(self) -> bool:
        return self.kinds - {"null"} == {"string"}

    @cached_property
    def words(self) -> set[str]:
        """The strings of its `enum` or `const`."""
        return {value for branch in self._branches for value in values_of(branch) if isinstance(value, str)}

    @cached_property
    def declared(self) -> set[str]:
        return {name for branch in self._branches for name in object_at(branch, "properties")}

    @cached_property
    def required(self) -> set[str]:
        names = (name for branch in self._branches for name in listed(branch.get("required")))
        return {name for name in names if isinstance(name, str)}

    def member(self, name: str) -> "Types":
        if name not in self._members:
            schemas = [schema for branch in self._branches for schema in _schemas_of_member(branch, name)]
            self._members[name] = Types(schemas, self._root)
        return self._members[name]

    def item(self, index: int) -> "Types":
        index = min(index, self._tuple_length)  # all later items have the same schema
        if index not in self._items:
            self._items[index] = Types([_schema_of_item(branch, index) for branch in self._branches], self._root)
        return self._items[index]

    @cached_property
    def _tuple_length(self) -> int:
        lengths = (
            len(listed(branch.get(keyword))) for branch in self._branches for keyword in ("prefixItems", "items")
        )
        return max(lengths, default=0)

    @cached_property
    def _branches(self) -> list[Json]:
        return [branch for schema in self._schemas[:_MAX_STEPS] for branch in branches_of(schema, self._root)]

    def _kinds_of(self, schema: Any, steps: Iterator[int]) -> frozenset[str]:
        if not isinstance(schema, dict) or next(steps, None) is None:
            return _EVERY_KIND
        kinds = _own_kinds(schema)
        for part in [referred(schema.get("$ref"), self._root), *listed(schema.get("allOf"))]:
            kinds &= self._kinds_of(part, steps)
        for keyword in ("anyOf", "oneOf"):
            options = [self._kinds_of(option, steps) for option in listed(schema.get(keyword))]
            if options:
                kinds &= frozenset().union(*options)
        if schema.get("nullable") is True:
            kinds |= {"null"}
        return kinds


def _own_kinds(schema: Json) -> frozenset[str]:
    kinds = {_OTHER_NAMES.get(name.lower(), name.lower()) for name in types_of(schema)}
    if not kinds or not kinds <= _EVERY_KIND:
        return _EVERY_KIND
    if "number" in kinds:
        kinds.add("integer")
    return frozenset(kinds)


def _schemas_of_member(schema: Json, name: str) -> list[Any]:
    properties = object_at(schema, "properties")
    if name in properties:
        return [properties[name]]
    patterns = list(object_at(schema, "patternProperties").items())[:_MAX_PATTERNS]
    matching = [member for pattern, member in patterns if _matcher(pattern).isinstance_python(name)]
    return matching or [schema.get("additionalProperties", schema.get("unevaluatedProperties"))]


def _schema_of_item(schema: Json, index: int) -> Any:
    firsts = listed(schema.get("prefixItems"))
    others = schema.get("items")
    if isinstance(others, list):  # as drafts before 2020-12 write it
        firsts = others
        others = schema.get("additionalItems")
    return firsts[index] if index < len(firsts) else others


@lru_cache(256)
def _matcher(pattern: str) -> SchemaValidator:
    """A caller's pattern runs in Pydantic's engine, which takes linear time. One that it lacks matches no name."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return SchemaValidator(core_schema.none_schema())
