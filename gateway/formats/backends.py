"""Picks the grammar backend for a constraint, and writes the constraint in its terms.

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
from gateway.formats import guidance, vllm_grammars
from gateway.formats.free_text import free_text_arguments
from gateway.formats.grammars import ANY_ARGUMENTS, FREE_TEXT, LENIENT
from gateway.formats.lark import Untranslatable, lark_of_schema, lark_of_tag
from gateway.formats.literals import SYNTAXES, literal_arguments
from gateway.formats.schemas import subschemas
from gateway.formats.tags import as_constraint, nodes_in, with_schemas
from gateway.formats.xml_arguments import XML_STYLES, xml_arguments
from gateway.schemas.plain import plain_schema

_UNSOUND_IN_XGRAMMAR = ("multipleOf", "allOf", "patternProperties", "minProperties", "maxProperties")
_BETTER_IN_GUIDANCE = {"pattern", "format", "minLength", "maxLength", "prefixItems", *_UNSOUND_IN_XGRAMMAR}
_MANY_NODES, _MANY_CHARACTERS = 300, 30_000


def grammar_for(constraint: Constraint, compiler: Any = None) -> Grammar:
    """Raises UnusableSchema. With a model's xgrammar `compiler`, it does all the work that the engine will."""
    grammar = Grammar(constraint)
    if constraint.kind == "json_schema":
        schema = orjson.loads(constraint.value)
        plain = plain_schema(schema, is_lenient=isinstance(schema, dict) and LENIENT in schema)
        lark = lark_of_schema(plain, is_compact=True) if _prefers_guidance(plain) else None
        grammar = Grammar(Constraint("json_schema", orjson.dumps(plain or {"$comment": "any"}).decode()), lark)
    elif constraint.kind == "structural_tag":
        grammar = _for_tag(orjson.loads(constraint.value)["format"])
    if grammar.lark is None:
        vllm_grammars.check(grammar.constraint, compiler)
    else:
        guidance.check(grammar.lark)
    return grammar


def _for_tag(given: Json) -> Grammar:
    tag = with_schemas(given, _plain_node)
    needs_guidance = any(_prefers_guidance(node["json_schema"]) for node in nodes_in(tag) if "json_schema" in node)
    constraint = as_constraint(tag)
    is_large = len(list(nodes_in(tag))) > _MANY_NODES or len(constraint.value) > _MANY_CHARACTERS
    if not needs_guidance:
        constraint = as_constraint(with_schemas(tag, partial(_without_style, for_guidance=False)))
    if is_large or needs_guidance:
        with suppress(Untranslatable):
            return Grammar(constraint, lark_of_tag(with_schemas(tag, partial(_without_style, for_guidance=True))))
    if needs_guidance:
        return Grammar(as_constraint(with_schemas(given, partial(_plain_node, check=_check_for_xgrammar))))
    return Grammar(constraint)


def _plain_node(node: Json, check: Callable[[Json, str], None] | None = None) -> Json:
    schema, style = node["json_schema"], node.get("style", "json")
    marks = schema if isinstance(schema, dict) else {}
    if (text := marks.get(FREE_TEXT)) and (arguments := free_text_arguments(text["syntax"], text["definition"], style)):
        return arguments

    def written(plain: Json) -> Json:
        (check or _check_for_guidance)(plain, style)
        return (
            literal_arguments(plain, SYNTAXES[style])
            if style in SYNTAXES
            else node | {"json_schema": plain, "style": style}
        )

    try:
        return written(plain_schema(schema, is_lenient=LENIENT in marks))
    except UnusableSchema:
        if LENIENT not in marks:
            raise
        return written(ANY_ARGUMENTS)


def _without_style(node: Json, for_guidance: bool) -> Json:
    style = XML_STYLES.get(node["style"])
    return xml_arguments(node["json_schema"], style, for_guidance) if style else node


def _prefers_guidance(plain: Json) -> bool:
    def is_hard(node: Json) -> bool:
        has_range = node.get("type") == "number" and len(node) > 1
        is_partly_open = node.get("properties") and node["additionalProperties"]
        is_long = max(node.get("minItems", 0), node.get("maxItems", 0), len(node.get("enum", ()))) > 100
        texts = [*node.get("properties", ()), *node.get("enum", ()), node.get("const")]
        has_escapes = b"\\" in orjson.dumps(texts)
        return bool(has_escapes or has_range or is_partly_open or is_long or node.keys() & _BETTER_IN_GUIDANCE)

    return any(map(is_hard, subschemas(plain)))


def _check_for_guidance(plain: Json, style: str) -> None:
    """One tool at a time, so that a lenient one can give way."""
    if _prefers_guidance(plain):
        guidance.check(lark_of_schema(plain, is_compact=True))
    if style in XML_STYLES:
        xml_arguments(plain, XML_STYLES[style], for_guidance=True)


def _check_for_xgrammar(plain: Json, style: str) -> None:
    for node in subschemas(plain):
        unsound = [each for each in _UNSOUND_IN_XGRAMMAR if each in node]
        if node.keys() & {"pattern", "format"}:
            unsound += node.keys() & {"minLength", "maxLength"}
        if unsound:
            raise UnusableSchema(f"this `{unsound[0]}` cannot be enforced in this model's format")


def accepts(grammar: Grammar, text: str) -> bool:
    """Whether a structural tag lets a model write `text` and then end."""
    return guidance.accepts(grammar.lark, text) if grammar.lark else vllm_grammars.accepts(grammar.constraint, text)
