"""Calls and reasoning in each family's format."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import GatewayError, Preprocessor
from gateway.formats.families import choose_format, jinja_template
from gateway.formats.reading.reader import CallReader
from gateway.formats.reading.types import Types
from tests.support.families import (
    FORECAST,
    REASONING_FORMATS,
    TOOL_FORMATS,
    family,
    function,
    marked_tokenizer,
    new_tokenizer,
    output,
    template,
)
from tests.support.replies import choices_of, events_of, folded, user, wire_of

EDIT = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "n": {"$ref": "#/$defs/N"}, "a": {"anyOf": [{"$ref": "#/$defs/A"}]}},
    "$defs": {"N": {"type": "integer"}, "A": {"type": "object"}},
}
TOOLS = [function("edit", EDIT), function("now")]
REQUEST = {"messages": user("Go"), "tools": TOOLS}
every_format = pytest.mark.parametrize("tools", TOOL_FORMATS)
every_reasoning = pytest.mark.parametrize("reasoning", REASONING_FORMATS)

words = st.lists(st.sampled_from(["tea", " a < b", " 한글 🦙", ' "q"', "\nline", " {x}", " \\n", " 7"]), max_size=4)
prose = words.map(lambda each: "So" + "".join(each))
long_prose = st.tuples(prose, st.integers(1, 40)).map(lambda pair: " ".join([pair[0]] * pair[1]))
values = {
    "text": prose | long_prose,
    "n": st.integers(-99, 999),
    "a": st.sampled_from([{}, {"b": []}, {"b": [1, "x"]}]),
}
calls = st.lists(
    st.tuples(st.just("edit"), st.fixed_dictionaries({}, optional=values)) | st.just(("now", {})), max_size=3
)
cuts = st.lists(st.integers(1, 9), min_size=1, max_size=5)


def reply(preprocessor, said, sizes=(1,), reason="stop", **fields):
    """Checks that the unstreamed reply is the streamed one."""
    request = REQUEST | fields
    result = folded(events_of([wire_of(preprocessor, request | {"stream": True}, said, sizes=sizes, reason=reason)]))
    (choice,) = json.loads(wire_of(preprocessor, request, said, sizes=[10**6], reason=reason))["choices"]
    message = choice["message"]
    made = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    assert (message.get("reasoning", ""), message["content"] or "", made, choice["finish_reason"]) == result
    return result


def decoded(result):
    thought, text, made, reason = result
    return thought, text, [(name, json.loads(arguments)) for name, arguments in made], reason


@every_format
@every_reasoning
@settings(max_examples=40)
@given(thought=prose, text=st.just("") | prose, made=calls, sizes=cuts)
def test_any_grouping_gives_what_the_model_wrote_through_a_second_turn(tools, reasoning, thought, text, made, sizes):
    preprocessor, thought = family(tools, reasoning), thought * bool(reasoning)
    text = "" if made and tools == "llama3_json" else text  # that format has no text beside calls
    said = output(tools, reasoning, thought, text, made)
    expected = (thought, text, made, "tool_calls" if made else "stop")
    assert decoded(reply(preprocessor, said, sizes)) == expected

    answer = json.loads(wire_of(preprocessor, REQUEST, said))["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in answer.get("tool_calls", ())]
    history = [*user("Go"), answer, *(results or user("And? </think>"))]
    first, second = (
        preprocessor.prepare({"model": "m", **REQUEST, "messages": each}) for each in (user("Go"), history)
    )
    assert second.text.startswith(first.text + said + "<|im_end|>")
    assert decoded(reply(preprocessor, said, sizes, messages=history)) == expected


@every_format
@pytest.mark.parametrize("arguments", [{"n": 7}, {"a": {"b": []}}, {}])
@pytest.mark.parametrize("size", [1, 3, 999])
def test_argument_deltas_join_to_the_whole_object(tools, arguments, size):
    said = output(tools, None, calls=[("edit", arguments)])
    assert decoded(reply(family(tools), said, [size])) == ("", "", [("edit", arguments)], "tool_calls")


@every_format
def test_a_cut_at_any_token_is_length_and_leaks_no_marker(tools):
    arguments = {"text": "green tea for two", "n": 7}
    token_ids = marked_tokenizer().encode(output(tools, "qwen3", "Hm", calls=[("edit", arguments)]))
    whole = reply(family(tools, "qwen3"), token_ids)[2][0][1]
    for length in range(1, len(token_ids)):
        thought, text, made, reason = reply(family(tools, "qwen3"), token_ids[:length], reason="length")
        assert ("Hm".startswith(thought), text, reason) == (True, "", "length")
        assert all(name == "edit" and whole.startswith(so_far) for name, so_far in made)


@every_format
@pytest.mark.parametrize("reasoning", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize("stop", ["never", "</think>x", "</tool_call>\n\n", "tea"])
def test_stop_strings_leave_reasoning_and_calls_alone(tools, reasoning, stop):
    for made in ([], [("edit", {"text": "tea"})]):
        said = output(tools, reasoning, "tea", calls=made).rstrip()
        assert reply(family(tools, reasoning), said, stop=stop) == reply(family(tools, reasoning), said)


def test_a_stop_string_ends_the_text_of_a_parsed_reply():
    said = output("hermes", "qwen3", "green tea?", "I like green tea a lot", [("now", {})])
    assert reply(family("hermes", "qwen3"), said, stop="green tea") == ("green tea?", "I like ", [], "stop")
    assert reply(family("hermes", "qwen3"), said, stop="lots")[1:3] == ("I like green tea a lot", [("now", "{}")])


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
@pytest.mark.parametrize("opening", ["qwen3", None])
@pytest.mark.parametrize("switch", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_with_thinking_off_the_answer_is_the_content(parser, opening, switch):
    preprocessor = Preprocessor(marked_tokenizer(), template("hermes", opening), reasoning_parser=parser)
    assert reply(preprocessor, "Paris", tools=[], **switch) == ("", "Paris", [], "stop")


def test_an_earlier_end_of_reasoning_does_not_end_this_turns():
    preprocessor = Preprocessor(marked_tokenizer(), template("hermes", "qwen3"), reasoning_parser="deepseek_r1")
    history = [*user("a"), {"role": "assistant", "content": "b", "reasoning": "c"}, *user("</think>")]
    assert reply(preprocessor, "<think>Hm</think>Yes", tools=[], messages=history) == ("Hm", "Yes", [], "stop")


def test_a_prefill_goes_on_as_text():
    history = [*user("a"), {"role": "assistant", "content": "It is"}]
    for reasoning in REASONING_FORMATS:
        result = reply(family("hermes", reasoning), " Paris", messages=history, continue_final_message=True)
        assert result == ("", " Paris", [], "stop")


@every_format
@pytest.mark.parametrize("said", ['{"name": "Bob", "age": 3}', "a <", "{ not json", " spaced\n", "<tool"])
def test_text_that_only_looks_like_a_call_stays_text(tools, said):
    assert reply(family(tools), said) == ("", said, [], "stop")


def test_llamas_call_marker_is_no_text():
    said = "<|python_tag|>" + output("llama3_json", None, calls=[("edit", {"n": 1})])
    assert decoded(reply(family("llama3_json"), said)) == ("", "", [("edit", {"n": 1})], "tool_calls")
    assert reply(family("llama3_json"), "See <|python_tag|>this") == ("", "See this", [], "stop")


@pytest.mark.parametrize("tools", ["hermes", "qwen3_coder", "llama3_json"])
def test_a_call_to_an_unknown_tool_reaches_the_client(tools):
    made = [("now", {}), ("other", {"text": "a"}), ("edit", {"n": 1})]
    assert decoded(reply(family(tools), output(tools, None, calls=made))) == ("", "", made, "tool_calls")


@every_format
def test_without_parallel_calls_only_the_first_is_given(tools):
    said = output(tools, None, calls=[("edit", {"n": 1}), ("now", {})])
    assert decoded(reply(family(tools), said, parallel_tool_calls=False))[2] == [("edit", {"n": 1})]


def test_with_tool_choice_none_nothing_is_a_call():
    said = output("hermes", None, calls=[("now", {})])
    assert reply(family(), said, tool_choice="none") == ("", said, [], "stop")


def test_reasoning_tokens_and_logprobs_follow_the_split():
    said = output("hermes", "qwen3", "one two three", "Yes")
    body = json.loads(wire_of(family("hermes", "qwen3"), REQUEST | {"logprobs": True}, said, scored=True))
    assert body["usage"]["completion_tokens_details"]["reasoning_tokens"] == 6
    assert "".join(each["token"] for each in body["choices"][0]["logprobs"]["content"]) == "Yes"


def test_added_tokens_that_are_text_have_logprobs():
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["<table>", "\n\n\n"])
    preprocessor = Preprocessor(tokenizer, template("hermes", None), tool_parser="hermes")
    said = "Here\n\n\n<table> it is"
    body = json.loads(wire_of(preprocessor, REQUEST | {"logprobs": True}, said, scored=True))
    assert "".join(each["token"] for each in body["choices"][0]["logprobs"]["content"]) == said


@every_format
def test_a_long_argument_streams_and_the_parser_rescans_in_proportion(tools, monkeypatch):
    """A parser's work for one feed grows with all that it has seen. `make bench` times it."""
    feed, seen = CallReader.feed, []

    def counted(self, text, token_ids, is_last=False):
        seen.append((seen[-1] if seen else 0) + len(token_ids))
        return feed(self, text, token_ids, is_last)

    monkeypatch.setattr(CallReader, "feed", counted)
    rescans = []
    for length in (500, 5000):
        seen.clear()
        arguments = {"text": "tea" + " tea" * length}
        events = events_of(
            [wire_of(family(tools), REQUEST | {"stream": True}, output(tools, None, calls=[("edit", arguments)]))]
        )
        assert decoded(folded(events))[2] == [("edit", arguments)]
        assert len(choices_of(events)) > 50
        rescans.append(sum(seen) / length)
    assert rescans[1] < 1.5 * rescans[0]


@every_format
@every_reasoning
@settings(max_examples=40)
@given(
    pieces=st.lists(st.sampled_from(range(14)), min_size=1, max_size=14),
    sizes=cuts,
    reason=st.sampled_from(["stop", "length"]),
)
def test_any_jumble_of_markup_gives_one_reply_for_every_grouping(tools, reasoning, pieces, sizes, reason):
    markup = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=edit>", "<parameter=n>", "</function>"]
    markup += ['{"name": "edit"', ', "arguments": {', ', "parameters": {', "}", "\n", "edit", "<arg_key>"]
    said = "".join(markup[each] for each in pieces)
    preprocessor = family(tools, reasoning)
    whole = json.loads(wire_of(preprocessor, REQUEST, said, reason=reason))
    if "error" in whole:
        last = events_of([wire_of(preprocessor, REQUEST | {"stream": True}, said, sizes=sizes, reason=reason)])[-2:]
        assert whole["error"]["code"] == "malformed_tool_call"
        assert whole in last
        return
    _, _, made, ending = reply(preprocessor, said, sizes, reason)
    assert ending == ("tool_calls" if made and reason == "stop" else reason)
    if ending == "tool_calls":
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in made)


def test_a_free_text_tool_streams_its_text():
    text = 'one "two" 🦙\n' * 30
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    said = f"<tool_call>{json.dumps({'name': 'patch', 'arguments': {'input': text}})}</tool_call>"
    events = events_of([wire_of(family(), REQUEST | {"tools": tools, "stream": True}, said)])
    pieces = [call["custom"]["input"] for each in choices_of(events) for call in each["delta"].get("tool_calls", ())]
    assert ("".join(pieces), len(pieces) > 30) == (text, True)
    message = json.loads(wire_of(family(), REQUEST | {"tools": tools}, said))["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": text}
    history = family().prepare({"model": "m", "messages": [*user("Go"), message], "tools": tools}).text
    assert json.dumps({"input": text}, ensure_ascii=False) in history


def accepts(made, text):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string

    return _is_grammar_accept_string(xgrammar.Grammar.from_structural_tag(made.value), text)


@pytest.mark.parametrize("tools", ["hermes", "qwen3_coder", "llama3_json"])
def test_each_tool_choice_has_its_grammar(tools):
    good = output(tools, None, calls=[("forecast", {"city": "Oslo", "days": 2, "style": {"metric": True}})])
    bad, other = (output(tools, None, calls=[call]) for call in [("forecast", {"city": "Rome"}), ("now", {})])

    other = other.replace("<function=now>\n", "<function=now>\n\n")  # xgrammar's spelling of no parameters

    def allowed(strict=False, **fields):
        offered = [function("forecast", FORECAST, strict=strict), function("now")]
        made = family(tools).prepare({"model": "m", "messages": user("Go"), "tools": offered, **fields}).constraint
        texts = {"good": good, "bad": bad, "other": other, "text": "Hello", "json": "{}"}
        return made and {name for name, text in texts.items() if accepts(made, text)}

    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [function("now")]}}
    assert allowed() is allowed(True, tool_choice="none") is None
    assert allowed(tool_choice="required") == {"good", "other"}
    assert allowed(tool_choice=function("forecast")) == {"good"}
    assert allowed(strict=True) == {"good", "other", "text", "json"}
    assert allowed(tool_choice=only_now) == {"other", "text", "json"}
    assert allowed(response_format={"type": "json_object"}) >= {"good", "other", "json"}
    assert "text" not in allowed(response_format={"type": "json_object"})


@pytest.mark.parametrize("tools", ["qwen3_coder", "glm45"])
@pytest.mark.parametrize(("written", "read"), [("\t Lima ", "Lima"), (" Rome ", " Rome "), ("a" * 999,) * 2])
def test_padding_that_an_xml_grammar_allows_is_taken_off_a_fixed_word(tools, written, read):
    said = output(tools, None, calls=[("f", {"city": written, "days": 2})])
    assert decoded(reply(family(tools), said, tools=[function("f", FORECAST)]))[2] == [("f", {"city": read, "days": 2})]


@pytest.mark.parametrize("tools", ["hermes", "qwen3_coder", "glm45"])
def test_a_forced_call_is_read_when_its_marker_is_spelt_out(tools):
    rest = output(tools, None, calls=[("edit", {"n": 1})]).removeprefix("<")
    spelt = marked_tokenizer().encode("<") + marked_tokenizer().encode(rest)
    assert decoded(reply(family(tools), spelt, tool_choice="required")) == ("", "", [("edit", {"n": 1})], "tool_calls")


def test_a_forced_call_that_never_comes_is_a_failure():
    body = json.loads(wire_of(family("hermes", "qwen3"), REQUEST | {"tool_choice": "required"}, "<think>Hm"))
    assert "without making the required tool call" in body["error"]["message"]


def test_a_forced_call_cannot_be_padded():
    made = family().prepare({"model": "m", **REQUEST, "tool_choice": function("edit")}).constraint
    assert [
        accepts(made, f'<tool_call>{{"name": "edit", "arguments": {{{" " * n}"n": 1}}}}</tool_call>') for n in (9, 49)
    ] == [True, False]


BAD_SCHEMA = {"type": "object", "properties": {"x": 5}}


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": BAD_SCHEMA}}},
            "response_format",
            "schema",
        ),
        ({"structured_outputs": {"json": {"not": {}}}}, "structured_outputs", "nothing matches"),
        ({"structured_outputs": {"grammar": "root ::= root"}}, "structured_outputs", "nothing matches"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "regex"),
        (
            {"tools": [*TOOLS, function("f", BAD_SCHEMA, strict=True)], "tool_choice": "required"},
            "tools",
            "schema of 'f'",
        ),
        ({"tools": [function("f", {"$ref": "#/$defs/no"}, strict=True)]}, "tools", "schema of 'f'"),
        ({"tools": [function('a"b')]}, "tools", "a name"),
        ({"tools": TOOLS * 2}, "tools", "two tools are named 'edit'"),
        ({"tool_choice": function("other")}, "tool_choice", "'other'"),
        ({"tool_choice": "required", "tools": [{"type": "web_search"}]}, "tool_choice", "no tool"),
        ({"tool_choice": "required", "ignore_eos": True}, "ignore_eos", "forced call"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(fields, param, says):
    with pytest.raises(GatewayError, match=says) as raised:
        family().prepare({"model": "m", **REQUEST, **fields})
    assert (raised.value.status, raised.value.param) == (400, param)


def test_a_format_without_a_grammar_of_its_own_is_forced_through_json():
    pythonic = Preprocessor(marked_tokenizer(), template("hermes", None), tool_parser="pythonic")
    assert decoded(reply(pythonic, "[edit(n=1), now()]"))[2] == [("edit", {"n": 1}), ("now", {})]
    named = {"tool_choice": function("edit")}
    schema = json.loads(pythonic.prepare({"model": "m", **REQUEST, **named}).constraint.value)
    assert (schema["type"], [*schema["properties"]]) == ("object", [*EDIT["properties"]])
    assert decoded(reply(pythonic, '{"n":1}', **named))[2] == [("edit", {"n": 1})]
    required = '[{"name":"edit","parameters":{"n":1}},{"name":"now","parameters":{}}]'
    assert decoded(reply(pythonic, required, tool_choice="required"))[2] == [("edit", {"n": 1}), ("now", {})]
    with pytest.raises(GatewayError, match="'strict' tools"):
        pythonic.prepare({"model": "m", **REQUEST, "tools": [function("now", strict=True)]})


def test_a_model_that_cannot_use_tools_names_what_its_config_lacks(smol):
    with pytest.raises(GatewayError, match=r"needs a `chat_template` that shows tools to the model\.$"):
        Preprocessor(smol, tool_parser="hermes").prepare({"model": "m", **REQUEST})
    with pytest.raises(GatewayError, match=r"needs a `tool_parser` that reads its calls\.$"):
        Preprocessor(smol, template("hermes", None)).prepare({"model": "m", **REQUEST, "tool_choice": "required"})


def parsers_for(tokenizer, source):
    format = choose_format(tokenizer, jinja_template(tokenizer, source), None, None)
    return format.tool_parser, format.reasoning_parser


@every_format
@every_reasoning
def test_parsers_are_picked_from_the_template(tools, reasoning):
    expected = "glm45" if tools == "glm45" and reasoning else reasoning
    assert parsers_for(marked_tokenizer(), template(tools, reasoning)) == (tools, expected)


def test_a_template_that_only_mentions_reasoning_gets_no_parser(smol):
    assert parsers_for(marked_tokenizer(), template("hermes", None) + "{# <think></think> #}") == ("hermes", None)
    assert parsers_for(smol, None) == (None, None)


schemas = st.recursive(
    st.sampled_from([{"$ref": "#"}, {"$ref": "#/properties/a"}, {"type": "string"}, {"enum": [1]}, 5, None]),
    lambda inner: st.dictionaries(
        st.sampled_from(["properties", "a", "anyOf", "type"]), inner | st.lists(inner, max_size=3)
    ),
    max_leaves=10,
)


@given(schema=schemas.filter(lambda each: isinstance(each, dict)))
def test_any_schema_allows_some_type_at_every_place(schema):
    types = Types.of(schema)
    for place in (types, types.member("a"), types.member("a").item(0).member("b")):
        assert place.kinds
        assert place.kinds <= {"string", "number", "integer", "boolean", "null", "array", "object"}
