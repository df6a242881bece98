"""This module writes the grammar of arguments that each have a tag of their own, and whose strings have no escapes."""

from typing import NamedTuple

from gateway.conversation import Json
from gateway.errors import UnusableSchema
from gateway.formats.schemas import json_type_of, listed, referred
from gateway.formats.tags import (
    PADDING,
    any_text,
    json_value,
    none_of,
    one_of,
    optional,
    padded,
    regex,
    repeated,
    sequence,
    until,
)
from gateway.schemas.patterns import ANY, for_whole_text
from gateway.schemas.string_formats import FORMAT_REGEXES

_TRIMMED = rf"(\S({ANY}*\S)?)?"  # parsers drop whitespace around a value, and it would then break its limits
_ANY_NAME = "[A-Za-z_-][A-Za-z0-9_.-]*"
_TYPE = "TYPE"
_TYPES_BUT_STRING = ("number", "boolean", "null", "array", "object")


class XmlStyle(NamedTuple):
    """A style gives the text that one format writes around each argument."""

    before_name: str
    before_text: str  # after the name. A line break in this or the next stands for any padding.
    before_json: str  # `TYPE` in it stands for the value's type
    end: str
    call_ends: tuple[str, ...]
    line: str = ""  # around a value


def _deepseek(prefix: str) -> XmlStyle:
    return XmlStyle(
        before_name=f'<{prefix}parameter name="',
        before_text='" string="true">',
        before_json='" string="false">',
        end=f"</{prefix}parameter>",
        call_ends=(f"</{prefix}invoke>",),
    )


_GLM_JOINT = "</arg_key>\n<arg_value>"
XML_STYLES = {
    "qwen_xml": XmlStyle("<parameter=", ">", ">", "</parameter>", ("</function>", "</tool_call>"), line="\n"),
    "glm_xml": XmlStyle("<arg_key>", _GLM_JOINT, _GLM_JOINT, "</arg_value>", ("</tool_call>",)),
    "minimax_xml": XmlStyle('<parameter name="', '">', '">', "</parameter>", ("</invoke>",)),
    "kimi_k3_xml": XmlStyle(
        before_name='<|open|>argument key="',
        before_text='" type="string"<|sep|>',
        before_json=f'" type="{_TYPE}"<|sep|>',
        end="<|close|>argument<|sep|>",
        call_ends=("<|close|>call<|sep|>",),
    ),
    "deepseek_xml": _deepseek("｜DSML｜"),
    "deepseek_v4_1_xml": _deepseek("｜DSML｜ "),
}


def xml_arguments(root: Json, style: XmlStyle, for_guidance: bool) -> Json:
    """Return the grammar of a call's arguments, given their plain schema.

    It replaces xgrammar's own styles, which end a string at its first closing tag. In this grammar, only llguidance
    keeps to a string's limits.
    """
    options = [_arguments(option, root, style, for_guidance) for option in _options(root, root)]
    return one_of(*options)


def xml_value(before: str, value: Json, style: XmlStyle) -> Json:
    """Return the grammar of an argument, from the end of its name to its closing tag."""
    return sequence(sequence(*padded(before)), style.line, value, style.line, style.end)


def _options(schema: Json, root: Json, references_followed: int = 0) -> list[Json]:
    """Split a schema into options that each have one type or one value."""
    is_cycle = references_followed > len(root.get("$defs", ())) + 2
    if is_cycle:
        return []

    if "$ref" in schema or "anyOf" in schema:
        if "$ref" in schema:
            references_followed += 1
        options = []
        for branch in schema.get("anyOf") or [referred(schema["$ref"], root)]:
            options += _options(branch, root, references_followed)
        return options

    if "enum" in schema:
        return [{"const": value} for value in schema["enum"]]
    by_type = [schema | {"type": name} for name in listed(schema.get("type"))]
    return by_type or [schema]


def _arguments(schema: Json, root: Json, style: XmlStyle, for_guidance: bool) -> Json:
    for keyword in ("patternProperties", "minProperties", "maxProperties", "const"):
        if keyword in schema:
            raise UnusableSchema(f"`{keyword}` among the arguments cannot be enforced in this model's format")

    properties = schema.get("properties", {})
    if for_guidance:
        free_string = _free_string_for_guidance(style, list(properties))
        joint = PADDING
    else:
        free_string = _free_string_for_xgrammar(style)
        joint = optional("\n")

    members = []
    for name, member_schema in properties.items():
        member = sequence(style.before_name + name, _value(member_schema, root, style, free_string), joint)
        if name not in schema.get("required", ()):
            member = optional(member)
        members.append(member)

    others = schema.get("additionalProperties", True)
    if others and not members:
        if others is True:
            others = {}
        value = _value(others, root, style, free_string)
        members.append(repeated(style.before_name, regex(_ANY_NAME), value, joint))
    return sequence(PADDING, *members)


def _value(schema: Json, root: Json, style: XmlStyle, free_string: Json) -> Json:
    forms = []
    for option in _options(schema, root):
        if isinstance(option.get("const"), str):
            forms.append(xml_value(style.before_text, sequence(option["const"]), style))
        elif option.get("type") == "string":
            forms.append(_string(option, style, free_string))
        elif option:
            forms.append(_json(option, root, style))
        else:
            # It allows anything. Any JSON is some text too, unless the format marks which of the two a value is.
            forms.append(_string(option, style, free_string))
            if style.before_json != style.before_text:
                forms.append(_json(option, root, style))
    return one_of(*forms)


def _json(schema: Json, root: Json, style: XmlStyle) -> Json:
    if "$defs" in root:
        schema = schema | {"$defs": root["$defs"]}
    if _TYPE not in style.before_json:
        return xml_value(style.before_json, json_value(schema), style)

    if "const" in schema:
        by_type = {json_type_of(schema["const"]): schema}
    elif "type" in schema:
        by_type = {schema["type"].replace("integer", "number"): schema}
    else:
        by_type = dict.fromkeys(_TYPES_BUT_STRING, schema)
    forms = [
        xml_value(style.before_json.replace(_TYPE, name), json_value(typed), style) for name, typed in by_type.items()
    ]
    return one_of(*forms)


def _string(schema: Json, style: XmlStyle, free_string: Json) -> Json:
    parts = [schema, *schema.get("allOf", ())]
    patterns = [for_whole_text(part["pattern"]) for part in parts if "pattern" in part]
    if "format" in schema:
        patterns.append(FORMAT_REGEXES[schema["format"]])
    if "minLength" in schema or "maxLength" in schema:
        least = schema.get("minLength", 0)
        most = schema.get("maxLength", "")
        patterns.append(f"{ANY}{{{least},{most}}}")

    string = free_string
    if patterns:
        content = any_text(style.end) | {"patterns": [*patterns, _TRIMMED]}
        string = {"type": "tag", "begin": style.line, "content": content, "end": style.line + style.end}
    return sequence(sequence(*padded(style.before_text)), string)


def _free_string_for_xgrammar(style: XmlStyle) -> Json:
    """Return a grammar of any text and its closing tag.

    A closing tag is part of the text unless the format's next element follows it. Once the text has opened an element
    of its own, it may also go on with more of those.
    """
    call_ends = []
    next_values = []
    for closing in (style.end, f"{style.end}\n"):
        call_ends += [closing + call_end for call_end in style.call_ends]
        next_values.append(closing + style.before_name)

    without_elements = any_text(*call_ends, *next_values)
    with_elements = sequence(until(style.before_name, style.end), any_text(*call_ends))
    return sequence(one_of(without_elements, with_elements), style.end)


def _free_string_for_guidance(style: XmlStyle, names: list[str]) -> Json:
    """Return the same grammar for a lexer that never goes back.

    The later elements inside the text must have other names than the tool's arguments, which have these `names`.
    """
    opening = style.before_name
    end = style.end

    elements = [until(opening, end), until(end)]
    if names:
        other_name = none_of(*(name + style.before_text[0] for name in names))
        elements.append(repeated(PADDING, opening, other_name, until(end)))
    up_to_end = one_of(until(end, opening), sequence(*elements))

    more_text = none_of(" ", "\n", opening, end, *style.call_ends)
    return sequence(up_to_end, repeated(PADDING, one_of(end, sequence(more_text, up_to_end))))
