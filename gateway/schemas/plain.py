"""This module rewrites a schema in the few keywords that a grammar can enforce.

The result allows no value that the original forbids. It is made in two steps: jsonschema_rs merges and simplifies the
schema into its canonical form, and `_Rewriter` then keeps what a grammar has and refuses the rest.
"""

from typing import Any

import jsonschema_rs
import orjson
from jsonschema_rs.canonical import CanonicalizationError, CanonicalKind, Satisfiability

from gateway.conversation import Json
from gateway.errors import UnusableSchema
from gateway.formats.schemas import branches_of, listed, referred
from gateway.schemas.numbers import BOUNDS, LOWER_BOUNDS, with_range
from gateway.schemas.patterns import ANY, plain_patterns
from gateway.schemas.string_formats import FORMAT_REGEXES
from gateway.schemas.validation import PATTERN_OPTIONS, in_its_draft

_AS_THEY_ARE = ("type", "const", "enum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems", "required")
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"$schema", "contentEncoding", "contentMediaType", *_DEFINITIONS}
# Each of these can leave a condition that no grammar has. An error names the first one that the schema has.
_COMBINING = (
    "unevaluatedProperties",
    "unevaluatedItems",
    "$dynamicRef",
    "not",
    "if",
    "oneOf",
    "dependentSchemas",
    "dependencies",
    "contains",
    "patternProperties",
    "allOf",
    "$ref",
)
# With these, a narrower part could widen the whole, or leave nothing of it.
_AGAINST_CLOSING = ("not", "if", "oneOf", "allOf", "unevaluatedProperties", "minProperties", "dependentRequired")
_LARGEST_EXACT = 2**53  # backends read numbers as floats


def plain_schema(schema: Any, is_lenient: bool = False) -> Json:
    """Return the schema's plain form. Raise UnusableSchema for what cannot be enforced, or if lenient leave it out."""
    if isinstance(schema, dict) and "properties" in schema and "type" not in schema:
        schema = schema | {"type": "object"}
    schema = in_its_draft(schema)

    text = orjson.dumps(schema).decode()
    if _has_keyword(text, "anyOf") and not any(_has_keyword(text, keyword) for keyword in _AGAINST_CLOSING):
        schema = _with_closed_options(schema)

    canonical = _canonical_form(schema)
    rewriter = _Rewriter(schema, canonical.to_json_schema(), is_lenient)
    if canonical.kind == CanonicalKind.RAW:
        return rewriter.refuse(None)
    return rewriter.rewrite()


def _canonical_form(schema: Any) -> Any:
    try:
        canonical = jsonschema_rs.canonicalize(
            schema, validate_formats=True, pattern_options=PATTERN_OPTIONS, offline=True
        )
    except (CanonicalizationError, jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        keyword = "pattern" if "pattern" in type(error).__name__.lower() else "$ref"
        raise UnusableSchema(f"a `{keyword}` is not valid, or points outside the schema") from None
    if canonical.kind == CanonicalKind.FALSE or canonical.satisfiability() == Satisfiability.NO:
        raise UnusableSchema("nothing matches it")
    return canonical


def _has_keyword(schema_text: str, keyword: str | None) -> bool:
    return f'"{keyword}":' in schema_text


class _Rewriter:
    """A rewriter makes one schema's plain form from its canonical form.

    Its methods pop the keywords that they understand from `unread`, and whatever stays there is refused. The canonical
    form has lost the order of properties, so they also get the parts of the original that stand at the same place.
    """

    def __init__(self, original: Any, canonical: Any, is_lenient: bool) -> None:
        self._original = _as_object(original)
        self._canonical = _as_object(canonical)
        self._is_lenient = is_lenient
        self._definition_names: dict[str, str] = {}  # by reference
        self._unwritten_references: list[str] = []

    def rewrite(self) -> Json:
        root = self._plain(self._canonical, [self._original])

        definitions = {}
        while self._unwritten_references:
            reference = self._unwritten_references.pop()
            target = referred(reference, self._canonical)
            if target is None:
                definition = self.refuse("$ref")
            else:
                definition = self._plain(target, [referred(reference, self._original)])
            definitions[self._definition_names[reference]] = definition

        if definitions:
            root["$defs"] = definitions
        return root

    def refuse(self, keyword: str | None) -> Json:
        """Raise UnusableSchema, or if lenient return the schema that allows anything.

        The canonical form may have made `keyword` up, so the error names one that the original has.
        """
        if self._is_lenient:
            return {}
        text = orjson.dumps(self._original).decode()
        for candidate in (keyword, *_COMBINING):
            if _has_keyword(text, candidate):
                keyword = candidate
                break
        raise UnusableSchema(f"its `{keyword}` cannot be enforced")

    def _plain(self, node: Any, originals: list[Any]) -> Json:
        if not isinstance(node, dict):  # it is `true` or `false`
            if node:
                return {}
            return self.refuse("not")

        unread = {keyword: value for keyword, value in node.items() if keyword not in _ANNOTATIONS}
        if unread in ({"const": {}}, {"enum": [{}]}):
            # This is a tool without arguments, which not every syntax writes as `{}`.
            return {"type": "object", "properties": {}, "additionalProperties": False}

        plain = self._reference(unread) or self._options(unread, originals) or self._value(unread, originals)
        for keyword in unread:
            self.refuse(keyword)
        return plain

    def _reference(self, unread: Json) -> Json | None:
        reference = unread.pop("$ref", None)
        if not reference:
            return None
        if reference not in self._definition_names:
            self._definition_names[reference] = f"d{len(self._definition_names)}"
            self._unwritten_references.append(reference)
        return {"$ref": f"#/$defs/{self._definition_names[reference]}"}

    def _options(self, unread: Json, originals: list[Any]) -> Json | None:
        options = unread.pop("anyOf", None)
        if not options:
            options = unread.pop("oneOf", [])
            self._check_exclusive(options)
        if not options:
            return None
        return {"anyOf": [self._plain(option, originals) for option in options]}

    def _check_exclusive(self, options: list[Any]) -> None:
        """Refuse a `oneOf` if some value matches two of its options. Otherwise it means the same as `anyOf`."""
        if self._is_lenient:
            return
        for place, option in enumerate(options):
            for earlier_option in options[:place]:
                if self._may_match_both(option, earlier_option):
                    self.refuse("oneOf")

    def _may_match_both(self, first: Any, second: Any) -> bool:
        # The two may refer to the definitions, or to the whole schema, which moves to `root`.
        shared = {name: self._canonical[name] for name in ("$schema", *_DEFINITIONS) if name in self._canonical}
        root = {name: value for name, value in self._canonical.items() if name not in shared}
        text = orjson.dumps({"allOf": [first, second]} | shared | {"root": root})
        both = orjson.loads(text.replace(b'"$ref":"#"', b'"$ref":"#/root"'))
        return jsonschema_rs.canonicalize(both, offline=True).satisfiability() != Satisfiability.NO

    def _value(self, unread: Json, originals: list[Any]) -> Json:
        """Rewrite a schema that is neither a reference nor a list of options."""
        branches = []
        for original in originals:
            branches += branches_of(original, self._original)

        plain = {keyword: unread.pop(keyword) for keyword in _AS_THEY_ARE if keyword in unread}
        plain |= self._string(unread)
        self._check_constants(plain)
        plain = with_range(plain, self._bounds(unread))

        types = listed(plain.get("type"))
        if "array" in types:
            plain |= self._array(unread, branches)
        if "object" in types:
            plain |= self._object(unread, plain.get("required", []), branches)
        return plain

    def _string(self, unread: Json) -> Json:
        parts = [unread]
        if "allOf" in unread and all(part.keys() <= {"pattern", "format", "type"} for part in unread["allOf"]):
            parts += unread.pop("allOf")

        formats = []
        patterns = []
        for part in parts:
            if part.get("format") in FORMAT_REGEXES:
                formats.append(part["format"])
            if "pattern" in part:
                patterns += self._patterns(part["pattern"])
        unread.pop("format", None)
        unread.pop("pattern", None)

        plain: Json = {}
        if formats:
            plain["format"] = formats[0]
        if len(patterns) == 1:
            plain["pattern"] = patterns[0]
        elif patterns:
            plain["allOf"] = [{"pattern": pattern} for pattern in patterns]
        return plain

    def _patterns(self, pattern: str) -> list[str]:
        try:
            return plain_patterns(pattern)
        except UnusableSchema:
            if self._is_lenient:
                return []
            raise

    def _check_constants(self, plain: Json) -> None:
        for keyword in ("const", "enum"):
            numbers = [value for value in listed(plain.get(keyword)) if isinstance(value, int | float)]
            if any(abs(number) > _LARGEST_EXACT for number in numbers):
                self.refuse(keyword)

    def _bounds(self, unread: Json) -> Json:
        """Return a number's bounds, narrowed to the numbers that a backend reads exactly."""
        bounds = {keyword: unread.pop(keyword) for keyword in BOUNDS if keyword in unread}

        # In draft 4, an exclusive bound is a flag beside the inclusive one.
        if bounds.get("exclusiveMinimum") is True:
            bounds["exclusiveMinimum"] = bounds.pop("minimum")
        if bounds.get("exclusiveMaximum") is True:
            bounds["exclusiveMaximum"] = bounds.pop("maximum")

        for keyword, bound in bounds.items():
            is_too_high = keyword in LOWER_BOUNDS and bound >= _LARGEST_EXACT
            is_too_low = keyword not in LOWER_BOUNDS and bound <= -_LARGEST_EXACT
            if is_too_high or is_too_low:
                self.refuse(keyword)
            bounds[keyword] = max(min(bound, _LARGEST_EXACT), -_LARGEST_EXACT)
        return bounds

    def _array(self, unread: Json, branches: list[Json]) -> Json:
        first_items = unread.pop("prefixItems", [])
        other_items = unread.pop("items", True)
        if isinstance(other_items, list):  # as drafts before 2020-12 write it
            first_items = other_items
            other_items = unread.pop("additionalItems", True)

        originals = []
        for branch in branches:
            originals += listed(branch.get("items")) + listed(branch.get("prefixItems"))

        plain: Json = {"items": other_items}
        if other_items:
            plain["items"] = self._plain(other_items, originals)
        if first_items:
            plain["prefixItems"] = [self._plain(item, originals) for item in first_items]
        return plain

    def _object(self, unread: Json, required: list[str], branches: list[Json]) -> Json:
        declared, by_pattern, others = _pop_members(unread, required)
        sources = _sources_of({*declared, *required}, branches)

        # The members keep the order that they have in the original.
        names: list[str] = []
        for source in sources:
            names += source["properties"]
        members = {name: declared.get(name, others) for name in [*names, *required, *declared]}
        if by_pattern and members.keys() - declared.keys():
            self.refuse("patternProperties")

        least_members = unread.get("minProperties", 0)
        is_closed = _lists_all_properties(sources) and least_members <= len(members)
        if is_closed or False in declared.values():
            others = False

        properties = {}
        for name, member in members.items():
            if member is not False:
                properties[name] = self._plain(member, [source["properties"].get(name) for source in sources])

        originals = [branch.get("additionalProperties") for branch in branches]
        if others:
            others = self._plain(others, originals) or True
        plain: Json = {"properties": properties, "additionalProperties": others}

        for pattern, member in by_pattern.items():
            patterns = self._patterns(pattern)
            if len(patterns) != 1:
                return plain | self.refuse("patternProperties")
            if member:
                member = self._plain(member, originals)
            plain.setdefault("patternProperties", {})[patterns[0]] = member

        # A grammar would count a repeated name twice, and it counts only members that are not optional.
        can_count = properties.keys() <= set(required) and least_members <= len(required) + 1
        for keyword in ("minProperties", "maxProperties"):
            if can_count and keyword in unread:
                plain[keyword] = unread.pop(keyword)
        return plain


def _as_object(schema: Any) -> Json:
    return schema if isinstance(schema, dict) else {}


def _pop_members(unread: Json, required: list[str]) -> tuple[Json, Json, Any]:
    """Return an object's schemas for members by name, for members by pattern, and for any other member.

    A grammar has no `propertyNames`, so that is said with these three where it can be.
    """
    declared = unread.pop("properties", {})
    by_pattern = unread.pop("patternProperties", {})
    others = unread.pop("additionalProperties", True)

    allowed_names = _names_in(unread.get("propertyNames"))
    if allowed_names is not None and not by_pattern:
        del unread["propertyNames"]
        return {name: declared.get(name, others) for name in allowed_names}, by_pattern, False

    name_pattern = _pattern_in(unread.get("propertyNames"))
    if name_pattern and not (declared or by_pattern or required):
        del unread["propertyNames"]
        return declared, {name_pattern: others}, False
    return declared, by_pattern, others


def _names_in(property_names: Any) -> list[str] | None:
    """Return the names that a `propertyNames` allows, if all that it does is list them."""
    if not isinstance(property_names, dict):
        return None
    keywords = property_names.keys() - {"type"}
    if keywords and keywords <= {"const", "enum"}:
        return listed(property_names.get("const", property_names.get("enum")))
    return None


def _pattern_in(property_names: Any) -> str | None:
    """Return a pattern that says the same as a `propertyNames`, if there is one."""
    if not isinstance(property_names, dict):
        return None
    keywords = property_names.keys() - {"type", "format"}
    if keywords <= {"minLength", "maxLength"}:
        least = property_names.get("minLength", 0)
        most = property_names.get("maxLength", "")
        return f"^{ANY}{{{least},{most}}}$"
    if keywords == {"pattern"}:
        return str(property_names["pattern"])
    return None


def _sources_of(names: set[str], branches: list[Json]) -> list[Json]:
    """Return the parts of the original that an object with these properties came from."""
    objects = [branch for branch in branches if "properties" in branch or "object" in listed(branch.get("type"))]
    with_all_names = [branch for branch in objects if names <= branch.get("properties", {}).keys()]
    is_merged = any("allOf" in branch or "$ref" in branch for branch in branches)
    if with_all_names and (names or not is_merged):
        smallest = min(with_all_names, key=lambda branch: len(branch.get("properties", ())))
        objects = [smallest]
    return [branch for branch in objects if "properties" in branch]


def _lists_all_properties(sources: list[Json]) -> bool:
    """Take a list of properties to be complete unless the schema says that it is not, as vLLM and OpenAI do."""
    for source in sources:
        for keyword in ("additionalProperties", "unevaluatedProperties"):
            if source.get(keyword) not in (None, False):
                return False
    return bool(sources)


def _with_closed_options(node: Any) -> Any:
    """Make the `properties` of every option of an `anyOf` complete. Left open, `{a}` would absorb `{a, b}`."""
    if not isinstance(node, dict):
        return node

    node = dict(node)
    for keyword in ("properties", *_DEFINITIONS):
        if isinstance(node.get(keyword), dict):
            node[keyword] = {name: _with_closed_options(schema) for name, schema in node[keyword].items()}
    for keyword in ("items", "additionalProperties"):
        if keyword in node:
            node[keyword] = _with_closed_options(node[keyword])

    has_own_members = node.keys() & {"properties", "required", "$ref"}
    if "anyOf" in node and not has_own_members:
        node["anyOf"] = [_closed(_with_closed_options(option)) for option in node["anyOf"]]
    return node


def _closed(option: Any) -> Any:
    if not isinstance(option, dict) or not option.get("properties"):
        return option
    has_other_parts = "$ref" in option or "anyOf" in option
    requires_unlisted = set(option.get("required", ())) - option["properties"].keys()
    if has_other_parts or requires_unlisted:
        return option
    return {"additionalProperties": False} | option
