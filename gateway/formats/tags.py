"""These are the building blocks of xgrammar's structural tags, in which raygate writes all its grammars of replies.

Wherever a block takes elements, a string among them stands for itself.
"""

from collections.abc import Callable, Iterator
from typing import Any

import orjson

from gateway.conversation import Constraint, Json

# Without a bound, a model could pad JSON without end. But one that cannot write its usual space or indent picks another
# token, which may end a list early or become part of a string.
_MAX_WHITESPACE = 48  # in a row
PADDING: Json = {"type": "regex", "pattern": r"[ \n]{0,32}"}


def text(value: str) -> Json:
    return {"type": "const_string", "value": value}


def regex(pattern: str) -> Json:
    return {"type": "regex", "pattern": pattern}


def any_text(*excludes: str) -> Json:
    return {"type": "any_text", "excludes": list(excludes)}


def json_value(schema: Json | bool, style: str = "json") -> Json:
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": _MAX_WHITESPACE}


def sequence(*elements: Json | str) -> Json:
    parts = [_as_node(element) for element in elements if element]
    if not parts:
        return text("")
    if len(parts) == 1:
        return parts[0]
    return {"type": "sequence", "elements": parts}


def one_of(*elements: Json | str) -> Json:
    options = [sequence(element) for element in elements]
    if len(options) == 1:
        return options[0]
    return {"type": "or", "elements": options}


def optional(*elements: Json | str) -> Json:
    return {"type": "optional", "content": sequence(*elements)}


def repeated(*elements: Json | str, least: int = 0, most: int = -1) -> Json:
    """Return a repetition of the elements. If `most` is -1, it has no upper limit."""
    if least == 0 and most == -1:
        return {"type": "star", "content": sequence(*elements)}
    return {"type": "repeat", "content": sequence(*elements), "min": least, "max": most}


def until(end: str, *excludes: str) -> Json:
    """Return a node for any text, and then `end`."""
    return {"type": "tag", "begin": "", "content": any_text(*excludes), "end": end}


def padded(written: str) -> list[Json | str]:
    """Return the elements for a text in which each line break stands for a little whitespace, or none."""
    first_line, *other_lines = written.split("\n")
    elements: list[Json | str] = [first_line]
    for line in other_lines:
        elements += [PADDING, line]
    return [element for element in elements if element]


def none_of(*texts: str) -> Json:
    """Return a node for any text, up to the first character which shows that it begins with none of `texts`.

    The key `none_of` is raygate's addition to this kind of node, for llguidance.
    """
    return regex(_deviation(list(texts))) | {"none_of": sorted(texts)}


def continuations(texts: list[str]) -> dict[str, list[str]]:
    """Return what follows each first character of the texts, unless one of the texts is only that character."""
    rests_by_first: dict[str, list[str]] = {}
    for whole in texts:
        rests_by_first.setdefault(whole[0], []).append(whole[1:])
    return {first: rests for first, rests in rests_by_first.items() if "" not in rests}


def other_character(texts: list[str]) -> str:
    """Return a regex for a character that none of `texts` begins with."""
    firsts = {_escaped(whole[0]) for whole in texts}
    return f"[^{''.join(sorted(firsts))}]"


def _as_node(element: Json | str) -> Json:
    return text(element) if isinstance(element, str) else element


def _deviation(texts: list[str]) -> str:
    options = [other_character(texts)]
    for first, rests in continuations(texts).items():
        options.append(_escaped(first) + _deviation(rests))
    return f"({'|'.join(options)})"


def _escaped(character: str) -> str:
    if character.isascii() and not character.isalnum():
        return f"\\x{ord(character):02x}"
    return character


def as_constraint(tag: Json) -> Constraint:
    return Constraint("structural_tag", orjson.dumps({"type": "structural_tag", "format": tag}).decode())


def of_constraint(constraint: Constraint) -> Json:
    match constraint.kind:
        case "json_schema":
            return json_value(orjson.loads(constraint.value))
        case "regex":
            return regex(constraint.value)
        case "choice":
            return one_of(*map(text, orjson.loads(constraint.value)))
        case "grammar":
            return {"type": "grammar", "grammar": constraint.value}
    return dict(orjson.loads(constraint.value)["format"])


def schema_as_tag(constraint: Constraint) -> Constraint:
    """Put a JSON schema in a structural tag, which alone can bound whitespace. Other constraints stay as they are."""
    if constraint.kind != "json_schema":
        return constraint
    return as_constraint(of_constraint(constraint))


def with_bounded_whitespace(tag: Json) -> Json:
    """Bound the whitespace in a tag that vLLM has made."""
    return with_schemas(tag, lambda node: json_value(node["json_schema"], node.get("style", "json")))


def with_schemas(tag: Json, change: Callable[[Json], Json]) -> Json:
    """Return a copy of the tag in which `change` has replaced each node that holds a schema."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [changed(item) for item in value]
        if isinstance(value, dict):
            return with_schemas(value, change)
        return value

    if tag.get("type") == "json_schema":
        return change(tag)
    return {key: changed(value) for key, value in tag.items()}


def nodes_in(tag: object) -> Iterator[Json]:
    """Yield a tag and all the nodes inside it. The parts of a schema are not nodes."""
    if isinstance(tag, dict):
        yield tag
        if tag.get("type") != "json_schema":
            for value in tag.values():
                yield from nodes_in(value)
    elif isinstance(tag, list | tuple):
        for item in tag:
            yield from nodes_in(item)
