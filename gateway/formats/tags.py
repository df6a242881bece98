"""The building blocks of xgrammar's structural tags."""

from collections.abc import Callable, Iterator

import orjson

from gateway.conversation import Constraint, Json

_MAX_WHITESPACE = 2  # in a row, inside JSON. Without a bound a model could pad it without end.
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
    """A string among them stands for itself."""
    parts = [text(each) if isinstance(each, str) else each for each in elements if each]
    return parts[0] if len(parts) == 1 else {"type": "sequence", "elements": parts} if parts else text("")


def one_of(*elements: Json | str) -> Json:
    return sequence(elements[0]) if len(elements) == 1 else {"type": "or", "elements": [*map(sequence, elements)]}


def optional(*elements: Json | str) -> Json:
    return {"type": "optional", "content": sequence(*elements)}


def repeated(*elements: Json | str, least: int = 0, most: int = -1) -> Json:
    if (least, most) == (0, -1):
        return {"type": "star", "content": sequence(*elements)}
    return {"type": "repeat", "content": sequence(*elements), "min": least, "max": most}


def until(end: str, *excludes: str) -> Json:
    """Any text, and then `end`."""
    return {"type": "tag", "begin": "", "content": any_text(*excludes), "end": end}


def none_of(*texts: str) -> Json:
    """Any text, up to the first character which shows that it begins with none of `texts`.

    `none_of` is raygate's addition to this kind of node, for llguidance.
    """
    return regex(_deviation(list(texts))) | {"none_of": sorted(texts)}


def continuations(texts: list[str]) -> dict[str, list[str]]:
    """Returns what follows each first character, in the texts that go on after it."""
    rests: dict[str, list[str]] = {}
    for whole in texts:
        rests.setdefault(whole[0], []).append(whole[1:])
    return {first: following for first, following in rests.items() if all(following)}


def other_character(texts: list[str]) -> str:
    """Returns a regex for a character that none of `texts` begins with."""
    return f"[^{''.join(sorted({_escaped(whole[0]) for whole in texts}))}]"


def _deviation(texts: list[str]) -> str:
    longer = [_escaped(first) + _deviation(rests) for first, rests in continuations(texts).items()]
    return f"({'|'.join([other_character(texts), *longer])})"


def _escaped(character: str) -> str:
    return f"\\x{ord(character):02x}" if character.isascii() and not character.isalnum() else character


def as_constraint(tag: Json) -> Constraint:
    return Constraint("structural_tag", orjson.dumps({"type": "structural_tag", "format": tag}).decode())


def with_bounded_whitespace(tag: Json) -> Json:
    """For a tag of vLLM's. The engine's own bound does not reach into a structural tag."""
    return with_schemas(tag, lambda node: json_value(node["json_schema"], node.get("style", "json")))


def with_schemas(tag: Json, change: Callable[[Json], Json]) -> Json:
    """The tag with each of its nodes that holds a schema changed."""

    def changed(value: object) -> object:
        if isinstance(value, list | tuple):
            return [*map(changed, value)]
        return with_schemas(value, change) if isinstance(value, dict) else value

    return change(tag) if tag.get("type") == "json_schema" else {key: changed(value) for key, value in tag.items()}


def nodes_in(tag: object) -> Iterator[Json]:
    if isinstance(tag, dict):
        yield tag
        tag = [] if tag.get("type") == "json_schema" else list(tag.values())
    for each in tag if isinstance(tag, list | tuple) else ():
        yield from nodes_in(each)
