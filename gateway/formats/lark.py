"""This module writes a structural tag as a Lark grammar for llguidance.

llguidance's lexer takes the longest match and never goes back. So fixed text is written a character or a marker at a
time, and free text only where its end is known.
"""

import re
from collections.abc import Iterable

import orjson

from gateway.conversation import Json
from gateway.formats.ebnf import as_lark
from gateway.formats.tags import PADDING, continuations, nodes_in, one_of, optional, other_character, repeated, sequence
from gateway.schemas.patterns import ANY

_ANY_TEXT = f"/{ANY}*/"
_PADDING = '(" " | "\\n"){0,32}'
_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n"}
# Without this, llguidance would allow only one way to split fixed text into tokens.
_OPTIONS = '%llguidance {"no_forcing": true}'
# llguidance cannot bound its flexible whitespace. A model that cannot open with a line break keeps to one line.
_SPACING = {"whitespace_flexible": False, "item_separator": ",[ \n]{0,2}", "key_separator": ": ?"}


class Untranslatable(Exception):
    """A tag has a node that llguidance cannot run in that place."""


def lark_of_schema(schema: Json) -> str:
    return f"{_OPTIONS}\nstart: {_json(schema)}"


def lark_of_tag(tag: Json) -> str:
    excluded_markers: set[str] = set()
    spelt_markers: set[str] = set()
    for node in nodes_in(tag):
        if node["type"] != "any_text":
            excluded_markers.update(node.get("excludes", ()))
        spelt_markers.update(node.get("none_of", ()))

    writer = _LarkWriter(excluded_markers, spelt_markers)
    start = writer.write(tag, is_last=True)
    rules = [f"{name}: {body}" for body, name in writer.names_by_body.items()]
    return "\n".join([_OPTIONS, f"start: {start}", *rules])


def _json(schema: Json) -> str:
    text = orjson.dumps(schema | {"x-guidance": _SPACING}).decode()
    return f"%json {text}"


def _quoted(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")


def _any_quoted(texts: Iterable[str]) -> str:
    return " | ".join(_quoted(text) for text in texts)


def _regex(pattern: str) -> str:
    escaped = re.sub(r"\\.|[/\n]", lambda found: _REGEX_ESCAPES.get(found[0], found[0]), pattern)
    return f"/{escaped}/"


def _text_without(texts: list[str]) -> str:
    if not texts:
        return _ANY_TEXT
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} ({_any_quoted(texts)}) {_ANY_TEXT})"


class _LarkWriter:
    """A writer returns the Lark expression for each node of one tag, and collects the rules that those refer to."""

    def __init__(self, excluded_markers: set[str], spelt_markers: set[str]) -> None:
        self.names_by_body: dict[str, str] = {}

        # Free text stops at an excluded marker. To take over there, fixed text must read that marker in one piece.
        pieces = [re.escape(marker) for marker in sorted(excluded_markers)]
        # Text may part from a spelt marker at any character, so those are read a character at a time.
        not_spelt = "".join(f"(?!{re.escape(marker)})" for marker in sorted(spelt_markers) if marker.startswith("<"))
        pieces += [rf"{not_spelt}<[^<>\s]+>", "."]
        self._piece = re.compile("|".join(pieces), re.DOTALL)

    def write(self, node: Json, is_last: bool = False) -> str:
        """Return a node's expression. Free text with no end of its own can be written only if it `is_last`."""
        match node:
            case {"type": "const_string", "value": value}:
                pieces = [_quoted(piece) for piece in self._piece.findall(value)]
                return " ".join(pieces) or '""'
            case {"type": "regex", "none_of": texts}:
                return self._none_of(texts)
            case {"type": "regex"} if node == PADDING:
                return self._rule(_PADDING)
            case {"type": "regex", "pattern": pattern}:
                return self._rule(_regex(pattern))
            case {"type": "json_schema", "json_schema": dict(schema), "style": "json"}:
                return self._rule(_json(schema))
            case {"type": "grammar", "grammar": grammar}:
                return self._rule(f"%lark {{\n{as_lark(grammar)}\n}}")
            case {"type": "sequence", "elements": [*firsts, last]}:
                written = [self.write(element) for element in firsts]
                written.append(self.write(last, is_last))
                return " ".join(written)
            case {"type": "or", "elements": options}:
                return self._rule(" | ".join(self.write(option, is_last) for option in options))
            case {"type": "optional", "content": content}:
                return self._rule(f"({self.write(content, is_last)})?")
            case {"type": "star" | "plus" | "repeat", "content": _}:
                return self._repetition(node)
            case {"type": "tag", "begin": str(begin), "content": content, "end": str(end)}:
                return self._tag(begin, content, [end], is_last)
            case {"type": "tag", "begin": str(begin), "content": content, "end": list(ends)}:
                return self._tag(begin, content, ends, is_last)
            case {"type": "tags_with_separator"}:
                return self._separated_tags(node)
            case {"type": "any_text"} if is_last:
                return self._rule(f"{self._free_text(node)}?")
            case {"type": "dispatch"} if is_last:
                return self._dispatch(node["rules"], node.get("loop", True), node.get("excludes", []))
            case {"type": "triggered_tags"} if is_last:
                return self._triggered_tags(node)
        raise Untranslatable

    def _rule(self, body: str, attribute: str = "") -> str:
        """Return the name of the rule with this body, which is added if it is new."""
        heading = self.names_by_body.setdefault(body, f"r{len(self.names_by_body)}{attribute}")
        return heading.removesuffix(attribute)

    def _terminal(self, body: str) -> str:
        return self.names_by_body.setdefault(f"({body})", f"T{len(self.names_by_body)}")

    def _none_of(self, texts: list[str]) -> str:
        options = [_regex(other_character(texts))]
        for first, rests in continuations(texts).items():
            options.append(f"{_quoted(first)} {self._none_of(rests)}")
        return self._rule(" | ".join(options))

    def _repetition(self, node: Json) -> str:
        least = node.get("min", 1 if node["type"] == "plus" else 0)
        most = node.get("max", -1)
        if most < 0:
            most = ""
        return self._rule(f"({self.write(node['content'])}){{{least},{most}}}")

    def _free_text(self, node: Json, ends: Iterable[str] = ()) -> str:
        conditions = [_text_without([*node.get("excludes", ()), *ends])]
        if "patterns" in node:  # this key is raygate's addition
            conditions += [_regex(pattern) for pattern in node["patterns"]]
        elif node.get("max_chars") is not None:
            conditions.append(_regex(f"{ANY}{{0,{node['max_chars']}}}"))
        return self._terminal(" & ".join(conditions))

    def _tag(self, begin: str, content: Json, ends: list[str], is_last: bool) -> str:
        is_text_with_known_end = content["type"] == "any_text" and all(ends)
        if is_text_with_known_end:
            text_and_end = self._rule(f"{self._free_text(content, ends)} ({_any_quoted(ends)})", "[lazy]")
            return f"{self.write(sequence(begin))} {text_and_end}"

        parts: list[Json | str] = [begin, content]
        if any(ends):
            parts.append(one_of(*ends))
        return self.write(sequence(*parts), is_last)

    def _separated_tags(self, node: Json) -> str:
        call = one_of(*node["tags"])
        calls = call
        if not node.get("stop_after_first"):
            calls = sequence(call, repeated(node["separator"], call))
        if not node.get("at_least_one"):
            calls = optional(calls)
        return self.write(calls)

    def _dispatch(self, rules: list[tuple[str, Json]], loops: bool, excludes: list[str]) -> str:
        """Write free text in which each rule's trigger starts that rule's grammar."""
        triggers = [trigger for trigger, _ in rules]
        text = self._terminal(_text_without([*excludes, *triggers]))

        options = []
        for trigger, body in rules:
            text_and_trigger = self._rule(f"{text} {_quoted(trigger)}", "[lazy]")
            options.append(f"{text_and_trigger} {self.write(body)}")
        call = self._rule(" | ".join(options))

        if loops:
            return self._rule(f"{call}* {text}?")
        return self._rule(f"{call} | {text}?")

    def _triggered_tags(self, node: Json) -> str:
        loops = not node.get("stop_after_first")
        rules = [(trigger, _after_trigger(trigger, node["tags"])) for trigger in node["triggers"]]
        text_with_calls = self._dispatch(rules, loops, node.get("excludes", []))
        if not node.get("at_least_one"):
            return text_with_calls

        first_call = self.write(one_of(*node["tags"]))
        if loops:
            return f"{first_call} {text_with_calls}"
        return first_call


def _after_trigger(trigger: str, tags: list[Json]) -> Json:
    """Return a choice between the rests of the tags that begin with `trigger`."""
    triggered = [tag for tag in tags if tag["begin"].startswith(trigger)]
    rests = [tag | {"begin": tag["begin"].removeprefix(trigger)} for tag in triggered]
    return one_of(*rests)
