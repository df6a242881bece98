"""A schema in the few keywords that a grammar can enforce. It allows no value that the original forbids."""

import math
from typing import Any

import jsonschema_rs
import orjson
from jsonschema_rs.canonical import CanonicalizationError, CanonicalKind, Satisfiability

from gateway.conversation import Json
from gateway.errors import UnusableSchema
from gateway.formats.schemas import branches_of, listed, referred
from gateway.schemas.patterns import ANY, plain_patterns
from gateway.schemas.validation import PATTERN_OPTIONS, in_its_draft

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_AS_THEY_ARE = ("type", "const", "enum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems", "required")
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"$schema", "contentEncoding", "contentMediaType", *_DEFINITIONS}
# Each can leave a condition that no grammar has. The first that the schema has is the one that is named.
_COMBINING = (
    *("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "not", "if", "oneOf"),
    *("dependentSchemas", "dependencies", "contains", "patternProperties", "allOf", "$ref"),
)
# With these, a narrower part could widen the whole, or leave nothing of it.
_AGAINST_CLOSING = ("not", "if", "oneOf", "allOf", "unevaluatedProperties", "minProperties", "dependentRequired")
_EXACT = 2**53  # backends read numbers as floats
_MOST_LISTED = 2000
_SLIVER_DIGITS = 9


def plain_schema(schema: Any, is_lenient: bool = False) -> Json:
    """Raises UnusableSchema, unless it `is_lenient`, which leaves out what cannot be enforced."""
    if isinstance(schema, dict) and "properties" in schema and "type" not in schema:
        schema = schema | {"type": "object"}
    schema = in_its_draft(schema)
    text = orjson.dumps(schema).decode()
    if '"anyOf":' in text and not any(f'"{each}":' in text for each in _AGAINST_CLOSING):
        schema = _with_closed_options(schema)
    try:
        canonical = jsonschema_rs.canonicalize(
            schema, validate_formats=True, pattern_options=PATTERN_OPTIONS, offline=True
        )
    except (CanonicalizationError, jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        keyword = "pattern" if "attern" in type(error).__name__ else "$ref"
        raise UnusableSchema(f"a `{keyword}` is not valid, or points outside the schema") from None
    if canonical.kind == CanonicalKind.FALSE or canonical.satisfiability() == Satisfiability.NO:
        raise UnusableSchema("nothing matches it")
    rewriter = _Rewriter(schema, canonical.to_json_schema(), is_lenient)
    return rewriter.refuse(None) if canonical.kind == CanonicalKind.RAW else rewriter.whole()


class _Rewriter:
    """The canonical form has merged and simplified what it can. It has also lost the order of properties."""

    def __init__(self, original: Any, canonical: Any, is_lenient: bool) -> None:
        self._original = original if isinstance(original, dict) else {}
        self._canonical = canonical if isinstance(canonical, dict) else {}
        self._is_lenient = is_lenient
        self._names: dict[str, str] = {}  # by reference
        self._waiting: list[str] = []

    def whole(self) -> Json:
        root, definitions = self._plain(self._canonical, [self._original]), {}
        while self._waiting:
            reference = self._waiting.pop()
            target = referred(reference, self._canonical)
            plain = (
                self.refuse("$ref") if target is None else self._plain(target, [referred(reference, self._original)])
            )
            definitions[self._names[reference]] = plain
        return root | {"$defs": definitions} if definitions else root

    def refuse(self, keyword: str | None) -> Json:
        if self._is_lenient:
            return {}
        text = orjson.dumps(self._original).decode()
        named = next((each for each in (keyword, *_COMBINING) if f'"{each}":' in text), keyword)
        raise UnusableSchema(f"its `{named}` cannot be enforced")

    def _plain(self, node: Any, originals: list[Any]) -> Json:
        if not isinstance(node, dict):
            return {} if node else self.refuse("not")
        left = {name: value for name, value in node.items() if name not in _ANNOTATIONS}
        if left in ({"const": {}}, {"enum": [{}]}):  # a tool without arguments, which not every syntax writes as `{}`
            return {"type": "object", "properties": {}, "additionalProperties": False}
        if reference := left.pop("$ref", None):
            if reference not in self._names:
                self._names[reference] = f"d{len(self._names)}"
                self._waiting.append(reference)
            plain: Json = {"$ref": f"#/$defs/{self._names[reference]}"}
        elif options := left.pop("anyOf", None) or self._exclusive(left.pop("oneOf", [])):
            plain = {"anyOf": [self._plain(each, originals) for each in options]}
        else:
            branches = [each for original in originals for each in branches_of(original, self._original)]
            plain = {name: left.pop(name) for name in _AS_THEY_ARE if name in left}
            plain |= self._string(left) | self._number(left, plain)
            plain |= self._array(left, branches) if "array" in listed(plain.get("type")) else {}
            plain |= self._object(left, plain, branches) if "object" in listed(plain.get("type")) else {}
        for keyword in left:
            self.refuse(keyword)
        return plain

    def _exclusive(self, options: list[Any]) -> list[Any]:
        """`oneOf` is `anyOf` if no value matches two of its options."""
        shared = {name: self._canonical[name] for name in ("$schema", *_DEFINITIONS) if name in self._canonical}
        root = {name: value for name, value in self._canonical.items() if name not in shared}
        for place, first in enumerate([] if self._is_lenient else options):
            for second in options[:place]:
                both = orjson.dumps({"allOf": [first, second]} | shared | {"root": root})
                both = both.replace(b'"$ref":"#"', b'"$ref":"#/root"')
                if jsonschema_rs.canonicalize(orjson.loads(both), offline=True).satisfiability() != Satisfiability.NO:
                    self.refuse("oneOf")
        return options

    def _string(self, left: Json) -> Json:
        parts = [left]
        if all(each.keys() <= {"pattern", "format", "type"} for each in left.get("allOf", [{"": None}])):
            parts += left.pop("allOf")
        formats = [name for each in parts if (name := each.get("format")) in _FORMATS]
        patterns = [plain for each in parts if "pattern" in each for plain in self._patterns(each["pattern"])]
        left.pop("format", None), left.pop("pattern", None)
        plain: Json = {"format": formats[0]} if formats else {}
        if len(patterns) > 1:
            return plain | {"allOf": [{"pattern": each} for each in patterns]}
        return plain | {"pattern": patterns[0]} if patterns else plain

    def _patterns(self, pattern: str) -> list[str]:
        try:
            return plain_patterns(pattern)
        except UnusableSchema:
            if self._is_lenient:
                return []
            raise

    def _number(self, left: Json, plain: Json) -> Json:
        for name in plain.keys() & {"const", "enum"}:
            if any(isinstance(each, int | float) and abs(each) > _EXACT for each in listed(plain[name])):
                self.refuse(name)
        bounds = {name: left.pop(name) for name in _BOUNDS if name in left}
        for strict, loose in zip(_BOUNDS[2:], _BOUNDS[:2], strict=True):
            if bounds.get(strict) is True:  # in draft 4
                bounds[strict] = bounds.pop(loose)
        for name, bound in bounds.items():
            is_lower = "inimum" in name
            if (bound if is_lower else -bound) >= _EXACT:
                self.refuse(name)
            bounds[name] = max(min(bound, _EXACT), -_EXACT)
        if listing := _multiples(plain, bounds):
            return listing
        if "multipleOf" in plain and max(bounds.get("minimum", -1), bounds.get("exclusiveMinimum", -1)) < 0:
            return _split_at_zero(plain, bounds)
        return _clear_of_whole_bound(bounds)

    def _array(self, left: Json, branches: list[Json]) -> Json:
        firsts, rest = left.pop("prefixItems", []), left.pop("items", True)
        if isinstance(rest, list):  # before draft 2020
            firsts, rest = rest, left.pop("additionalItems", True)
        inner = [each for branch in branches for name in ("items", "prefixItems") for each in listed(branch.get(name))]
        plain: Json = {"items": rest and self._plain(rest, inner)}
        return plain | {"prefixItems": [self._plain(each, inner) for each in firsts]} if firsts else plain

    def _object(self, left: Json, plain: Json, branches: list[Json]) -> Json:
        declared, required = left.pop("properties", {}), plain.get("required", [])
        others, by_pattern = left.pop("additionalProperties", True), left.pop("patternProperties", {})
        allowed = _names_in(left.get("propertyNames"))
        if allowed is not None and not by_pattern:
            del left["propertyNames"]
            declared, others = {name: declared.get(name, others) for name in allowed}, False
        elif not (declared or by_pattern or required) and (pattern := _pattern_in(left.get("propertyNames"))):
            del left["propertyNames"]
            by_pattern, others = {pattern: others}, False
        models = _models_for({*declared, *required}, branches)
        names = dict.fromkeys([*(name for each in models for name in each["properties"]), *required, *declared])
        if by_pattern and names.keys() - declared.keys():
            self.refuse("patternProperties")
        members = {name: declared.get(name, others) for name in names}
        # Like vLLM and OpenAI, it takes a list of properties to be complete unless the schema says that it is not.
        extras = (each.get(name) for each in models for name in ("additionalProperties", "unevaluatedProperties"))
        is_complete = models and all(each in (None, False) for each in extras)
        if (is_complete and left.get("minProperties", 0) <= len(members)) or False in declared.values():
            others = False
        made: Json = {"properties": {}}
        for name, member in members.items():
            if member is not False:
                made["properties"][name] = self._plain(member, [each["properties"].get(name) for each in models])
        inner = [each.get("additionalProperties") for each in branches]
        made["additionalProperties"] = others and (self._plain(others, inner) or True)
        for pattern, member in by_pattern.items():
            if len(patterns := self._patterns(pattern)) != 1:
                return made | self.refuse("patternProperties")
            made.setdefault("patternProperties", {})[patterns[0]] = member and self._plain(member, inner)
        # A grammar would count a name twice, and counts only members that are not optional.
        is_counted = made["properties"].keys() <= {*required} and left.get("minProperties", 0) <= len(required) + 1
        return made | {
            name: left.pop(name) for name in ("minProperties", "maxProperties") if is_counted and name in left
        }


def _with_closed_options(node: Any) -> Any:
    """An option's `properties` count as complete. Left open, `{a}` would absorb `{a, b}`."""
    if not isinstance(node, dict):
        return node
    node = node | {
        keyword: {name: _with_closed_options(each) for name, each in node[keyword].items()}
        for keyword in ("properties", *_DEFINITIONS)
        if isinstance(node.get(keyword), dict)
    }
    node |= {name: _with_closed_options(node[name]) for name in ("items", "additionalProperties") if name in node}
    if "anyOf" in node and not node.keys() & {"properties", "required", "$ref"}:
        node["anyOf"] = [_closed(_with_closed_options(each)) for each in node["anyOf"]]
    return node


def _closed(option: Any) -> Any:
    is_listing = isinstance(option, dict) and option.get("properties") and not option.keys() & {"$ref", "anyOf"}
    is_whole = is_listing and option["properties"].keys() >= {*option.get("required", ())}
    return {"additionalProperties": False} | option if is_whole else option


def _clear_of_whole_bound(bounds: Json) -> Json:
    """llguidance takes a range such as (1, 1.5] to include 1, so the bound moves inward by a sliver."""
    for near, far, sign in [("exclusiveMinimum", "aximum", 1), ("exclusiveMaximum", "inimum", -1)]:
        edge, other = bounds.get(near), next((bounds[name] for name in bounds if far in name), math.inf * sign)
        if edge is not None and edge % 1 == 0 and sign * edge >= 0 and (width := abs(other - edge)) < 1:
            sliver = 10.0 ** (math.floor(math.log10(width)) - _SLIVER_DIGITS)
            bounds[near] = edge + sign * max(sliver, math.ulp(edge))
    return bounds


def _models_for(names: set[str], branches: list[Json]) -> list[Json]:
    """The parts of the original that an object with these properties came from."""
    objects = [each for each in branches if "properties" in each or "object" in listed(each.get("type"))]
    whole = [each for each in objects if names <= each.get("properties", {}).keys()]
    if whole and (names or not any(each.keys() & {"allOf", "$ref"} for each in branches)):
        objects = [min(whole, key=lambda each: len(each.get("properties", ())))]
    return [each for each in objects if "properties" in each]


def _names_in(names: Any) -> list[str] | None:
    if isinstance(names, dict) and names.keys() <= {"const", "enum", "type"} and names.keys() - {"type"}:
        return listed(names.get("const", names.get("enum")))
    return None


def _pattern_in(names: Any) -> str | None:
    keywords = names.keys() - {"type", "format"} if isinstance(names, dict) else {""}
    if keywords <= {"minLength", "maxLength"}:
        return f"^{ANY}{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return str(names["pattern"]) if keywords == {"pattern"} else None


def _split_at_zero(plain: Json, bounds: Json) -> Json:
    """llguidance writes no negative multiple, and a model must not be made to drop a sign.

    So the grammar allows any negative number in the range, and the finished text is validated.
    """
    kind = {"type": plain.pop("type", "number")}
    step = {"multipleOf": plain.pop("multipleOf")}
    lower = {name: bound for name, bound in bounds.items() if "inimum" in name}
    upper = {name: bound for name, bound in bounds.items() if name not in lower}
    if upper.get("maximum", 0) < 0 or upper.get("exclusiveMaximum", 1) <= 0:
        return kind | _clear_of_whole_bound(bounds)
    negative = _clear_of_whole_bound(lower | {"exclusiveMaximum": 0})
    return {"anyOf": [kind | step | upper | {"minimum": 0}, kind | negative]}


def _multiples(plain: Json, bounds: Json) -> Json | None:
    """llguidance writes no negative multiple, so a short range that has some is listed."""
    step = plain.get("multipleOf")
    if not (isinstance(step, int) and bounds.keys() == {"minimum", "maximum"} and bounds["minimum"] < 0):
        return None
    values = range(math.ceil(bounds["minimum"] / step) * step, math.floor(bounds["maximum"]) + 1, step)
    if len(values) > _MOST_LISTED:
        return None
    del plain["multipleOf"]
    return {"enum": list(values)}
