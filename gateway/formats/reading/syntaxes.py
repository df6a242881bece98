"""How each format's calls are read. The patterns take the forms that models write, beside those of their templates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import regex

from gateway.formats.reading.cursor import END, Cursor, Pattern, Unreadable
from gateway.formats.reading.element_calls import MARK, read_elements
from gateway.formats.reading.json_calls import NO_JSON, end_json, read_arguments, read_call_objects
from gateway.formats.reading.section import Call, Section, Syntax
from gateway.formats.reading.strings import Neighbours
from gateway.formats.reading.tag_calls import TagArguments, Tags
from gateway.formats.reading.values import COMMA, ValueWriter

_NAME = r"(?P<name>[^\s<>\"][^<>\"\n]{0,255}?)"
_QUOTED_NAME = r"""(?:"(?P<name>[^"\n]{0,256})"|'(?P<name>[^'\n]{0,256})'|(?P<name>[^\s"'>]{1,256}))"""
_NEVER = "(?!)"


def _either(*texts: str) -> str:
    return "|".join(map(regex.escape, texts))


def _next(pattern: str) -> Pattern:
    return regex.compile(rf"\s*+(?:{pattern})")


def _opening(marked: str, closing: str = _NEVER, bare: str = _NEVER) -> Pattern:
    return regex.compile(f"{marked}|(?P<closing>{closing})|(?P<bare>{bare})")


# Formats in which a call is an object with a name and arguments


def _objects_between(start: str, end: str = "") -> Syntax:
    start_marker = _next(start)
    end_marker = _next(f"{regex.escape(end)}|{start}|\\Z")

    def read(cursor: Cursor, section: Section) -> None:
        cursor.expect(start_marker)
        if end and cursor.take(_next(regex.escape(end))):
            return
        read_call_objects(cursor, section)
        if end and not cursor.peek(end_marker):
            raise Unreadable

    return Syntax(_opening(start, regex.escape(end) if end else _NEVER), read)


# Formats in which a call's name comes ahead of its arguments


@dataclass(frozen=True)
class _Named:
    """Calls may stand in a block of their own, which a model sometimes leaves out or does not close."""

    block_start: Pattern
    block_end: Pattern
    call_start: Pattern  # with the group `name`
    call_end: Pattern
    read_arguments: Callable[[Cursor, Call], None]

    def read(self, cursor: Cursor, section: Section) -> None:
        if cursor.take(self.block_start) and cursor.take(self.block_end):
            return
        call = section.begin(cursor.expect(self.call_start)["name"])
        self.read_arguments(cursor, call)
        if cursor.take(self.call_end):
            return
        if not any(map(cursor.peek, [self.block_end, self.block_start, self.call_start, END])):
            raise Unreadable


def _named(
    opening: Pattern,
    block: tuple[str, str],
    call: tuple[str, str],
    read_arguments: Callable[[Cursor, Call], None],
) -> Syntax:
    block_start, block_end = map(_next, block)
    start, end = map(_next, call)
    return Syntax(opening, _Named(block_start, block_end, start, end, read_arguments).read)


_NO_BLOCK = (_NEVER, _NEVER)


def _json_arguments(cursor: Cursor, call: Call) -> None:
    if cursor.peek(NO_JSON) and not call.types.required:
        call.pieces.append("{}")
        return
    read_arguments(cursor, call.pieces, call.types)
    end_json(cursor)


def _deepseek_json() -> Syntax:
    """V3 and R1 write a type ahead of the name, and a fence around the JSON. V3.1 writes neither."""
    start, end, separator = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
    block = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    header = (
        rf"{start}\s*+(?:function{separator}\s*+{_NAME}\s*+```(?:json)?(?=[\s{{])|{_NAME}\s*+{separator}(?=\s*+\W))"
    )
    opening = _opening(f"{block[0]}|{start}", block[1])
    return _named(opening, block, (header, rf"(?:```\s*+)?{end}"), _json_arguments)


def _kimi() -> Syntax:
    start, end = "<|tool_call_begin|>", "<|tool_call_end|>"
    block = (_either("<|tool_calls_section_begin|>"), _either("<|tool_calls_section_end|>"))
    header = rf"{_either(start)}\s*+(?:functions\.)?{_NAME}(?::\d++)?\s*+{_either('<|tool_call_argument_begin|>')}"
    opening = _opening(f"{block[0]}|{_either(start)}", block[1])
    return _named(opening, block, (header, _either(end)), _json_arguments)


_MISTRAL_START = _either("[TOOL_CALLS]")
_MISTRAL_LIST = _next(rf"(?:{_MISTRAL_START}\s*+){{1,2}}(?=\{{|\[\s*+[{{\]])")
_MISTRAL_HEADER = _next(
    rf"{_MISTRAL_START}(?P<name>[^\[{{\n]{{1,256}}+)(?:\[CALL_ID\]\w*+)?\s*+(?:\[ARGS\]|(?=\{{))",
)


def _read_mistral(cursor: Cursor, section: Section) -> None:
    """Tokenizers before v11 write a list of objects."""
    if cursor.take(_MISTRAL_LIST):
        read_call_objects(cursor, section)
    else:
        _json_arguments(cursor, section.begin(cursor.expect(_MISTRAL_HEADER)["name"]))


_GEMMA_BRACKET = regex.compile(r"[{(]")


def _gemma_arguments(cursor: Cursor, call: Call) -> None:
    ValueWriter(cursor, call.pieces, "gemma").members(call.types, cursor.expect(_GEMMA_BRACKET)[0])
    end_json(cursor)


def _gemma() -> Syntax:
    start, end = "<|tool_call>", "<tool_call|>"
    header = rf"{_either(start)}\s*+(?:call)?:(?P<name>[^{{(<\n]{{1,256}}+)(?=[{{(])"
    return _named(_opening(_either(start)), _NO_BLOCK, (header, _either(end)), _gemma_arguments)


def _tag_arguments(tags: Tags, cursor: Cursor, call: Call) -> None:
    TagArguments(tags, cursor, call).read()


def _tags_in_block(block: tuple[str, str], tags: Tags, call_end: str) -> Syntax:
    opening = _opening(block[0], block[1], bare=tags.call_start)
    return _named(opening, block, (tags.call_start, call_end), partial(_tag_arguments, tags))


def _qwen(block: str) -> Syntax:
    tags = Tags(
        call_start=r"<function=(?P<name>[^<>\n]{1,256}+)(?:>|(?=</function>))",
        call_end=f"</function>|</{block}>",
        value_start=r"<\s?parameter\s?=(?P<name>[^<>\n]{1,256}+)>",
        value_end=r"<\s?/\s?parameter\s?>",
        line="\n",
        writes_python=True,
    )
    return _tags_in_block((f"<{block}>", f"</{block}>"), tags, "</function>")


def _minimax_m2() -> Syntax:
    tags = Tags(
        call_start=f"<invoke name={_QUOTED_NAME}>",
        call_end="</invoke>|</minimax:tool_call>",
        value_start=rf"<\s?parameter\s+name\s?=\s?{_QUOTED_NAME}(?: type=\S\w++\S)?\s?>",
        value_end=r"<\s?/\s?parameter\s?>",
    )
    return _tags_in_block(("<minimax:tool_call>", "</minimax:tool_call>"), tags, "</invoke>")


def _deepseek_tags(prefix: str) -> Syntax:
    block = "｜DSML｜ ?(?:function_calls|tool_calls|toolcalls|tool|calls)>"
    tags = Tags(
        call_start=f"<{prefix}invoke name={_QUOTED_NAME}>",
        call_end=f"</{prefix}invoke>|</{block}",
        value_start=rf'<{prefix}parameter\s+name={_QUOTED_NAME}(?:\s+string="(?P<is_text>true|false)")?\s?>',
        value_end=f"</{prefix}parameter>",
    )
    return _tags_in_block((f"<{block}", f"</{block}"), tags, f"</{prefix}invoke>")


def _glm() -> Syntax:
    word = r"[^\s<>\"`{]{1,256}+"
    tags = Tags(
        call_start=rf"<tool_call>\s?(?P<name>{word}(?: {word}){{0,3}})(?=\s*+<(?:arg_key|/tool_call)>)",
        call_end="</tool_call>",
        value_start=r"<arg_key>(?P<name>[^<>]{1,256}+)</arg_key>\s*+<arg_value>",
        value_end="</arg_value>",
    )
    call = (tags.call_start, tags.call_end)
    return _named(_opening("<tool_call>"), _NO_BLOCK, call, partial(_tag_arguments, tags))


def _element_arguments(cursor: Cursor, call: Call) -> None:
    call.pieces.append(read_elements(cursor, call.types))


def _minimax_m3() -> Syntax:
    block = (f"{MARK}<tool_call>", f"{MARK}</tool_call>")
    call = (f"{MARK}<invoke name={_QUOTED_NAME}>", f"{MARK}</invoke>")
    return _named(_opening(block[0], block[1], bare=call[0]), block, call, _element_arguments)


# Llama's formats, in which no marker is needed

_LLAMA_LEAD = r"(?:<\|python_(?:tag|start|end)\|>\s*+){0,2}"
_LLAMA_JSON = r'(?:\[\s*+)?\{\s*+"(?:name|type|parameters|arguments)"'
_PYTHON_NAME = r"(?P<name>[\w.:-]{1,256}+)\("
_PYTHON_KEY = r"[\w$.-]++\s?="
_PYTHON_CALL = _next(rf"{_PYTHON_NAME}(?=\s*+(?:\)|{_PYTHON_KEY}|[\"'\d]))")
_LEAD = regex.compile(rf"{_LLAMA_LEAD}(?=[\[{{])")
_PYTHON_LIST = regex.compile(rf"\[(?=\s*+{_PYTHON_NAME})")
_LIST_END = _next(r"\]|\Z")
_AFTER_PYTHON_STRING = _next(rf",\s*+{_PYTHON_KEY}|(?:,\s*+)?\)\s*+(?:,\s*+{_PYTHON_NAME}|(?:,\s*+)?\]|\Z)")
_BEFORE_PYTHON_STRING = regex.compile(r"(?r)[=:,\[({]\s*+\Z")


def _around_python_string(call: Call) -> Neighbours:
    """Llama 4's template escapes no quote in a value. Such a value may be code, which has calls of its own."""
    key = rf"(?:{_either(*sorted(call.types.declared))})\s?=" if call.types.declared else _PYTHON_KEY
    after_quotes = _next(rf",\s*+{key}|\)(?:,\s*+(?:{_either(*call.tools)})\(|\]\s*+(?:<\|python_end\|>)?\Z)")
    return Neighbours(_AFTER_PYTHON_STRING, _BEFORE_PYTHON_STRING, after_quotes)


def _read_llama(cursor: Cursor, section: Section) -> None:
    cursor.expect(_LEAD)
    if not cursor.take(_PYTHON_LIST):
        read_call_objects(cursor, section, needs_arguments=True)
        return
    while True:
        call = section.begin(cursor.expect(_PYTHON_CALL)["name"])
        ValueWriter(cursor, call.pieces, "python").members(call.types, "(", _around_python_string(call))
        has_comma = cursor.take(COMMA)
        if cursor.take(_LIST_END):
            return
        if not has_comma:
            raise Unreadable


def _llama(bare: str) -> Syntax:
    return Syntax(
        _opening(_NEVER, _either("<|python_end|>") + r"(?!\s*+[\[{])", f"{_LLAMA_LEAD}(?:{bare})"), _read_llama
    )


_LLAMA_4 = _llama(rf"{_LLAMA_JSON}|\[\s*+{_PYTHON_NAME}")

# By vLLM's name for the format
SYNTAXES = {
    "hermes": _objects_between("<tool_call>", "</tool_call>"),
    "granite": _objects_between(_either("<|tool_call|>", "<tool_call>")),
    "nemotron_json": _objects_between("<TOOLCALL>", "</TOOLCALL>"),
    "mistral": Syntax(_opening(_MISTRAL_START), _read_mistral),
    "deepseek_v3": _deepseek_json(),
    "deepseek_v31": _deepseek_json(),
    "kimi_k2": _kimi(),
    "gemma4": _gemma(),
    "qwen3_coder": _qwen("tool_call"),
    "seed_oss": _qwen("seed:tool_call"),
    "glm45": _glm(),
    "minimax_m2": _minimax_m2(),
    "minimax_m3": _minimax_m3(),
    "deepseek_v32": _deepseek_tags("｜DSML｜"),
    "deepseek_v4": _deepseek_tags("｜DSML｜"),
    "deepseek_v41": _deepseek_tags("｜DSML｜ "),
    "llama3_json": _llama(_LLAMA_JSON),
    "llama4_json": _LLAMA_4,
    "llama4_pythonic": _LLAMA_4,
}
