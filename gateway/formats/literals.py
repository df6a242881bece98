"""This module writes a plain schema's grammar in the two syntaxes that xgrammar lacks: Gemma 4's and Python's."""

import json
import re
from typing import Any, NamedTuple

from gateway.conversation import Json
from gateway.errors import UnusableSchema
from gateway.formats.schemas import referred, types_of, values_of
from gateway.formats.tags import any_text, json_value, none_of, one_of, optional, regex, repeated, sequence, until
from gateway.schemas.patterns import for_whole_text
from gateway.schemas.string_formats import FORMAT_REGEXES

GEMMA_QUOTE = '<|"|>'

# A Python string may use either quote, except inside a value that is itself in double quotes.
_EITHER_QUOTE = "\"'"
_SINGLE_QUOTE = "'"

_MAX_NODES = 20_000
# Ignoring one of these would let through a value that the schema forbids.
_UNENFORCED = ("maxProperties", "minProperties", "patternProperties", "prefixItems")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_GEMMA_KEY = r"""[^\x00-\x20:,{}\[\]<"][^\x00-\x1f:,{}\[\]<"]*"""  # it is written with no quotes
_PLAIN_CHARACTER = r"""[^"'\\\x00-\x1f]"""  # it needs no escape in any Python string


class LiteralSyntax(NamedTuple):
    """A syntax says how one format writes the values of its arguments."""

    is_python: bool
    words: dict[bool | None, tuple[str, ...]]
    comma: Json
    any_value: str  # the rules that `_ANY_VALUE` lacks


class _Member(NamedTuple):
    grammar: Json
    is_required: bool


_ANY_VALUE = r"""
root ::= value
value ::= string | number | word | "[" (value ("," " "? value)*)? "]" | "{" (member ("," " "? member)*)? "}"
member ::= key ":" " "? value
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9]+)?
"""
LITERAL_SYNTAXES = {
    "gemma": LiteralSyntax(
        is_python=False,
        words={True: ("true",), False: ("false",), None: ("null", "None")},
        comma=sequence(","),
        any_value=r"""
string ::= "<|\"|>" rest ([^,:}\]] rest)*
rest ::= ([^<] | "<"+ "|"? [^<|"] | "<"+ "\"")* "<"* "<|\"|>"
key ::= [^\x00-\x20:,{}\[\]<"] [^\x00-\x1f:,{}\[\]<"]* | string
word ::= "true" | "false" | "null" | "None"
""",
    ),
    "python": LiteralSyntax(
        is_python=True,
        words={True: ("True", "true"), False: ("False", "false"), None: ("None", "null")},
        comma=regex(", ?"),
        any_value=r"""
string ::= "\"" ([^"\\\x00-\x1f] | escape)* "\"" | "'" ([^'\\\x00-\x1f] | escape)* "'"
escape ::= "\\" ["'\\nrt]
key ::= string
word ::= "True" | "False" | "None" | "true" | "false" | "null"
""",
    ),
}


def literal_arguments(schema: Json, syntax: LiteralSyntax) -> Json:
    """Return the grammar of Gemma's `{a:1,b:<|"|>x<|"|>}` or of Python's `a=1, b="x"`, or raise UnusableSchema."""
    return _LiteralBuilder(schema, syntax).value({"type": "object"} | schema, _EITHER_QUOTE, is_arguments=True)


class _LiteralBuilder:
    """A builder writes one schema's grammar. Its methods take the `quotes` that a Python string may use there."""

    def __init__(self, root: Json, syntax: LiteralSyntax) -> None:
        self._root = root
        self._syntax = syntax
        self._open_references: list[str] = []
        self._nodes = 0

    def value(self, schema: Any, quotes: str, is_arguments: bool = False) -> Json:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise UnusableSchema("it is too large for this model's format")
        if schema is True:
            schema = {}
        for keyword in _UNENFORCED:
            if schema.get(keyword, False) is not False:
                raise UnusableSchema(f"`{keyword}` cannot be enforced in this model's format")

        if "$ref" in schema:
            return self._referred(schema["$ref"], quotes, is_arguments)
        if "const" in schema or "enum" in schema:
            return one_of(*(self._constant(constant, quotes) for constant in values_of(schema)))
        if "anyOf" in schema:
            return one_of(*(self.value(option, quotes, is_arguments) for option in schema["anyOf"]))

        kinds = types_of(schema)
        if kinds:
            return one_of(*(self._of_type(kind, schema, quotes, is_arguments) for kind in kinds))
        if quotes == _SINGLE_QUOTE:
            return self.value({"type": ["string", "number", "boolean", "null"]}, quotes)
        return {"type": "grammar", "grammar": _ANY_VALUE + self._syntax.any_value}

    def _referred(self, reference: str, quotes: str, is_arguments: bool) -> Json:
        if reference in self._open_references:
            raise UnusableSchema("a `$ref` to itself cannot be enforced in this model's format")
        self._open_references.append(reference)
        value = self.value(referred(reference, self._root), quotes, is_arguments)
        self._open_references.pop()
        return value

    def _of_type(self, kind: str, schema: Json, quotes: str, is_arguments: bool) -> Json:
        match kind:
            case "object":
                return self._object(schema, quotes, is_arguments)
            case "array":
                item = self.value(schema.get("items") or True, quotes)
                items = self._list(item, schema.get("minItems", 0), schema.get("maxItems", -1))
                return sequence("[", items, "]")
            case "string" if self._syntax.is_python:
                return _python_string(schema, quotes)
            case "string":
                return _gemma_string(schema)
            case "boolean":
                return one_of(*self._syntax.words[True], *self._syntax.words[False])
            case "null":
                return one_of(*self._syntax.words[None])
        bounds = {keyword: schema[keyword] for keyword in _BOUNDS if keyword in schema}
        return json_value({"type": kind} | bounds)

    def _list(self, item: Json, least: int = 0, most: int = -1) -> Json:
        """Return a grammar of items with commas between them. If `most` is -1, their number has no limit."""
        if most == 0:
            return sequence()
        items = [item]
        if most != 1:
            items.append(repeated(self._syntax.comma, item, least=max(least - 1, 0), most=max(most - 1, -1)))
        if least:
            return sequence(*items)
        return optional(*items)

    def _object(self, schema: Json, quotes: str, is_arguments: bool = False) -> Json:
        are_keywords = is_arguments and self._syntax.is_python
        others = schema.get("additionalProperties", True)
        if schema.get("properties"):
            body = self._declared_members(schema, quotes, are_keywords)
        elif others is False:
            body = sequence()
        else:
            body = self._any_members(others, quotes, are_keywords)

        if are_keywords:
            return body
        return sequence("{", body, "}")

    def _any_members(self, schema: Any, quotes: str, are_keywords: bool) -> Json:
        """Return a grammar of members that have any names, and values that match `schema`."""
        key: list[Json | str]
        if are_keywords:
            key = [regex(_WORD), "="]
        elif self._syntax.is_python:
            key = [_python_string({}, quotes), regex(": ?")]
        else:
            key = [regex(_GEMMA_KEY), regex(": ?")]
        return self._list(sequence(*key, self.value(schema, quotes)))

    def _declared_members(self, schema: Json, quotes: str, are_keywords: bool) -> Json:
        properties = schema["properties"]
        required = schema.get("required", [])
        names = list(properties)
        if not self._syntax.is_python:
            names.sort(key=str.lower)  # as Gemma's template does

        members = []
        for name in names:
            if are_keywords:
                grammar = self._keyword_argument(name, properties[name], quotes)
            else:
                grammar = self._member(name, properties[name], quotes)
            members.append(_Member(grammar, is_required=name in required))

        if required:
            return self._some_of(members)
        return optional(self._some_of(members))

    def _member(self, name: str, schema: Any, quotes: str) -> Json:
        key: Json | str = name
        if self._syntax.is_python:
            key = self._constant(name, quotes)
        return sequence(key, regex(": ?"), self.value(schema, quotes))

    def _keyword_argument(self, name: str, schema: Any, quotes: str) -> Json:
        value = self.value(schema, quotes)
        if not re.fullmatch(_WORD, name):
            raise UnusableSchema("in this model's format, an argument's name has only letters, digits and `_`")

        # Llama 4's template puts every value in quotes, even one that is not a string.
        if isinstance(schema, dict):
            kinds = types_of(referred(schema.get("$ref"), self._root) or schema)
            if kinds and "string" not in kinds:
                quoted = sequence('"', self.value(schema, _SINGLE_QUOTE), '"')
                value = one_of(value, quoted)
        return sequence(f"{name}=", value)

    def _some_of(self, members: list[_Member]) -> Json:
        """Return a grammar of at least one of the members, in their order, with all that are required."""
        for place, member in enumerate(members):
            if member.is_required:
                leading = [optional(earlier.grammar, self._syntax.comma) for earlier in members[:place]]
                return sequence(*leading, member.grammar, *self._after_commas(members[place + 1 :]))
        if len(members) == 1:
            return members[0].grammar

        # Any of them may come first. Halving the list keeps the grammar's size near the schema's.
        middle = len(members) // 2
        front = members[:middle]
        back = members[middle:]
        starting_in_front = sequence(self._some_of(front), *self._after_commas(back))
        return one_of(starting_in_front, self._some_of(back))

    def _after_commas(self, members: list[_Member]) -> list[Json]:
        parts = []
        for member in members:
            if member.is_required:
                parts.append(sequence(self._syntax.comma, member.grammar))
            else:
                parts.append(optional(self._syntax.comma, member.grammar))
        return parts

    def _constant(self, value: Any, quotes: str) -> Json:
        match value:
            case str() if self._syntax.is_python:
                body = json.dumps(value, ensure_ascii=False)[1:-1].replace("'", "\\'")
                return one_of(*(quote + body + quote for quote in quotes))
            case str():
                return sequence(GEMMA_QUOTE + value + GEMMA_QUOTE)
            case dict():
                properties = {name: {"const": member} for name, member in value.items()}
                schema = {"properties": properties, "required": list(value), "additionalProperties": False}
                return self._object(schema, quotes)
            case list():
                parts: list[Json] = []
                for item in value:
                    if parts:
                        parts.append(self._syntax.comma)
                    parts.append(self._constant(item, quotes))
                return sequence("[", *parts, "]")
            case bool() | None:
                return one_of(*self._syntax.words[value])
        return sequence(repr(value))


def _gemma_string(schema: Json) -> Json:
    _check_string_limits(schema)
    if "format" in schema:
        return sequence(GEMMA_QUOTE, regex(FORMAT_REGEXES[schema["format"]]), GEMMA_QUOTE)
    if "pattern" in schema:
        return sequence(GEMMA_QUOTE, regex(for_whole_text(schema["pattern"], "[^<]")), GEMMA_QUOTE)

    least = schema.get("minLength", 0)
    most = schema.get("maxLength")
    parts = []
    if least:
        parts.append(regex(f"[^<]{{{least}}}"))
    if most is None:
        # A quote is part of the text unless the next element follows it.
        text = any_text(GEMMA_QUOTE)
        more = [repeated(none_of(",", "}", "]"), until(GEMMA_QUOTE))]
    else:
        text = any_text(GEMMA_QUOTE) | {"max_chars": most - least}
        more = []
    parts.append({"type": "tag", "begin": "", "content": text, "end": GEMMA_QUOTE})
    return sequence(GEMMA_QUOTE, *parts, *more)


def _python_string(schema: Json, quotes: str) -> Json:
    least = schema.get("minLength", 0)
    most = schema.get("maxLength", "")
    count = f"{{{least},{most}}}"

    if quotes == _SINGLE_QUOTE:
        # The string is inside a value that is quoted whole, where an escape would be read twice.
        _check_string_limits(schema)
        if "format" in schema:
            without_apostrophes = FORMAT_REGEXES[schema["format"]].replace("'", "")
            return sequence("'", regex(without_apostrophes), "'")
        if "pattern" in schema:
            return sequence("'", regex(for_whole_text(schema["pattern"], _PLAIN_CHARACTER)), "'")
        return regex(f"'{_PLAIN_CHARACTER}{count}'")

    if "pattern" in schema or "format" in schema or "allOf" in schema:
        return json_value(schema | {"type": "string"})  # a JSON string is a Python string too
    return one_of(*(regex(rf"""{quote}([^{quote}\\\x00-\x1f]|\\["'\\nrt]){count}{quote}""") for quote in quotes))


def _check_string_limits(schema: Json) -> None:
    """Refuse a string that has more conditions than one regex can hold.

    Zod and Pydantic add a pattern or a length to a `format`. The grammar then takes the format, because the check of
    the finished call covers patterns and lengths, but no format.
    """
    if "format" in schema:
        return
    if "allOf" in schema:
        raise UnusableSchema("a `pattern` with a look-ahead cannot be enforced in this model's format")
    has_length_limit = schema.get("minLength") or "maxLength" in schema
    if "pattern" in schema and has_length_limit:
        raise UnusableSchema("a `pattern` together with a length limit cannot be enforced in this model's format")
