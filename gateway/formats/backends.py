"""This module picks the grammar backend for a constraint, and writes the constraint in that backend's terms.

xgrammar runs regexes, grammars and simple schemas. llguidance runs the schemas for which xgrammar would allow too much
or too little, and long lists of tools, which xgrammar takes too long to compile.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from gateway.conversation import Constraint, Grammar, Json
from gateway.errors import UnusableSchema
from gateway.formats import guidance, xgrammar_checks
from gateway.formats.free_text import free_text_arguments
from gateway.formats.grammars import ANY_ARGUMENTS, FREE_TEXT, LENIENT
from gateway.formats.lark import Untranslatable, lark_of_schema, lark_of_tag
from gateway.formats.literals import LITERAL_SYNTAXES, literal_arguments
from gateway.formats.schemas import subschemas
from gateway.formats.tags import as_constraint, nodes_in, with_schemas
from gateway.formats.xml_arguments import XML_STYLES, xml_arguments
from gateway.schemas.plain import plain_schema

_UNSOUND_IN_XGRAMMAR = ("multipleOf", "allOf", "patternProperties", "minProperties", "maxProperties")
_BETTER_IN_GUIDANCE = {"pattern", "format", "minLength", "maxLength", "prefixItems", *_UNSOUND_IN_XGRAMMAR}
_MANY_NODES = 300
_MANY_CHARACTERS = 30_000
_MANY_ITEMS = 100

# It takes a plain schema and the style of its arguments, and raises UnusableSchema if a backend cannot run them.
_Check = Callable[[Json, str], None]


def grammar_for(constraint: Constraint, compiler: Any = None) -> Grammar:
    """Return the grammar that an engine runs for a constraint, or raise UnusableSchema.

    Given a model's xgrammar `compiler`, this does all the work that the engine will.
    """
    if constraint.kind == "json_schema":
        grammar = _grammar_for_schema(orjson.loads(constraint.value))
    elif constraint.kind == "structural_tag":
        grammar = _grammar_for_tag(orjson.loads(constraint.value)["format"])
    else:
        grammar = Grammar(constraint)

    if grammar.lark is None:
        xgrammar_checks.check(grammar.constraint, compiler)
    else:
        guidance.check(grammar.lark)
    return grammar


def accepts(grammar: Grammar, text: str) -> bool:
    """Return whether a structural tag lets a model write `text` and then end."""
    if grammar.lark:
        return guidance.accepts(grammar.lark, text)
    return xgrammar_checks.accepts(grammar.constraint, text)


def _grammar_for_schema(schema: Any) -> Grammar:
    is_lenient = isinstance(schema, dict) and LENIENT in schema
    plain = plain_schema(schema, is_lenient)
    constraint = Constraint("json_schema", orjson.dumps(plain or {"$comment": "any"}).decode())
    if _prefers_guidance(plain):
        return Grammar(constraint, lark_of_schema(plain))
    return Grammar(constraint)


def _grammar_for_tag(given: Json) -> Grammar:
    for node in nodes_in(given):
        if node.get("type") == "grammar" and isinstance(node.get("grammar"), str):
            node["grammar"] = xgrammar_checks.as_ebnf(node["grammar"])  # a tag takes no other syntax

    tag = with_schemas(given, partial(_plain_node, check=_check_for_guidance))
    nodes = list(nodes_in(tag))
    constraint = as_constraint(tag)

    needs_guidance = any(_prefers_guidance(node["json_schema"]) for node in nodes if "json_schema" in node)
    if needs_guidance:
        try:
            return Grammar(constraint, _lark_for(tag))
        except Untranslatable:
            # xgrammar has to run it after all, so what xgrammar would get wrong is refused.
            checked = with_schemas(given, partial(_plain_node, check=_check_for_xgrammar))
            return Grammar(as_constraint(checked))

    is_large = len(nodes) > _MANY_NODES or len(constraint.value) > _MANY_CHARACTERS
    constraint = as_constraint(with_schemas(tag, partial(_without_xml_style, for_guidance=False)))
    if is_large:
        with suppress(Untranslatable):
            return Grammar(constraint, _lark_for(tag))
    return Grammar(constraint)


def _lark_for(tag: Json) -> str:
    return lark_of_tag(with_schemas(tag, partial(_without_xml_style, for_guidance=True)))


def _plain_node(node: Json, check: _Check) -> Json:
    """Rewrite a tag's node that holds a schema, so that it has only what a grammar can enforce."""
    schema = node["json_schema"]
    style = node.get("style", "json")
    marks = schema if isinstance(schema, dict) else {}

    free_text = marks.get(FREE_TEXT)
    if free_text:
        arguments = free_text_arguments(free_text["syntax"], free_text["definition"], style)
        if arguments:
            return arguments

    def node_for(plain: Json) -> Json:
        check(plain, style)
        if style in LITERAL_SYNTAXES:
            return literal_arguments(plain, LITERAL_SYNTAXES[style])
        return node | {"json_schema": plain, "style": style}

    is_lenient = LENIENT in marks
    try:
        return node_for(plain_schema(schema, is_lenient))
    except UnusableSchema:
        if not is_lenient:
            raise
        return node_for(ANY_ARGUMENTS)


def _without_xml_style(node: Json, for_guidance: bool) -> Json:
    """Replace a node in one of xgrammar's XML styles with raygate's own grammar for that style."""
    style = XML_STYLES.get(node["style"])
    if style is None:
        return node
    return xml_arguments(node["json_schema"], style, for_guidance)


def feature_beyond_xgrammar(constraint: Constraint) -> str | None:
    """Name what makes a constraint from `grammar_for` need llguidance, or return None if it is only large."""
    given = orjson.loads(constraint.value)
    schemas = [given]
    if constraint.kind == "structural_tag":
        schemas = [node["json_schema"] for node in nodes_in(given["format"]) if "json_schema" in node]

    for plain in schemas:
        for schema in subschemas(plain):
            feature = _hard_for_xgrammar(schema)
            if feature:
                return feature
    return None


def _prefers_guidance(plain: Json) -> bool:
    return any(_hard_for_xgrammar(schema) for schema in subschemas(plain))


def _hard_for_xgrammar(schema: Json) -> str | None:
    """Name what xgrammar would get wrong in a schema, without looking into the schemas that it holds."""
    hard_keywords = _BETTER_IN_GUIDANCE.intersection(schema)
    if hard_keywords:
        return f"`{min(hard_keywords)}`"
    if schema.get("type") == "number" and len(schema) > 1:
        return "a `minimum` or `maximum` for a number"
    if schema.get("properties") and schema["additionalProperties"]:
        return "`additionalProperties` beside `properties`"

    longest_list = max(schema.get("minItems", 0), schema.get("maxItems", 0), len(schema.get("enum", ())))
    if longest_list > _MANY_ITEMS:
        return f"a `minItems`, `maxItems` or `enum` of over {_MANY_ITEMS}"

    fixed_texts = [*schema.get("properties", ()), *schema.get("enum", ()), schema.get("const")]
    if b"\\" in orjson.dumps(fixed_texts):
        return "a name or a value that JSON must escape"
    return None


def _check_for_guidance(plain: Json, style: str) -> None:
    """Check one tool's schema alone, so that a lenient tool can give way."""
    if _prefers_guidance(plain):
        guidance.check(lark_of_schema(plain))
    if style in XML_STYLES:
        xml_arguments(plain, XML_STYLES[style], for_guidance=True)


def _check_for_xgrammar(plain: Json, style: str) -> None:
    for schema in subschemas(plain):
        unsound = list(_UNSOUND_IN_XGRAMMAR)
        if "pattern" in schema or "format" in schema:
            unsound += ["minLength", "maxLength"]
        for keyword in unsound:
            if keyword in schema:
                raise UnusableSchema(f"this `{keyword}` cannot be enforced in this model's format")
