"""This module reads calls whose arguments are JSON."""

from contextlib import suppress

import orjson
import regex

from gateway.formats.reading.call_group import CallGroup
from gateway.formats.reading.cursor import END, SPACE, Cursor, Incomplete, Memory, Unreadable
from gateway.formats.reading.strings import QUOTES, read_string
from gateway.formats.reading.types import Types
from gateway.formats.reading.values import COMMA, ValueWriter, literal

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_IGNORED_KEYS = ("id", "type", "index")
_BRACE = regex.compile(r"\s*+\{")
_QUOTED_BRACE = regex.compile(r'"\{(?="\w)')
_QUOTE = regex.compile(r'"')
_NULL = regex.compile(r"null|None")
_OBJECT_END = regex.compile(r"[\s,]*+\}")
_NEXT_KEY = regex.compile(r"\s*+\"")
_NEXT_OBJECT = regex.compile(r"[\s,;]*+(?=\{)")
_LIST_START = regex.compile(r"\s*+\[")
_LIST_END = regex.compile(r"[\s,]*+\]")
_LEFTOVERS = regex.compile(r"(?:\s*+[};])*+")
NO_JSON = regex.compile(r"\s*+(?:<|```|\[TOOL_CALLS\]|\Z)")  # a marker, or the end
_SPELT_END = regex.compile(r"\s*+<\|(?:end|call)\|>")  # a grammar lets gpt-oss write these in ordinary tokens
_MORE_JSON = regex.compile(r"\s*+[,{]")


def read_arguments(cursor: Cursor, pieces: list[str], types: Types) -> None:
    """Read an object, a string that holds one, or `null`, and add its JSON to `pieces`."""
    cursor.take(SPACE)
    if cursor.take(_BRACE):
        ValueWriter(cursor, pieces, "json").members(types, "{")
    elif cursor.take(_QUOTED_BRACE):  # in quotes, and yet not escaped
        ValueWriter(cursor, pieces, "json").members(types, "{")
        cursor.expect(_QUOTE)
    elif cursor.take(_NULL):
        pieces.append("{}")
    else:
        pieces.append(_read_arguments_in_string(cursor, types))


def _read_arguments_in_string(cursor: Cursor, types: Types) -> str:
    quote = cursor.expect(QUOTES["json"])[0]
    string = read_string(cursor, quote, "json", None)
    if not string.is_closed:
        raise Incomplete
    arguments = literal(string.text.strip() or "{}", types)
    if arguments is None or not arguments.startswith("{"):
        raise Unreadable
    return arguments


def typed_arguments(written: str, types: Types, is_whole: bool, memory: Memory | None = None) -> str:
    """Return the JSON for arguments that another parser has found, as far as it is certain."""
    cursor = Cursor(written, is_growing=not is_whole, memory=memory)
    pieces: list[str] = []
    with suppress(Incomplete):
        if cursor.peek(END):
            return "{}"
        read_arguments(cursor, pieces, types)
        cursor.take(_LEFTOVERS)
        cursor.take(_SPELT_END)
        cursor.expect(END)
    return "".join(pieces)


def read_call_objects(cursor: Cursor, group: CallGroup, needs_arguments: bool = False) -> None:
    """Read objects that each have a name and arguments, in a list or one after another."""
    is_list = cursor.take(_LIST_START)
    if is_list and cursor.take(_LIST_END):
        return
    _read_call_object(cursor, group, needs_arguments)
    while cursor.take(_NEXT_OBJECT):
        _read_call_object(cursor, group, needs_arguments)
    if is_list:
        cursor.take(_LIST_END)
    end_json(cursor)


def end_json(cursor: Cursor) -> None:
    """Check that a call's JSON has really ended.

    A spare brace is harmless. More JSON, or a brace after some text, means that a quote was not escaped.
    """
    cursor.take(_LEFTOVERS)
    if cursor.peek(_MORE_JSON):
        raise Unreadable
    if not cursor.peek(NO_JSON):
        cursor.wait_for_end()
        rest = cursor.text[cursor.place :]
        if rest.count("}") > rest.count("{"):
            raise Unreadable


def _read_call_object(cursor: Cursor, group: CallGroup, needs_arguments: bool, is_nested: bool = False) -> None:
    """Read one object that has a call's name and its arguments, in either order."""
    name = None
    early_arguments = None  # their place, if they come ahead of the name
    has_call = False

    cursor.expect(_BRACE)
    while True:
        key = ValueWriter(cursor, [], "json").key()
        if key in _IGNORED_KEYS:
            _next_value(cursor)
        elif has_call:
            raise Unreadable
        elif key == "name":
            name = _name_in(_next_value(cursor))
        elif key == "function" and not is_nested:  # as OpenAI's API writes a call
            _read_call_object(cursor, group, needs_arguments, is_nested=True)
            has_call = True
        elif key in _ARGUMENT_KEYS and name is None:
            early_arguments = cursor.place
            read_arguments(cursor, [], Types.of(None))
        elif key in _ARGUMENT_KEYS and name is not None and early_arguments is None:
            call = group.begin(name)
            read_arguments(cursor, call.pieces, call.types)
            has_call = True
        else:
            raise Unreadable
        if not _has_next_member(cursor, may_lack_brace=has_call):
            break
    if has_call:
        return

    # The name came last, or alone. Early arguments are read again, now that their types are known.
    if name is None or (early_arguments is None and needs_arguments):
        raise Unreadable
    call = group.begin(name)
    if early_arguments is None:
        call.pieces.append("{}")
    else:
        written = cursor.text[early_arguments : cursor.place]
        read_arguments(Cursor(written), call.pieces, call.types)


def _has_next_member(cursor: Cursor, may_lack_brace: bool) -> bool:
    """Move past the comma or the brace that follows a member, and return whether it was a comma."""
    if cursor.take(_OBJECT_END):
        return False
    if cursor.take(COMMA):
        return True
    if may_lack_brace and not cursor.peek(_NEXT_KEY):
        return False  # models often leave the outer brace out
    raise Unreadable


def _next_value(cursor: Cursor) -> str:
    pieces: list[str] = []
    ValueWriter(cursor, pieces, "json").value(Types.of(None))
    return "".join(pieces)


def _name_in(value: str) -> str:
    if not value.startswith('"'):
        raise Unreadable
    return str(orjson.loads(value))
