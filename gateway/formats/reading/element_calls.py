"""MiniMax M3's arguments: elements that are named after them, and nest."""

import regex

from gateway.formats.reading.cursor import Cursor, Unreadable
from gateway.formats.reading.types import Types
from gateway.formats.reading.values import as_json, typed_text

MARK = regex.escape("]<]minimax[>[")  # ahead of every tag
_ELEMENT_START = regex.compile(rf"\s*+{MARK}<(?!invoke name=)(?P<name>[^/>][^>]*+)>")
_MAX_DEPTH = 128


def read_elements(cursor: Cursor, types: Types, depth: int = 0) -> str:
    """Returns the JSON for the elements at the cursor, as an object or an array."""
    if depth > _MAX_DEPTH:
        raise Unreadable
    first = cursor.peek(_ELEMENT_START)
    may_be_array = depth > 0 and "array" in types.kinds
    is_array = may_be_array and first is not None and (first["name"] == "item" or "object" not in types.kinds)
    items: list[str] = []
    members: dict[str, list[str]] = {}
    while element := cursor.take(_ELEMENT_START):
        name = element["name"]
        if is_array:
            items.append(_read_value(cursor, name, types.item(len(items)), depth))
        else:
            members.setdefault(name, []).append(_read_value(cursor, name, types.member(name), depth))
    if is_array:
        return _array(items)
    # A name that is repeated stands for a list.
    pairs = [f"{as_json(name)}: {_array(values) if values[1:] else values[0]}" for name, values in members.items()]
    return f"{{{', '.join(pairs)}}}"


def _array(values: list[str]) -> str:
    return f"[{', '.join(values)}]"


def _read_value(cursor: Cursor, name: str, types: Types, depth: int) -> str:
    end = rf"{MARK}</{regex.escape(name)}>"
    if types.kinds & {"array", "object"} and cursor.peek(_ELEMENT_START):
        value = read_elements(cursor, types, depth + 1)
        cursor.expect(regex.compile(rf"\s*+{end}"))
        return value
    text = _read_text(cursor, end, is_outermost=depth == 0)
    if not text.strip() and "string" not in types.kinds:  # the template writes an empty list or object so
        if "array" in types.kinds:
            return "[]"
        if "object" in types.kinds:
            return "{}"
    return typed_text(text, types, writes_python=False)


def _read_text(cursor: Cursor, end: str, is_outermost: bool) -> str:
    """A tag closes a text only where another element follows, or the end of the outer one."""
    outer_end = "/invoke" if is_outermost else "/[^>]*+"
    following = regex.compile(rf"\s*+{MARK}<(?:[^/>][^>]*+|{outer_end})>")
    for closing in regex.finditer(end, cursor.text, pos=cursor.place):
        if cursor.peek(following, closing.end()):
            text = cursor.text[cursor.place : closing.start()]
            cursor.place = closing.end()
            return text
    cursor.wait_for_end()
    raise Unreadable
