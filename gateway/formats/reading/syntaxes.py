"""This module says how each format's calls are read.

Its patterns take the forms that models really write, besides those that their templates write.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import regex

from gateway.formats.reading.call_group import CallGroup, CallSyntax, WrittenCall
from gateway.formats.reading.cursor import END, Cursor, Pattern, Unreadable
from gateway.formats.reading.element_calls import MARK, read_elements
from gateway.formats.reading.json_calls import NO_JSON, end_json, read_arguments, read_call_objects
from gateway.formats.reading.strings import Neighbours
from gateway.formats.reading.tag_calls import TagArguments, TagPatterns
from gateway.formats.reading.values import COMMA, ValueWriter

_NAME = r"(?P<name>[^\s<>\"][^<>\"\n]{0,255}?)"
_QUOTED_NAME = r"""(?:"(?P<name>[^"\n]{0,256})"|'(?P<name>[^'\n]{0,256})'|(?P<name>[^\s"'>]{1,256}))"""
_NEVER = "(?!)"


def _either(*texts: str) -> str:
    return "|".join(map(regex.escape, texts))


def _next(pattern: str) -> Pattern:
    """Compile a pattern that may follow whitespace."""
    return regex.compile(rf"\s*+(?:{pattern})")


def _opening(marked: str, closing: str = _NEVER, bare: str = _NEVER) -> Pattern:
    return regex.compile(f"{marked}|(?P<closing>{closing})|(?P<bare>{bare})")


# Formats in which a call is an object with a name and arguments


def _objects_between(start: str, end: str = "") -> CallSyntax:
    """Return the syntax of call objects that follow the regex `start`, and end at the text `end` if that is given."""
    closing = regex.escape(end) if end else _NEVER
    start_marker = _next(start)
    end_marker = _next(closing)
    after_objects = _next(rf"{closing}|{start}|\Z")

    def read(cursor: Cursor, group: CallGroup) -> None:
        cursor.expect(start_marker)
        if end and cursor.take(end_marker):
            return
        read_call_objects(cursor, group)
        if end and not cursor.peek(after_objects):
            raise Unreadable

    return CallSyntax(_opening(start, closing), read)


# Formats in which a call's name comes ahead of its arguments


@dataclass(frozen=True)
class _NamedCalls:
    """This reads one call at a time. Calls may stand in a block, which a model sometimes leaves out or leaves open."""

    block_start: Pattern
    block_end: Pattern
    call_start: Pattern  # with the group `name`
    call_end: Pattern
    read_arguments: Callable[[Cursor, WrittenCall], None]

    def read(self, cursor: Cursor, group: CallGroup) -> None:
        if cursor.take(self.block_start) and cursor.take(self.block_end):
            return

        header = cursor.expect(self.call_start)
        call = group.begin(header["name"])
        self.read_arguments(cursor, call)
        if cursor.take(self.call_end):
            return

        # The call's end marker may be missing, if what follows shows that it has ended.
        followers = [self.block_end, self.block_start, self.call_start, END]
        if not any(cursor.peek(pattern) for pattern in followers):
            raise Unreadable


def _named(
    opening: Pattern,
    block: tuple[str, str],
    call: tuple[str, str],
    read_arguments: Callable[[Cursor, WrittenCall], None],
) -> CallSyntax:
    block_start, block_end = map(_next, block)
    call_start, call_end = map(_next, call)
    calls = _NamedCalls(block_start, block_end, call_start, call_end, read_arguments)
    return CallSyntax(opening, calls.read)


_NO_BLOCK = (_NEVER, _NEVER)


def _json_arguments(cursor: Cursor, call: WrittenCall) -> None:
    if cursor.peek(NO_JSON) and not call.types.required:
        call.pieces.append("{}")
        return
    read_arguments(cursor, call.pieces, call.types)
    end_json(cursor)


def _deepseek_json() -> CallSyntax:
    start = "<｜tool▁call▁begin｜>"
    end = "<｜tool▁call▁end｜>"
    separator = "<｜tool▁sep｜>"
    block_start = "<｜tool▁calls▁begin｜>"
    block_end = "<｜tool▁calls▁end｜>"

    # V3 and R1 write a type ahead of the name, and a fence around the JSON. V3.1 writes neither.
    v3_name = rf"function{separator}\s*+{_NAME}\s*+```(?:json)?(?=[\s{{])"
    v31_name = rf"{_NAME}\s*+{separator}(?=\s*+\W)"
    header = rf"{start}\s*+(?:{v3_name}|{v31_name})"
    footer = rf"(?:```\s*+)?{end}"
    opening = _opening(f"{block_start}|{start}", block_end)
    return _named(opening, (block_start, block_end), (header, footer), _json_arguments)


def _kimi() -> CallSyntax:
    start = regex.escape("<|tool_call_begin|>")
    end = regex.escape("<|tool_call_end|>")
    arguments_start = regex.escape("<|tool_call_argument_begin|>")
    block_start = regex.escape("<|tool_calls_section_begin|>")
    block_end = regex.escape("<|tool_calls_section_end|>")

    header = rf"{start}\s*+(?:functions\.)?{_NAME}(?::\d++)?\s*+{arguments_start}"
    opening = _opening(f"{block_start}|{start}", block_end)
    return _named(opening, (block_start, block_end), (header, end), _json_arguments)


def _kimi_k3() -> CallSyntax:
    opening = regex.escape("<|open|>")
    closing = regex.escape("<|close|>")
    separator = regex.escape("<|sep|>")
    call_end = f"{closing}call{separator}"
    block_end = f"{closing}tools{separator}"
    tags = TagPatterns(
        call_start=rf'{opening}call tool="(?P<name>[^"\n]{{1,256}}+)"(?: index="\d*+")?{separator}',
        call_end=f"{call_end}|{block_end}",
        value_start=rf'{opening}argument key="(?P<name>[^"\n]{{1,256}}+)"(?: type="(?P<is_text>\w++)")?{separator}',
        value_end=f"{closing}argument{separator}",
    )
    return _tags_in_block((f"{opening}tools{separator}", block_end), tags, call_end)


_MISTRAL_START = regex.escape("[TOOL_CALLS]")
_MISTRAL_LIST = _next(rf"(?:{_MISTRAL_START}\s*+){{1,2}}(?=\{{|\[\s*+[{{\]])")
_MISTRAL_HEADER = _next(
    rf"{_MISTRAL_START}(?P<name>[^\[{{\n]{{1,256}}+)(?:\[CALL_ID\]\w*+)?\s*+(?:\[ARGS\]|(?=\{{))",
)


def _read_mistral(cursor: Cursor, group: CallGroup) -> None:
    if cursor.take(_MISTRAL_LIST):  # tokenizers before v11 write a list of objects
        read_call_objects(cursor, group)
    else:
        header = cursor.expect(_MISTRAL_HEADER)
        _json_arguments(cursor, group.begin(header["name"]))


_GEMMA_BRACKET = regex.compile(r"[{(]")


def _gemma_arguments(cursor: Cursor, call: WrittenCall) -> None:
    bracket = cursor.expect(_GEMMA_BRACKET)[0]
    ValueWriter(cursor, call.pieces, "gemma").members(call.types, bracket)
    end_json(cursor)


def _gemma() -> CallSyntax:
    start = regex.escape("<|tool_call>")
    end = regex.escape("<tool_call|>")
    header = rf"{start}\s*+(?:call)?:(?P<name>[^{{(<\n]{{1,256}}+)(?=[{{(])"
    return _named(_opening(start), _NO_BLOCK, (header, end), _gemma_arguments)


def _tag_arguments(tags: TagPatterns, cursor: Cursor, call: WrittenCall) -> None:
    TagArguments(tags, cursor, call).read()


def _tags_in_block(block: tuple[str, str], tags: TagPatterns, call_end: str) -> CallSyntax:
    opening = _opening(*block, bare=tags.call_start)
    return _named(opening, block, (tags.call_start, call_end), partial(_tag_arguments, tags))


def _qwen(block: str) -> CallSyntax:
    tags = TagPatterns(
        call_start=r"<function=(?P<name>[^<>\n]{1,256}+)(?:>|(?=</function>))",
        call_end=f"</function>|</{block}>",
        value_start=r"<\s?parameter\s?=(?P<name>[^<>\n]{1,256}+)>",
        value_end=r"<\s?/\s?parameter\s?>",
        line="\n",
        writes_python=True,
    )
    return _tags_in_block((f"<{block}>", f"</{block}>"), tags, "</function>")


def _minimax_m2() -> CallSyntax:
    tags = TagPatterns(
        call_start=f"<invoke name={_QUOTED_NAME}>",
        call_end="</invoke>|</minimax:tool_call>",
        value_start=rf"<\s?parameter\s+name\s?=\s?{_QUOTED_NAME}(?: type=\S\w++\S)?\s?>",
        value_end=r"<\s?/\s?parameter\s?>",
    )
    return _tags_in_block(("<minimax:tool_call>", "</minimax:tool_call>"), tags, "</invoke>")


def _deepseek_tags(prefix: str) -> CallSyntax:
    block = "｜DSML｜ ?(?:function_calls|tool_calls|toolcalls|tool|calls)>"
    tags = TagPatterns(
        call_start=f"<{prefix}invoke name={_QUOTED_NAME}>",
        call_end=f"</{prefix}invoke>|</{block}",
        value_start=rf'<{prefix}parameter\s+name={_QUOTED_NAME}(?:\s+string="(?P<is_text>true|false)")?\s?>',
        value_end=f"</{prefix}parameter>",
    )
    return _tags_in_block((f"<{block}", f"</{block}"), tags, f"</{prefix}invoke>")


def _glm() -> CallSyntax:
    word = r"[^\s<>\"`{]{1,256}+"
    tags = TagPatterns(
        call_start=rf"<tool_call>\s?(?P<name>{word}(?: {word}){{0,3}})(?=\s*+<(?:arg_key|/tool_call)>)",
        call_end="</tool_call>",
        value_start=r"<arg_key>(?P<name>[^<>]{1,256}+)</arg_key>\s*+<arg_value>",
        value_end="</arg_value>",
    )
    call = (tags.call_start, tags.call_end)
    return _named(_opening("<tool_call>"), _NO_BLOCK, call, partial(_tag_arguments, tags))


def _element_arguments(cursor: Cursor, call: WrittenCall) -> None:
    call.pieces.append(read_elements(cursor, call.types))


def _minimax_m3() -> CallSyntax:
    block = (f"{MARK}<tool_call>", f"{MARK}</tool_call>")
    header = f"{MARK}<invoke name={_QUOTED_NAME}>"
    return _named(_opening(*block, bare=header), block, (header, f"{MARK}</invoke>"), _element_arguments)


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


def _around_python_string(call: WrittenCall) -> Neighbours:
    """Return what may surround a string in this call.

    Llama 4's template escapes no quote in a value, and a value may be code that has calls of its own. So once a string
    has had a quote inside, only a declared argument or an offered tool counts as what follows it.
    """
    key = _PYTHON_KEY
    if call.types.declared:
        key = rf"(?:{_either(*sorted(call.types.declared))})\s?="
    next_call = rf",\s*+(?:{_either(*call.tools)})\("
    end_of_calls = r"\]\s*+(?:<\|python_end\|>)?\Z"
    after_quotes = _next(rf",\s*+{key}|\)(?:{next_call}|{end_of_calls})")
    return Neighbours(_AFTER_PYTHON_STRING, _BEFORE_PYTHON_STRING, after_quotes)


def _read_llama(cursor: Cursor, group: CallGroup) -> None:
    cursor.expect(_LEAD)
    if not cursor.take(_PYTHON_LIST):
        read_call_objects(cursor, group, needs_arguments=True)
        return

    while True:
        header = cursor.expect(_PYTHON_CALL)
        call = group.begin(header["name"])
        ValueWriter(cursor, call.pieces, "python").members(call.types, "(", _around_python_string(call))
        has_comma = cursor.take(COMMA)
        if cursor.take(_LIST_END):
            return
        if not has_comma:
            raise Unreadable


def _llama(bare: str) -> CallSyntax:
    closing = regex.escape("<|python_end|>") + r"(?!\s*+[\[{])"
    opening = _opening(_NEVER, closing, bare=f"{_LLAMA_LEAD}(?:{bare})")
    return CallSyntax(opening, _read_llama)


_LLAMA_4 = _llama(rf"{_LLAMA_JSON}|\[\s*+{_PYTHON_NAME}")

# The keys are vLLM's names for the formats.
SYNTAXES = {
    "hermes": _objects_between("<tool_call>", "</tool_call>"),
    "granite": _objects_between(_either("<|tool_call|>", "<tool_call>")),
    "nemotron_json": _objects_between("<TOOLCALL>", "</TOOLCALL>"),
    "mistral": CallSyntax(_opening(_MISTRAL_START), _read_mistral),
    "deepseek_v3": _deepseek_json(),
    "deepseek_v31": _deepseek_json(),
    "kimi_k2": _kimi(),
    "kimi_k3": _kimi_k3(),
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
