"""Whatever a template writes for an assistant's turn is read back as that turn, and fits every grammar."""

import json

import pytest

from gateway import GatewayError
from gateway.conformance import ANSWER, QUESTION, THOUGHT, TOOLS, AssistantTurn, case_of, cases_of, reply_to
from tests.gateway.families.models import NAMES, PARSERS, WITHOUT_TOOLS
from tests.support import protocols
from tests.support.families import function
from tests.support.grammars import accepts
from tests.support.replies import user, wire_of

pytestmark = pytest.mark.parametrize("name", NAMES)
SCHEMAS = {tool["function"]["name"]: tool["function"].get("parameters", {"type": "object"}) for tool in TOOLS}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}}


def fits(preprocessor, case, **fields):
    prepared = preprocessor.prepare(case.request | fields)
    written = case.written
    if prepared.reasons_first:  # the engine starts the grammar after the thought
        written = written.partition(preprocessor._model.format.markers.end)[2]
    if prepared.constraint.kind == "json_schema":
        written = written.strip()
    return accepts(prepared.constraint, written, preprocessor.tokenizer)


def test_its_format_is_known_and_has_every_case(model, name):
    preprocessor = model(name)
    assert preprocessor._model.warnings == []
    if name in PARSERS:
        cases = cases_of(preprocessor._model)
        assert (preprocessor.tool_parser, preprocessor.reasoning_parser) == PARSERS[name]
        assert len(cases) == (2 if name in WITHOUT_TOOLS else 12)
        assert any(case.turn.reasoning for case in cases) == bool(preprocessor.reasoning_parser)


def test_each_turn_is_read_back(model, name):
    chat_model = model(name)._model
    for case in cases_of(chat_model):
        assert reply_to(chat_model, case) == case.turn, case.name


@pytest.mark.parametrize("protocol", protocols.NAMES)
def test_each_first_turn_reaches_each_protocol(model, name, protocol):
    preprocessor = model(name)
    for case in cases_of(preprocessor._model):
        if len(case.request["messages"]) > 1:
            continue
        request = protocols.asking(protocol, QUESTION, SCHEMAS if case.has_tools else None)
        request["chat_template_kwargs"] = case.request["chat_template_kwargs"]
        whole = wire_of(preprocessor, request, case.written, protocol, sizes=[10**6])
        streamed = wire_of(preprocessor, request | {"stream": True}, case.written, protocol, sizes=[1, 3])
        seen = protocols.seen_whole(protocol, json.loads(whole))
        assert protocols.seen_streamed(protocol, streamed) == seen
        assert (seen.thought, seen.text.strip(), tuple(seen.calls), seen.is_cut_off) == (*case.turn, False), case.name


def test_every_grammar_of_calls_accepts_them(model, name):
    preprocessor = model(name)
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for case in cases_of(preprocessor._model):
        if case.has_tools:
            assert fits(preprocessor, case, tools=strict), case.name
        if case.turn.calls and not case.turn.text:
            forced = [{"tool_choice": "required"}, AS_JSON]
            if len(case.turn.calls) == 1:
                forced.append({"tool_choice": function(case.turn.calls[0][0])})
            for fields in forced:
                assert fits(preprocessor, case, **fields), (case.name, fields)
                assert reply_to(preprocessor._model, with_fields(case, fields)) == case.turn, (case.name, fields)
            assert not fits(preprocessor, case, tools=[function("other")], tool_choice="required")
        elif case.has_tools and not case.turn.calls:
            assert not fits(preprocessor, case, tool_choice="required")


def with_fields(case, fields):
    return type(case)(case.name, case.request | fields, case.written, case.turn)


@pytest.mark.parametrize("thinks", [False, True])
def test_json_output_is_enforced_and_read(model, name, thinks):
    preprocessor = model(name)
    good, bad = (
        case_of(preprocessor._model, "JSON", user(QUESTION), AssistantTurn(THOUGHT, text), thinks, has_tools=False)
        for text in ('{"city":"Oslo"}', ANSWER)
    )
    assert (fits(preprocessor, good, **AS_JSON), fits(preprocessor, bad, **AS_JSON)) == (True, False)
    assert reply_to(preprocessor._model, with_fields(good, AS_JSON)) == good.turn


def test_tools_work_or_are_refused_by_name(model, name):
    request = {"model": "m", "messages": user("Go"), "tools": [function("bare")]}
    if name in WITHOUT_TOOLS:
        with pytest.raises(GatewayError, match="cannot use tools") as raised:
            model(name).prepare(request)
        assert (raised.value.status, raised.value.param) == (400, "tools")
    elif model(name).tool_parser:
        assert "bare" in model(name).prepare(request).text


def test_logprobs_spell_each_turns_text(model, name):
    preprocessor = model(name)
    for case in cases_of(preprocessor._model):
        wire = wire_of(preprocessor, case.request | {"logprobs": True}, case.written, scored=True)
        (choice,) = json.loads(wire)["choices"]
        logprobs = (choice["logprobs"] or {"content": []})["content"]
        tokens = [bytes(logprob["bytes"]) for logprob in logprobs]
        text = case.turn.text.encode()
        assert b"".join(tokens).lstrip().startswith(text), case.name
        if tokens:
            # The last token may also begin a call, as Llama 4's ".[" does.
            assert len(b"".join(tokens[:-1]).lstrip()) < len(text), case.name
