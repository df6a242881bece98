"""A plain schema's grammar where each argument has a tag of its own, and a string is written as it is."""

from typing import NamedTuple

from gateway.conversation import Json
from gateway.errors import UnusableSchema
from gateway.formats.schemas import listed, referred
from gateway.formats.tags import (
    PADDING,
    any_text,
    json_value,
    none_of,
    one_of,
    optional,
    regex,
    repeated,
    sequence,
    until,
)
from gateway.schemas.patterns import ANY, for_whole_text

_TRIMMED = rf"(\S({ANY}*\S)?)?"  # parsers drop whitespace around a value, and it would then break its limits


class XmlStyle(NamedTuple):
    before_name: str
    before_text: str  # a line break in these stands for any padding
    before_json: str
    end: str
    call_ends: tuple[str, ...]
    line: str = ""  # around a value


def _deepseek(prefix: str) -> XmlStyle:
    tag = f"{prefix}parameter"
    return XmlStyle(f'<{tag} name="', '" string="true">', '" string="false">', f"</{tag}>", (f"</{prefix}invoke>",))


_GLM_JOINT = "</arg_key>\n<arg_value>"
XML_STYLES = {
    "qwen_xml": XmlStyle("<parameter=", ">", ">", "</parameter>", ("</function>", "</tool_call>"), "\n"),
    "glm_xml": XmlStyle("<arg_key>", _GLM_JOINT, _GLM_JOINT, "</arg_value>", ("</tool_call>",)),
    "minimax_xml": XmlStyle('<parameter name="', '">', '">', "</parameter>", ("</invoke>",)),
    "deepseek_xml": _deepseek("｜DSML｜"),
    "deepseek_v4_1_xml": _deepseek("｜DSML｜ "),
}


def xml_arguments(root: Json, style: XmlStyle, for_guidance: bool) -> Json:
    """xgrammar's own styles end a string at its first closing tag. Only llguidance keeps to a string's limits here."""
    return one_of(*(_arguments(each, root, style, for_guidance) for each in _options(root, root)))


def xml_value(before: str, value: Json, style: XmlStyle) -> Json:
    first, *others = before.split("\n")
    opening = sequence(first, *(part for other in others for part in (PADDING, other)))
    return sequence(opening, style.line, value, style.line, style.end)


def _options(schema: Json, root: Json, depth: int = 0) -> list[Json]:
    if depth > len(root.get("$defs", ())) + 2:
        return []
    if "$ref" in schema or "anyOf" in schema:
        inner = schema.get("anyOf") or [referred(schema["$ref"], root)]
        return [each for option in inner for each in _options(option, root, depth + ("$ref" in schema))]
    if "enum" in schema:
        return [{"const": each} for each in schema["enum"]]
    return [schema | {"type": each} for each in listed(schema.get("type"))] or [schema]


def _arguments(schema: Json, root: Json, style: XmlStyle, for_guidance: bool) -> Json:
    for keyword in schema.keys() & {"patternProperties", "minProperties", "maxProperties", "const"}:
        raise UnusableSchema(f"`{keyword}` among the arguments cannot be enforced in this model's format")
    members = []
    text = (
        _string_for_guidance(style, list(schema.get("properties", ()))) if for_guidance else _string_for_xgrammar(style)
    )
    joint = PADDING if for_guidance else optional("\n")
    for name, member in schema.get("properties", {}).items():
        written = sequence(style.before_name + name, _value(member, root, style, text), joint)
        members.append(written if name in schema.get("required", ()) else optional(written))
    if not members and (others := schema.get("additionalProperties", True)):
        value = _value({} if others is True else others, root, style, text)
        members.append(repeated(style.before_name, regex("[A-Za-z_-][A-Za-z0-9_.-]*"), value, joint))
    return sequence(PADDING, *members)


def _value(schema: Json, root: Json, style: XmlStyle, free_string: Json) -> Json:
    written = []
    for option in _options(schema, root):
        if isinstance(option.get("const"), str):
            written.append(xml_value(style.before_text, sequence(option["const"]), style))
        elif option.get("type") == "string" or not option:
            written.append(_string(option, style, free_string))
        if not option and style.before_json == style.before_text:
            continue  # any JSON is some text too
        if option.get("type") != "string" and not isinstance(option.get("const"), str):
            value = json_value(option | {"$defs": root["$defs"]} if "$defs" in root else option)
            written.append(xml_value(style.before_json, value, style))
    return one_of(*written)


def _string(schema: Json, style: XmlStyle, free_string: Json) -> Json:
    patterns = [for_whole_text(each["pattern"]) for each in [schema, *schema.get("allOf", ())] if "pattern" in each]
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"{ANY}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}")
    tag = free_string
    if patterns:
        text = any_text(style.end) | {"patterns": [*patterns, _TRIMMED]}
        tag = {"type": "tag", "begin": style.line, "content": text, "end": style.line + style.end}
    return xml_value(style.before_text, tag, style._replace(end="", line=""))


def _string_for_xgrammar(style: XmlStyle) -> Json:
    """Any text and its closing tag. A closing tag is part of the text unless the format's next element follows it.

    Once the text has opened an element of its own, it may also go on with more of those.
    """
    closings = [style.end, f"{style.end}\n"]
    call_ends = [closing + call_end for closing in closings for call_end in style.call_ends]
    next_values = [closing + style.before_name for closing in closings]
    with_elements = sequence(until(style.before_name, style.end), any_text(*call_ends))
    return sequence(one_of(any_text(*call_ends, *next_values), with_elements), style.end)


def _string_for_guidance(style: XmlStyle, names: list[str]) -> Json:
    """The same for a lexer that never goes back. The text's own elements must have other `names` than the tool's."""
    opening, end = style.before_name, style.end
    own_name = [none_of(*(name + style.before_text[0] for name in names))] if names else []
    siblings = [repeated(PADDING, opening, *own_name, until(end))] if names else []
    piece = one_of(until(end, opening), sequence(until(opening, end), until(end), *siblings))
    more_text = none_of(" ", "\n", opening, end, *style.call_ends)
    return sequence(piece, repeated(PADDING, one_of(end, sequence(more_text, piece))))
