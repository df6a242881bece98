"""This module builds the structural tag of a whole reply: its reasoning, and then its calls or its answer."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from gateway.conversation import Json, Tool
from gateway.formats.calls import NAME, Layout
from gateway.formats.reasoning import Markers
from gateway.formats.schemas import listed
from gateway.formats.tags import PADDING, json_value, one_of, optional, padded, regex, repeated, sequence, until

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}

# These keys mark a tool's schema for the step that picks a backend.
LENIENT = "x-raygate-lenient"
FREE_TEXT = "x-raygate-free-text"


def pinned(tool: Tool) -> Tool:
    """Return the tool with a schema that its grammar will enforce.

    Only a strict tool is refused for a keyword that cannot be enforced.
    """
    schema = {"type": "object"} | (tool.parameters or NO_ARGUMENTS)
    schema.pop("nullable", None)  # a call's arguments are always an object
    marks: Json = {}
    if not tool.strict:
        marks[LENIENT] = True
    if tool.text_grammar:
        syntax, definition = tool.text_grammar
        marks[FREE_TEXT] = {"syntax": syntax, "definition": definition}
    return replace(tool, strict=True, parameters=schema | marks)


def forced_calls(layout: Layout, tools: list[Tool], parallel: bool) -> Json:
    """Return a grammar of one call or more, and nothing else."""
    parts = _calls(layout, tools, parallel)
    if layout.lead:
        parts.insert(0, optional(layout.lead))
    return sequence(*parts, PADDING)


def text_with_calls(layout: Layout, tools: list[Tool], parallel: bool, excludes: Iterable[str]) -> Json:
    """Return a grammar of free text, in which a call's first marker starts the grammar of calls."""
    rules = []
    if layout.arguments == "python":  # nothing marks a call but its name
        for tool in tools:
            for joint in ("[", ",", ", "):
                rules.append((f"{joint}{tool.full_name}(", sequence(_arguments(layout, tool), ")")))
    else:
        # Where no opening holds several calls together, each call triggers the rule anew.
        share_opening = parallel and bool(layout.opening)
        trigger, *rest = _calls(layout, tools, share_opening)
        rules.append((str(trigger), sequence(*rest)))
    return {"type": "dispatch", "rules": rules, "loop": parallel, "excludes": list(excludes)}


def after_reasoning(body: Json, markers: Markers, is_open: bool, excludes: Iterable[str], is_padded: bool) -> Json:
    """Put `body` after the rest of the thought that the prompt has opened, or after one that the model may add."""
    padding = [PADDING] if is_padded else []
    rest_of_thought = sequence(until(markers.end, *excludes), *padding)
    if markers.answer_tags:
        opening, closing = markers.answer_tags
        rest_of_thought = sequence(rest_of_thought, optional(opening))
        body = sequence(body, optional(closing))
    if markers.channel:
        rest_of_thought = sequence(until(markers.end), optional(markers.channel.opening))
    if is_open:
        return sequence(rest_of_thought, body)

    whole_thought = sequence(markers.start, rest_of_thought)
    lone_end = sequence(markers.end, *padding)  # a template may write this for a turn without a thought
    return sequence(optional(PADDING, one_of(whole_thought, lone_end)), body)


def harmony_answer(body: Json) -> Json:
    """Put `body` on gpt-oss's `final` channel. vLLM's grammar demands a `json` in the header, which templates lack."""
    analysis = optional("<|channel|>analysis<|message|>", until("<|end|>"), "<|start|>assistant")
    header = sequence("<|channel|>final", optional(one_of(" json", " <|constrain|>json")), "<|message|>")
    return sequence(analysis, header, body)


def _calls(layout: Layout, tools: list[Tool], parallel: bool) -> list[Json | str]:
    """Return the parts of a reply's calls. The first part is the text that they always begin with."""
    call = _call(layout, tools)
    parts = [*padded(layout.opening), *call]
    if parallel:
        parts.append(repeated(*padded(layout.separator), *call))
    return [*parts, *padded(layout.closing)]


def _call(layout: Layout, tools: list[Tool]) -> list[Json | str]:
    id_after_name = []
    id_after_arguments = []
    if layout.call_id and layout.id_follows_name:
        id_after_name.append(optional(regex(layout.call_id)))
    elif layout.call_id:
        id_after_arguments.append(optional(regex(layout.call_id)))

    before_name, _, after_name = layout.begin.partition(NAME)
    options = [
        sequence(tool.full_name, *id_after_name, *padded(after_name), _arguments(layout, tool)) for tool in tools
    ]
    return [*padded(before_name), one_of(*options), *id_after_arguments, *padded(layout.end)]


def _arguments(layout: Layout, tool: Tool) -> Json:
    schema: Json = ANY_ARGUMENTS
    if tool.strict and tool.parameters:
        schema = tool.parameters
    if layout.arguments == "qwen_xml":
        schema = _with_python_words(schema)
    return json_value(schema, layout.arguments)


def _with_python_words(schema: Json) -> Json:
    """Let an argument also be `True`, `False` or `None`, which is how Qwen's and Nemotron's templates write those."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return schema
    return schema | {"properties": {name: _widened(argument) for name, argument in properties.items()}}


def _widened(argument: Any) -> Any:
    if not isinstance(argument, dict) or "enum" in argument or "const" in argument:
        return argument

    options = argument.get("anyOf")
    if isinstance(options, list):
        return argument | {"anyOf": [_widened(option) for option in options]}

    types = listed(argument.get("type"))
    words = []
    if "boolean" in types:
        words += ["True", "False"]
    if "null" in types:
        words.append("None")
    if not words:
        return argument
    return {"anyOf": [argument, {"enum": words}]}
