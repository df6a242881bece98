"""Whatever a format's grammar lets a model write is read as calls that keep to their schema."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy
import pytest
import xgrammar

from gateway import GatewayError, Preprocessor
from tests.support.families import function
from tests.support.grammars import accepts, matcher_of
from tests.support.replies import events_of, folded, user, wire_of
from tests.support.schemas import Matcher
from tests.support.vocabularies import write_model

MARKERS = {
    "hermes": "<tool_call></tool_call>",
    "qwen3_coder": "<tool_call></tool_call>",
    "glm45": "<tool_call></tool_call><arg_key></arg_key><arg_value></arg_value>",
    "gemma4": '<|tool_call><tool_call|><|"|>',
    "mistral": "[TOOL_CALLS][ARGS][CALL_ID]",
    "mistral before v11": "[TOOL_CALLS]",
    "minimax_m3": "]<]minimax[>[<tool_call></tool_call>",
    "deepseek_v31": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜><｜tool▁sep｜><｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜><｜tool▁sep｜><｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": "｜DSML｜",
    "deepseek_v4": "｜DSML｜",
    "deepseek_v41": "｜DSML｜",
    "minimax_m2": "<minimax:tool_call></minimax:tool_call>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|><|tool_call_argument_begin|><|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "kimi_k3": "<|open|><|close|><|sep|>",
    "nemotron_json": "",
    "granite": "<|tool_call|>",
    "llama4_json": "<|python_start|><|python_end|>",
    "llama4_pythonic": "",
}
TEMPLATE = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
SCHEMA = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["fast", "slow"]},
        "Count": {"type": "integer", "minimum": 1, "maximum": 99},
        "on": {"type": "boolean"},
        "limit": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}]},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["Count", "edits"],
    "additionalProperties": False,
    "$defs": {
        "Edit": {
            "type": "object",
            "properties": {"all": {"type": "boolean"}, "at": {"enum": [1, 2]}, "by": {"const": "me"}},
            "additionalProperties": False,
        }
    },
}
FORCED = {"messages": user("Go"), "tools": [function("edit", SCHEMA), function("now")], "tool_choice": "required"}


@pytest.fixture(scope="module")
def speaking(tmp_path_factory):
    @cache
    def load(format):
        folder = write_model(tmp_path_factory.mktemp("format"), format, TEMPLATE, MARKERS[format])
        return Preprocessor.for_model(folder, tool_parser=format.split()[0])

    return load


def random_walk(matcher, tokenizer, rng):
    """Like a model, it writes a marker as one token, and ends soon."""
    size, markers = len(tokenizer), {*tokenizer.get_added_vocab().values()}
    mask, token_ids = xgrammar.allocate_token_bitmask(1, size), []
    while True:
        assert len(token_ids) < 3000, tokenizer.decode(token_ids)
        matcher.fill_next_token_bitmask(mask)
        words = mask[0].numpy().view("uint8")
        allowed = [*map(int, numpy.unpackbits(words, bitorder="little")[:size].nonzero()[0])]
        preferred = [each for each in allowed if each in markers]
        if tokenizer.eos_token_id in allowed and rng.random() < 0.7:
            return token_ids
        choices = [each for each in preferred if each != tokenizer.eos_token_id] or allowed
        if (token_id := rng.choice(choices)) == tokenizer.eos_token_id:
            return token_ids
        assert matcher.accept_token(token_id)
        token_ids.append(token_id)


def spells_a_marker(token_ids, tokenizer):
    """A grammar reads text, so it lets ordinary tokens spell a marker. Some parsers take that for a quotation."""
    written, markers = tokenizer.decode(token_ids), tokenizer.get_added_vocab().items()
    return any(written.count(text) > token_ids.count(id) for text, id in markers if text.startswith("<"))


@pytest.mark.parametrize("format", MARKERS)
def test_any_forced_reply_is_calls_that_keep_to_their_schema(speaking, format):
    preprocessor, rng, names = speaking(format), random.Random(0), set()
    matcher = matcher_of(preprocessor.prepare({"model": "m", **FORCED}).constraint, preprocessor.tokenizer)
    for _ in range(25):
        matcher.reset()
        token_ids = random_walk(matcher, preprocessor.tokenizer, rng)
        if format == "gemma4" and spells_a_marker(token_ids, preprocessor.tokenizer):
            continue
        _, text, calls, reason = folded(events_of([wire_of(preprocessor, FORCED | {"stream": True}, token_ids)]))
        written = preprocessor.tokenizer.decode(token_ids)
        assert (text, reason, len(calls)) == (
            "",
            "tool_calls",
            written.count("now") + written.count("Count") // (1 + (format == "minimax_m3")),
        ), written
        for name, arguments in calls:
            names.add(name)
            schema = {"edit": SCHEMA, "now": {"const": {}}}[name]
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments)), (written, arguments)
    assert names == {"edit", "now"}


HARD = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": "^x[0-9]{1,3}$"},
        "step": {"allOf": [{"type": "integer", "minimum": 1}, {"maximum": 99, "multipleOf": 7}]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2},
    },
    "required": ["id", "step"],
}


def strictly(schema, **others):
    tool = {"type": "function", "function": {"name": "edit", "parameters": schema, "strict": True}}
    return {"model": "m", **FORCED, "tools": [tool], "parallel_tool_calls": False} | others


def calls_in(preprocessor, request, written):
    *_, calls, reason = folded(events_of([wire_of(preprocessor, request | {"stream": True}, written)]))
    assert reason == "tool_calls", written
    return calls


@pytest.mark.parametrize("format", MARKERS.keys() - {"minimax_m3"})
def test_a_strict_call_that_xgrammar_cannot_enforce_keeps_to_its_schema(speaking, format):
    preprocessor, rng = speaking(format), random.Random(0)
    matcher = Matcher(preprocessor.prepare(strictly(HARD))._request.grammar)
    walks = [*filter(None, (matcher.walk(rng, longest=2000, ascii_only=True) for _ in range(15)))]
    for written in walks:
        ((_, arguments),) = calls_in(preprocessor, strictly(HARD), written)
        jsonschema.validate(json.loads(arguments), HARD)
    assert len(walks) > 3


def test_a_format_that_only_xgrammar_has_refuses_that_schema_by_name(speaking):
    with pytest.raises(GatewayError, match="`multipleOf`"):
        speaking("minimax_m3").prepare(strictly(HARD))


@pytest.mark.parametrize("beside", [[], strictly(HARD)["tools"]], ids=["xgrammar", "llguidance"])
@pytest.mark.parametrize("format", ["hermes", "qwen3_coder", "glm45", "gemma4", "kimi_k2", "deepseek_v32"])
def test_a_free_text_tools_input_keeps_to_its_grammar(speaking, format, beside):
    grammar = {
        "syntax": "lark",
        "definition": 'start: "say \\"" /[a-c\\\\]{1,3}/ "\\"" /[^\\x00-\\x7f]/? (LF start)?\n%import common.LF',
    }
    tool = {"type": "custom", "custom": {"name": "note", "format": {"type": "grammar", "grammar": grammar}}}
    request, rng = strictly(HARD, tools=[tool, *beside]), random.Random(0)
    matcher = Matcher(speaking(format).prepare(request)._request.grammar)
    walks = [each for _ in range(12) if "note" in (each := matcher.walk(rng, longest=2000, ascii_only=True) or "")]
    for written in walks:
        (call,) = json.loads(wire_of(speaking(format), request, written))["choices"][0]["message"]["tool_calls"]
        assert re.fullmatch(r'(say "[a-c\\]{1,3}"[^\x00-\x7f]?(\n|$))+', call["custom"]["input"]), written
    assert walks


def gemma_allows(speaking, schema, written):
    tool = function("f", {"type": "object", "properties": {"a": schema}, "required": ["a"]})
    constraint = speaking("gemma4").prepare({"model": "m", **FORCED, "tools": [tool]}).constraint
    return accepts(constraint, f"<|tool_call>call:f{{a:{written}}}<tool_call|>".replace("`", '<|"|>'))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, '`a "b"\n<c>, {d}`', "a"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "`abc`", "`abcd`"),
        ({"type": "string", "minLength": 2}, "`ab`", "`a`"),
        ({"type": "string", "pattern": "^a+$"}, "`aa`", "`b`"),
        ({"type": "number", "maximum": 2}, "1.5", "3"),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, "{x:1,y:2}", "{x:`1`}"),
        ({"const": [1, {"b": "c"}]}, "[1,{b:`c`}]", "[1,{}]"),
        ({}, "{x:[1,`<b>`,{y:true}],z:null}", "{x:}"),
    ],
)
def test_gemmas_syntax_keeps_to_each_keyword(speaking, schema, good, bad):
    assert (gemma_allows(speaking, schema, good), gemma_allows(speaking, schema, bad)) == (True, False)


@pytest.mark.parametrize("format", ["gemma4", "llama4_pythonic"])
@pytest.mark.parametrize(
    ("schema", "keyword"), [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"$ref": "#"}, r"\$ref")]
)
def test_what_a_syntax_cannot_enforce_is_refused_by_name(speaking, format, schema, keyword):
    tool = function("f", {"type": "object", "properties": {"a": schema}})
    tool["function"]["strict"] = True
    with pytest.raises(GatewayError, match=f"the schema of 'f' cannot be used: .*`{keyword}`"):
        speaking(format).prepare({"model": "m", **FORCED, "tools": [tool]})


@pytest.mark.parametrize(
    ("said", "text", "calls"),
    [
        ("[now(), edit(Count=1, mode=\"a('b')\n\")]", "", [("now", {}), ("edit", {"Count": 1, "mode": "a('b')\n"})]),
        ('<|python_start|>{"name": "now", "parameters": {}}<|python_end|>', "", [("now", {})]),
        ('So. {"type": "function", "name": "edit", "parameters": {"on": true}}', "So.", [("edit", {"on": True})]),
        ("See [now(and then)] and [1]", "See [now(and then)] and [1]", []),
        ('{"name": "Bob"}', '{"name": "Bob"}', []),
    ],
)
def test_llama_4_writes_calls_in_either_way(speaking, said, text, calls):
    request = FORCED | {"tool_choice": "auto", "stream": True}
    _, read, made, _ = folded(events_of([wire_of(speaking("llama4_json"), request, said)]))
    assert (read, [(name, json.loads(arguments)) for name, arguments in made]) == (text, calls)
