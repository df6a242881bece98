"""Structural tags for a whole reply: its reasoning, and its calls or its answer."""

from collections.abc import Iterable

from msgspec.structs import replace

from gateway.conversation import Json, Tool
from gateway.formats.calls import NAME, Layout
from gateway.formats.reasoning import Markers
from gateway.formats.tags import PADDING, json_value, one_of, optional, regex, repeated, sequence, until

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
# Marks in a tool's schema, for the step that picks a backend.
LENIENT, FREE_TEXT = "x-raygate-lenient", "x-raygate-free-text"


def pinned(tool: Tool) -> Tool:
    """The tool with a schema for its grammar. Only a strict tool is refused for a keyword that cannot be enforced."""
    marks: Json = {} if tool.strict else {LENIENT: True}
    if tool.text_grammar:
        marks[FREE_TEXT] = dict(zip(("syntax", "definition"), tool.text_grammar, strict=True))
    return replace(tool, strict=True, parameters={"type": "object"} | (tool.parameters or NO_ARGUMENTS) | marks)


def forced_calls(layout: Layout, tools: list[Tool], parallel: bool) -> Json:
    """One call or more, and nothing else."""
    lead = [optional(layout.lead)] if layout.lead else []
    return sequence(*lead, *_section(layout, tools, parallel), PADDING)


def text_with_calls(layout: Layout, tools: list[Tool], parallel: bool, excludes: Iterable[str]) -> Json:
    """Free text, in which a call's first marker starts the grammar of calls."""
    if layout.arguments == "python":  # nothing marks a call but its name
        joints = ("[", ",", ", ")
        rules = [
            (f"{joint}{tool.full_name}(", sequence(_arguments(layout, tool), ")")) for tool in tools for joint in joints
        ]
    else:
        trigger, *rest = _section(layout, tools, parallel and bool(layout.opening))
        rules = [(str(trigger), sequence(*rest))]
    return {"type": "dispatch", "rules": rules, "loop": parallel, "excludes": list(excludes)}


def after_reasoning(body: Json, markers: Markers, is_open: bool, excludes: Iterable[str]) -> Json:
    """`body`, after the rest of the thought that the prompt has opened, or after one that the model may add."""
    rest = sequence(until(markers.end, *excludes), PADDING)
    if markers.answer_tags:
        opening, closing = markers.answer_tags
        rest, body = sequence(rest, optional(opening)), sequence(body, optional(closing))
    # A template may write the end marker alone, for a turn without a thought.
    thought = optional(PADDING, one_of(sequence(markers.start, rest), sequence(markers.end, PADDING)))
    return sequence(rest if is_open else thought, body)


def harmony_answer(body: Json) -> Json:
    """`body` on gpt-oss's `final` channel. vLLM's grammar demands a `json` in its header, which the template lacks."""
    analysis = optional("<|channel|>analysis<|message|>", until("<|end|>"), "<|start|>assistant")
    header = sequence("<|channel|>final", optional(one_of(" json", " <|constrain|>json")), "<|message|>")
    return sequence(analysis, header, body)


def _section(layout: Layout, tools: list[Tool], parallel: bool) -> list[Json | str]:
    """Its first element is the text that every call begins with."""
    before_name, _, after_name = layout.begin.partition(NAME)
    call_id = [optional(regex(layout.call_id))] if layout.call_id else []
    after_name_id, after_arguments_id = (call_id, []) if layout.id_follows_name else ([], call_id)
    named = [sequence(tool.full_name, *after_name_id, *_padded(after_name), _arguments(layout, tool)) for tool in tools]
    call = [*_padded(before_name), one_of(*named), *after_arguments_id, *_padded(layout.end)]
    more = [repeated(*_padded(layout.separator), *call)] if parallel else []
    return [*_padded(layout.opening), *call, *more, *_padded(layout.closing)]


def _padded(written: str) -> list[Json | str]:
    first, *others = written.split("\n")
    parts = [first, *(part for other in others for part in (PADDING, other))]
    return [part for part in parts if part]


def _arguments(layout: Layout, tool: Tool) -> Json:
    schema = tool.parameters if tool.strict and tool.parameters else ANY_ARGUMENTS
    return json_value(_with_python_words(schema) if layout.arguments == "qwen_xml" else schema, layout.arguments)


def _with_python_words(schema: Json) -> Json:
    """Qwen's and Nemotron's templates write an argument that is true, false or null as Python does."""

    def widened(argument: object) -> object:
        if not isinstance(argument, dict) or argument.keys() & {"enum", "const"}:
            return argument
        kinds = argument.get("type")
        if isinstance(branches := argument.get("anyOf"), list):
            return argument | {"anyOf": [*map(widened, branches)]}
        kinds = kinds if isinstance(kinds, list) else [kinds]
        words = [word for kind, word in [("boolean", "True"), ("boolean", "False"), ("null", "None")] if kind in kinds]
        return {"anyOf": [argument, {"enum": words}]} if words else argument

    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return schema
    return schema | {"properties": {name: widened(argument) for name, argument in properties.items()}}
