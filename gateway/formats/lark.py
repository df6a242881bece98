"""A structural tag as a grammar for llguidance.

Its lexer takes the longest match and never goes back. So fixed text is written a character or a marker at a time, and
free text only where its end is known.
"""

import re
from collections.abc import Iterable

import orjson

from gateway.conversation import Json
from gateway.formats.ebnf import as_lark
from gateway.formats.tags import PADDING, continuations, nodes_in, one_of, optional, other_character, repeated, sequence
from gateway.schemas.patterns import ANY

_ANY_TEXT = f"/{ANY}*/"
# It would otherwise allow only one way to split fixed text into tokens.
_OPTIONS = '%llguidance {"no_forcing": true}'
_COMPACT = {"whitespace_flexible": False}
_SPACED = _COMPACT | {"item_separator": ",[ \n]{0,2}", "key_separator": ": ?"}


class Untranslatable(Exception):
    pass


def lark_of_schema(schema: Json, is_compact: bool) -> str:
    return f"{_OPTIONS}\nstart: {_json(schema, _COMPACT if is_compact else {})}"


def lark_of_tag(tag: Json) -> str:
    nodes = list(nodes_in(tag))
    excluded = {text for node in nodes if node["type"] != "any_text" for text in node.get("excludes", ())}
    writer = _Writer(excluded, spelt={text for node in nodes for text in node.get("none_of", ())})
    start = writer.write(tag, is_last=True)
    return "\n".join([_OPTIONS, f"start: {start}", *(f"{name}: {body}" for body, name in writer.rules.items())])


def _json(schema: Json, options: Json) -> str:
    return f"%json {orjson.dumps(schema | {'x-guidance': options}).decode()}"


def _quoted(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")


def _regex(pattern: str) -> str:
    return "/" + re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern) + "/"


def _text_without(texts: Iterable[str]) -> str:
    options = " | ".join(map(_quoted, texts))
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} ({options}) {_ANY_TEXT})" if options else _ANY_TEXT


class _Writer:
    def __init__(self, excluded: set[str], spelt: set[str]) -> None:
        """Free text stops at the `excluded` markers. To take over there, a marker must be read in one piece.

        Text may part from the `spelt` markers at any character, so those are read a character at a time.
        """
        self.rules: dict[str, str] = {}  # names, by body
        not_spelt = "".join(f"(?!{re.escape(text)})" for text in sorted(spelt) if text.startswith("<"))
        self._piece = re.compile("|".join([*map(re.escape, sorted(excluded)), rf"{not_spelt}<[^<>\s]+>", "."]), re.S)

    def write(self, node: Json, is_last: bool = False) -> str:
        match node:
            case {"type": "const_string", "value": value}:
                return " ".join(map(_quoted, self._piece.findall(value))) or '""'
            case {"type": "regex", "none_of": texts}:
                return self._none_of(texts)
            case {"type": "regex", "pattern": pattern}:
                return self._rule('(" " | "\\n"){0,32}' if node == PADDING else _regex(pattern))
            case {"type": "json_schema", "json_schema": dict(schema), "style": "json"}:
                return self._rule(_json(schema, _SPACED))
            case {"type": "grammar", "grammar": grammar}:
                return self._rule(f"%lark {{\n{as_lark(grammar)}\n}}")
            case {"type": "sequence", "elements": [*firsts, last]}:
                return " ".join([*map(self.write, firsts), self.write(last, is_last)])
            case {"type": "or", "elements": elements}:
                return self._rule(" | ".join(self.write(each, is_last) for each in elements))
            case {"type": "optional", "content": content}:
                return self._rule(f"({self.write(content, is_last)})?")
            case {"type": "star" | "plus" | "repeat" as kind, "content": content}:
                least, most = node.get("min", int(kind == "plus")), node.get("max", -1)
                return self._rule(f"({self.write(content)}){{{least},{'' if most < 0 else most}}}")
            case {"type": "tag", "begin": str(begin), "content": content, "end": str() | list() as end}:
                return self._tag(begin, content, [end] if isinstance(end, str) else end, is_last)
            case {"type": "tags_with_separator"}:
                call = one_of(*node["tags"])
                calls = call if node.get("stop_after_first") else sequence(call, repeated(node["separator"], call))
                return self.write(calls if node.get("at_least_one") else optional(calls))
            case {"type": "any_text"} if is_last:
                return self._rule(f"{self._text(node)}?")
            case {"type": "dispatch"} if is_last:
                return self._dispatch(node["rules"], node.get("loop", True), node.get("excludes", []))
            case {"type": "triggered_tags"} if is_last:
                return self._triggered(node)
        raise Untranslatable

    def _rule(self, body: str, options: str = "") -> str:
        return self.rules.setdefault(body, f"r{len(self.rules)}{options}").removesuffix(options)

    def _terminal(self, body: str) -> str:
        return self.rules.setdefault(f"({body})", f"T{len(self.rules)}")

    def _none_of(self, texts: list[str]) -> str:
        longer = [f"{_quoted(first)} {self._none_of(rests)}" for first, rests in continuations(texts).items()]
        return self._rule(" | ".join([_regex(other_character(texts)), *longer]))

    def _text(self, node: Json, ends: Iterable[str] = ()) -> str:
        """`patterns` is raygate's addition to this kind of node."""
        length = [] if node.get("max_chars") is None else [f"{ANY}{{0,{node['max_chars']}}}"]
        conditions = [_text_without([*node.get("excludes", ()), *ends]), *map(_regex, node.get("patterns", length))]
        return self._terminal(" & ".join(conditions))

    def _tag(self, begin: str, content: Json, ends: list[str], is_last: bool) -> str:
        if content["type"] != "any_text" or not all(ends):
            parts: list[Json | str] = [begin, content, *([one_of(*ends)] if any(ends) else [])]
            return self.write(sequence(*parts), is_last)
        text = self._rule(f"{self._text(content, ends)} ({' | '.join(map(_quoted, ends))})", "[lazy]")
        return f"{self.write(sequence(begin))} {text}"

    def _dispatch(self, rules: list[tuple[str, Json]], loops: bool, excludes: list[str]) -> str:
        text = self._terminal(_text_without([*excludes, *(trigger for trigger, _ in rules)]))
        options = (
            f"{self._rule(f'{text} {_quoted(trigger)}', '[lazy]')} {self.write(body)}" for trigger, body in rules
        )
        call = self._rule(" | ".join(options))
        return self._rule(f"{call}* {text}?" if loops else f"{call} | {text}?")

    def _triggered(self, node: Json) -> str:
        def after(trigger: str) -> Json:
            tags = [each for each in node["tags"] if each["begin"].startswith(trigger)]
            return one_of(*(each | {"begin": each["begin"].removeprefix(trigger)} for each in tags))

        loops = not node.get("stop_after_first")
        rest = self._dispatch([(each, after(each)) for each in node["triggers"]], loops, node.get("excludes", []))
        return f"{self.write(one_of(*node['tags']))} {rest * loops}" if node.get("at_least_one") else rest
