"""This module reads arguments that each have a tag of their own, and whose strings have no escapes."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import regex

from gateway.formats.reading.call_group import WrittenCall
from gateway.formats.reading.cursor import END, SPACE, Cursor, Incomplete, Match, Pattern, Unreadable
from gateway.formats.reading.tag_ends import EndFinder, Kind, OpenValue, Tag
from gateway.formats.reading.values import as_json, literal, may_become_literal, typed_text

_WRAPPERS = ("arguments", "input")  # some models put the JSON of all their arguments in one of these
_NEXT_TAG = regex.compile(r"[\s,;]*+<(?:arg_key>)?[^<>]{1,256}")


@dataclass(frozen=True)
class TagPatterns:
    """These regexes match one format's tags. Both starts have the group `name`, and a value's may have `is_text`."""

    call_start: str
    call_end: str
    value_start: str
    value_end: str
    line: str = ""  # around a value, and no part of it
    writes_python: bool = False  # the template writes `True` and `None`

    @cached_property
    def any_tag(self) -> Pattern:
        return regex.compile("|".join(f"(?P<{kind}>{getattr(self, kind)})" for kind in get_args(Kind)))


class TagArguments:
    """This reads one call's arguments, from behind its name up to the tag that ends it."""

    def __init__(self, tags: TagPatterns, cursor: Cursor, call: WrittenCall) -> None:
        self._format = tags
        self._cursor = cursor
        self._call = call
        self._seen: dict[str, str] = {}  # the text of each argument so far
        self._start = cursor.place

    def read(self) -> None:
        cursor = self._cursor
        self._call.pieces.append("{")
        while True:
            cursor.take(SPACE)
            tag = cursor.peek(self._format.any_tag)
            if tag is None or not tag["value_start"]:
                break
            cursor.place = tag.end()
            self._read_value(tag)
        if not self._seen:
            self._check_has_no_arguments()
        self._call.pieces.append("}")

    def _check_has_no_arguments(self) -> None:
        """Raise Unreadable if the model has stopped ahead of its arguments, or has put them behind the call."""
        cursor = self._cursor
        if cursor.peek(END):
            raise Unreadable
        for tag in self._format.any_tag.finditer(cursor.text, cursor.place):
            if tag["call_start"]:
                return
            if not tag["call_end"]:
                raise Unreadable
        cursor.wait_for_end()

    def _read_value(self, opening: Match) -> None:
        cursor = self._cursor
        key = _key_of(opening)
        start = cursor.place
        try:
            end = self._plain_end(key) or self._likeliest_end(opening)
        except Incomplete:
            certain_end = cursor.certain_until(self._format.any_tag, start)
            self._write_unfinished(opening, cursor.text[start:certain_end])
            raise

        text = self._trimmed(cursor.text[start : end.start])
        lacks_closing_tag = end.kind != "value_end"
        cursor.place = end.start if lacks_closing_tag else end.end

        if key in self._seen:
            if self._seen[key] != text:
                raise Unreadable  # the model has given it twice, or the first one was part of another value
            return
        if start not in cursor.memory.values:
            cursor.memory.values[start] = self._members(opening, text)
        self._write(cursor.memory.values[start])
        self._seen[key] = text

    def _write_unfinished(self, opening: Match, written: str) -> None:
        """Write the start of a value that is still growing, if it is sure to be a string."""
        key = _key_of(opening)
        text = self._trimmed(written)
        if key in self._seen or self._is_wrapper(key):
            return
        if _is_marked_as_text(opening) is False or may_become_literal(text, self._call.types.member(key)):
            return
        unclosed_string = as_json(text)[:-1]
        self._write(f"{as_json(key)}: {unclosed_string}")

    def _members(self, opening: Match, text: str) -> str:
        """Return the JSON of the member that a finished value stands for, or of all the members that it wraps."""
        key = _key_of(opening)
        if self._is_wrapper(key):
            wrapped = literal(text, self._call.types) or ""
            if wrapped.startswith("{"):
                return wrapped[1:-1]

        types = self._call.types.member(key)
        is_text = _is_marked_as_text(opening)
        if is_text and "string" in types.kinds and text.strip() not in types.words:
            value = as_json(text)
        elif is_text is False and not types.wants_text:
            value = literal(text, types) or as_json(text)
        else:
            value = typed_text(text, types, self._format.writes_python)
        return f"{as_json(key)}: {value}"

    def _write(self, members: str) -> None:
        if not members:
            return
        is_first = len(self._call.pieces) == 1  # only the opening brace is there
        if not is_first:
            members = f", {members}"
        self._call.pieces.append(members)

    def _is_wrapper(self, key: str) -> bool:
        declared = self._call.types.declared
        return key in _WRAPPERS and not self._seen and bool(declared) and key not in declared

    def _trimmed(self, text: str) -> str:
        return text.removeprefix(self._format.line).removesuffix(self._format.line)

    def _plain_end(self, key: str) -> Tag | None:
        """Return the value's closing tag, if the value has no tag inside and what follows leaves no doubt."""
        tags = self._format.any_tag.finditer(self._cursor.text, self._cursor.place)
        first = next(tags, None)
        following = next(tags, None)
        if not (first and following and first["value_end"]):
            return None
        closing = self._tag(first)
        if not closing.is_joined:
            return None

        if following["value_start"] and self._is_awaited(_key_of(following), key):
            return closing
        if following["call_end"] and self._surely_ends_call(following, tags):
            return closing
        return None

    def _is_awaited(self, name: str, open_key: str) -> bool:
        """Return whether the call may go on with an argument of this name, after the one that is open."""
        declared = self._call.types.declared
        is_new = name != open_key and name not in self._seen
        return is_new and (name in declared or not declared)

    def _surely_ends_call(self, call_end: Match, later_tags: Iterator[Match]) -> bool:
        """Return whether the next tag of a value, if the output has one, is the first in a call of an offered tool."""
        previous = call_end
        for tag in later_tags:
            if tag["value_start"] and previous["call_start"] and _key_of(previous) in self._call.tools:
                return self._tag(previous).is_joined
            if tag["value_start"] or tag["value_end"]:
                return False
            previous = tag
        return not self._cursor.is_growing

    def _likeliest_end(self, opening: Match) -> Tag:
        """Return the tag that ends a doubtful value, which only the whole output can show."""
        self._cursor.wait_for_end()
        index = bisect_left(self._tags, opening.start(), key=lambda tag: tag.start)
        names = frozenset([*self._seen, _key_of(opening)])
        end = self._finder.end_of(OpenValue(index, self._call.name, names))

        later_names = {tag.name for tag in self._tags if tag.kind == "value_start" and tag.start >= end.start}
        lacking = self._call.types.declared - names - later_names
        self._check_holds_no_argument(index, end, lacking)
        return end

    def _check_holds_no_argument(self, opening: int, end: Tag, lacking: set[str]) -> None:
        """Raise Unreadable if a value seems to have swallowed one of the `lacking` arguments.

        After a spare closing tag, a tag with the name of such an argument is that argument, written badly.
        """
        open_values = 0
        for tag in self._tags[opening + 1 : self._tags.index(end, opening)]:
            if tag.kind == "value_start":
                open_values += 1
            elif tag.kind == "value_end" and open_values:
                open_values -= 1
            elif tag.kind == "value_end":
                following = _NEXT_TAG.match(self._cursor.text, tag.end, end.start)
                if following and not lacking.isdisjoint(regex.findall(r"[\w.-]+", following[0])):
                    raise Unreadable

    @cached_property
    def _tags(self) -> list[Tag]:
        return [self._tag(found) for found in self._format.any_tag.finditer(self._cursor.text, self._start)]

    @cached_property
    def _finder(self) -> EndFinder:
        return EndFinder(self._tags, self._call.tools)

    def _tag(self, found: Match) -> Tag:
        kind = next(kind for kind in get_args(Kind) if found[kind])
        after = Cursor(self._cursor.text)
        after.place = found.end()
        after.take(SPACE)
        is_joined = after.place == len(after.text) or after.peek(self._format.any_tag) is not None
        return Tag(kind, (found["name"] or "").strip(), found.start(), found.end(), is_joined)


def _key_of(opening: Match) -> str:
    return opening["name"].strip()


def _is_marked_as_text(opening: Match) -> bool | None:
    """Return whether the tag says that its value is a string, as DeepSeek's does, or None if it does not say."""
    mark = opening.groupdict().get("is_text")
    if mark is None:
        return None
    return mark in ("true", "string")
