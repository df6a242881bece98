"""A plain schema's grammar in the syntaxes of arguments that xgrammar lacks: Gemma 4's, and Python's."""

import json
import re
from typing import Any, NamedTuple

from gateway.conversation import Json
from gateway.errors import UnusableSchema
from gateway.formats.schemas import listed, referred, types_of
from gateway.formats.tags import any_text, json_value, none_of, one_of, optional, regex, repeated, sequence, until
from gateway.schemas.patterns import for_whole_text

GEMMA_QUOTE = '<|"|>'
_MAX_NODES = 20_000
# Ignoring one of these would let through a value that the schema forbids.
_UNENFORCED = {"prefixItems", "patternProperties", "minProperties", "maxProperties"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_GEMMA_KEY = r"""[^\x00-\x20:,{}\[\]<"][^\x00-\x1f:,{}\[\]<"]*"""  # it is written with no quotes


class Syntax(NamedTuple):
    is_python: bool
    words: dict[bool | None, tuple[str, ...]]
    comma: Json
    any_value: str  # the rules `string` and `key` of a value that has no schema


_ANY_VALUE = r"""
root ::= value
value ::= string | number | word | "[" (value ("," " "? value)*)? "]" | "{" (member ("," " "? member)*)? "}"
member ::= key ":" " "? value
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9]+)?
"""
SYNTAXES = {
    "gemma": Syntax(
        False,
        {True: ("true",), False: ("false",), None: ("null", "None")},
        sequence(","),
        r"""
string ::= "<|\"|>" rest ([^,:}\]] rest)*
rest ::= ([^<] | "<"+ "|"? [^<|"] | "<"+ "\"")* "<"* "<|\"|>"
key ::= [^\x00-\x20:,{}\[\]<"] [^\x00-\x1f:,{}\[\]<"]* | string
word ::= "true" | "false" | "null" | "None"
""",
    ),
    "python": Syntax(
        True,
        {True: ("True", "true"), False: ("False", "false"), None: ("None", "null")},
        regex(", ?"),
        r"""
string ::= "\"" ([^"\\\x00-\x1f] | escape)* "\"" | "'" ([^'\\\x00-\x1f] | escape)* "'"
escape ::= "\\" ["'\\nrt]
key ::= string
word ::= "True" | "False" | "None" | "true" | "false" | "null"
""",
    ),
}


def literal_arguments(schema: Json, syntax: Syntax) -> Json:
    """Gemma's `{a:1,b:<|"|>x<|"|>}`, or Python's `a=1, b="x"`. Raises UnusableSchema."""
    return _Builder(schema, syntax).value({"type": "object"} | schema, is_arguments=True)


class _Builder:
    def __init__(self, root: Json, syntax: Syntax) -> None:
        self._root = root
        self._syntax = syntax
        self._open_references: list[str] = []
        self._nodes = 0

    def value(self, schema: Any, is_arguments: bool = False, quotes: str = "\"'") -> Json:
        """`quotes` are those that a Python string may use here."""
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise UnusableSchema("it is too large for this model's format")
        if schema is True:
            schema = {}
        if unenforced := [name for name in schema.keys() & _UNENFORCED if schema[name] is not False]:
            raise UnusableSchema(f"`{min(unenforced)}` cannot be enforced in this model's format")
        if "$ref" in schema:
            return self._referred(schema["$ref"], is_arguments, quotes)
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else listed(schema["enum"])
            return one_of(*(self._constant(each, quotes) for each in values))
        if "anyOf" in schema:
            return one_of(*(self.value(each, is_arguments, quotes) for each in schema["anyOf"]))
        if not (kinds := types_of(schema)):
            if quotes == "'":
                return self.value({"type": ["string", "number", "boolean", "null"]}, quotes=quotes)
            return {"type": "grammar", "grammar": _ANY_VALUE + self._syntax.any_value}
        return one_of(*(self._of_type(kind, schema, is_arguments, quotes) for kind in kinds))

    def _referred(self, reference: str, is_arguments: bool, quotes: str) -> Json:
        if reference in self._open_references:
            raise UnusableSchema("a `$ref` to itself cannot be enforced in this model's format")
        self._open_references.append(reference)
        value = self.value(referred(reference, self._root), is_arguments, quotes)
        self._open_references.pop()
        return value

    def _of_type(self, kind: str, schema: Json, is_arguments: bool, quotes: str) -> Json:
        match kind:
            case "object":
                return self._object(schema, is_arguments, quotes)
            case "array":
                item = self.value(schema.get("items") or True, quotes=quotes)
                return sequence("[", self._list(item, schema.get("minItems", 0), schema.get("maxItems", -1)), "]")
            case "string":
                return self._string(schema, quotes)
            case "boolean":
                return one_of(*self._syntax.words[True], *self._syntax.words[False])
            case "null":
                return one_of(*self._syntax.words[None])
        return json_value({"type": kind} | {name: schema[name] for name in _BOUNDS if name in schema})

    def _list(self, item: Json, least: int = 0, most: int = -1) -> Json:
        if most == 0:
            return sequence()
        others = (
            [] if most == 1 else [repeated(self._syntax.comma, item, least=max(least - 1, 0), most=max(most - 1, -1))]
        )
        return sequence(item, *others) if least else optional(item, *others)

    def _string(self, schema: Json, quotes: str) -> Json:
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        is_json = self._syntax.is_python and quotes != "'"
        if "allOf" in schema and not is_json:
            raise UnusableSchema("a `pattern` with a look-ahead cannot be enforced in this model's format")
        if schema.keys() & {"pattern", "allOf"} and is_json:  # a JSON string is Python's too
            return json_value(schema | {"type": "string"})
        if "pattern" in schema and (least or most is not None):
            raise UnusableSchema("a `pattern` together with a length limit cannot be enforced in this model's format")
        if not self._syntax.is_python:
            if "pattern" in schema:
                return sequence(GEMMA_QUOTE, regex(for_whole_text(schema["pattern"], "[^<]")), GEMMA_QUOTE)
            rest = any_text(GEMMA_QUOTE) | ({} if most is None else {"max_chars": most - least})
            tag = {"type": "tag", "begin": "", "content": rest, "end": GEMMA_QUOTE}
            start = [regex(f"[^<]{{{least}}}")] if least else []
            # A quote is part of the text unless the next element follows it.
            more = [repeated(none_of(",", "}", "]"), until(GEMMA_QUOTE))] if most is None else []
            return sequence(GEMMA_QUOTE, *start, tag, *more)
        if "pattern" in schema:
            return sequence("'", regex(for_whole_text(schema["pattern"], r"""[^"'\\\x00-\x1f]""")), "'")
        count = f"{{{least},{'' if most is None else most}}}"
        if quotes == "'":  # inside a value that is quoted whole, where an escape would be read twice
            return regex(rf"""'[^"'\\\x00-\x1f]{count}'""")
        return one_of(*(regex(rf"""{quote}([^{quote}\\\x00-\x1f]|\\["'\\nrt]){count}{quote}""") for quote in quotes))

    def _object(self, schema: Json, is_arguments: bool, quotes: str) -> Json:
        are_keywords = is_arguments and self._syntax.is_python
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        if properties := schema.get("properties"):
            names = properties if self._syntax.is_python else sorted(properties, key=str.lower)  # as Gemma's template
            members = [(self._member(name, properties[name], are_keywords, quotes), name in required) for name in names]
            body = self._members(members) if required else optional(self._members(members))
        elif others is False:
            body = sequence()
        else:
            python_key = regex(_WORD) if are_keywords else self._string({}, quotes)
            key = python_key if self._syntax.is_python else regex(_GEMMA_KEY)
            body = self._list(sequence(key, "=" if are_keywords else regex(": ?"), self.value(others, quotes=quotes)))
        return body if are_keywords else sequence("{", body, "}")

    def _member(self, name: str, schema: Any, is_keyword: bool, quotes: str) -> Json:
        value = self.value(schema, quotes=quotes)
        if not is_keyword:
            return sequence(self._constant(name, quotes) if self._syntax.is_python else name, regex(": ?"), value)
        if not re.fullmatch(_WORD, name):
            raise UnusableSchema("in this model's format, an argument's name has only letters, digits and `_`")
        kinds = types_of(referred(schema.get("$ref"), self._root) or schema) if isinstance(schema, dict) else []
        if kinds and "string" not in kinds:  # Llama 4's template puts every value in quotes
            value = one_of(value, sequence('"', self.value(schema, quotes="'"), '"'))
        return sequence(f"{name}=", value)

    def _members(self, members: list[tuple[Json, bool]]) -> Json:
        """At least one of them, in their order, with all that are required."""
        comma = self._syntax.comma

        def following(later: list[tuple[Json, bool]]) -> list[Json]:
            return [(sequence if is_required else optional)(comma, member) for member, is_required in later]

        first = next((place for place, (_, is_required) in enumerate(members) if is_required), None)
        if first is not None:
            leading = [optional(member, comma) for member, _ in members[:first]]
            return sequence(*leading, members[first][0], *following(members[first + 1 :]))
        if len(members) == 1:
            return members[0][0]
        # Halving keeps the grammar's size near the schema's.
        front, back = members[: len(members) // 2], members[len(members) // 2 :]
        return one_of(sequence(self._members(front), *following(back)), self._members(back))

    def _constant(self, value: Any, quotes: str) -> Json:
        if isinstance(value, str) and not self._syntax.is_python:
            return sequence(GEMMA_QUOTE + value + GEMMA_QUOTE)
        if isinstance(value, str):
            body = json.dumps(value, ensure_ascii=False)[1:-1].replace("'", "\\'")
            return one_of(*(quote + body + quote for quote in quotes))
        if isinstance(value, dict):
            members = {name: {"const": each} for name, each in value.items()}
            return self._object(
                {"properties": members, "required": [*value], "additionalProperties": False}, False, quotes
            )
        if isinstance(value, list):
            items = [part for each in value for part in (self._syntax.comma, self._constant(each, quotes))]
            return sequence("[", *items[1:], "]")
        return one_of(*self._syntax.words[value]) if value is None or isinstance(value, bool) else sequence(repr(value))
