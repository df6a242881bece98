"""The main job on real weights: `make serve` with only a `source`, and a tool loop through each maker's SDK."""

import json

import pytest
from google.genai import types

from tests.support.server import Server, connected, example_models, serve_config

QUESTION = "What is the weather in Oslo?"
DESCRIPTION = "Get the current weather in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = '{"temperature_celsius": 17, "sky": "cloudy"}'
CHAT_TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": DESCRIPTION, "parameters": CITY}}]
every_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = serve_config(args={"models": example_models("tools")})
    with connected(Server(config, tmp_path_factory.mktemp("granite"))) as server:
        yield server


def chat(sdk, stream, **request):
    request |= {"model": "chat", "tools": CHAT_TOOLS, "temperature": 0, "max_tokens": 100}
    if not stream:
        return sdk.chat.completions.create(**request).choices[0]
    with sdk.chat.completions.stream(**request) as events:
        return events.get_final_completion().choices[0]


@every_way
def test_openai_chat(sdk, stream):
    messages = [{"role": "user", "content": QUESTION}]
    first = chat(sdk, stream, messages=messages)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
    last = chat(sdk, stream, messages=messages)
    assert (last.finish_reason, "17" in last.message.content) == ("stop", True)


@pytest.mark.parametrize("name", [{}, {"maxLength": 40}], ids=["xgrammar", "llguidance"])
@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        ("Oslo has trams and ferries.", {"city": "Oslo", "transport": ["trams", "ferries"]}),
        ("Ben likes tea and jazz.", {"name": "Ben", "likes": ["tea", "jazz"]}),
    ],
)
def test_a_grammars_whitespace_spoils_no_value(sdk, name, fact, expected):
    kinds = [{"type": "string"} | name, {"type": "array", "items": {"type": "string"}}]
    schema = {"type": "object", "properties": dict(zip(expected, kinds, strict=True)), "required": list(expected)}
    turns = [("user", fact), ("assistant", f"Noted. {fact}"), ("user", "Give that as JSON.")]
    reply = sdk.chat.completions.create(
        model="chat",
        messages=[{"role": role, "content": content} for role, content in turns],
        response_format={"type": "json_schema", "json_schema": {"name": "fact", "schema": schema}},
        temperature=0,
        max_tokens=60,
    )
    subject, things = json.loads(reply.choices[0].message.content).values()
    assert [subject.split()[0], things] == list(expected.values())  # it may give the whole sentence


def test_openai_responses(sdk):
    tools = [{"type": "function", "strict": False} | CHAT_TOOLS[0]["function"]]
    request = {"model": "chat", "tools": tools, "temperature": 0, "max_output_tokens": 100}
    first = sdk.responses.create(input=QUESTION, **request)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}]
    with sdk.responses.stream(input=result, previous_response_id=first.id, **request) as events:
        assert "17" in events.get_final_response().output_text


def test_anthropic(claude):
    tools = [{"name": "get_weather", "description": DESCRIPTION, "input_schema": CITY}]
    request = {"model": "chat", "tools": tools, "max_tokens": 100, "extra_body": {"temperature": 0}}
    messages = [{"role": "user", "content": QUESTION}]
    with claude.messages.stream(messages=messages, **request) as events:
        first = events.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = claude.messages.create(messages=messages, **request)
    assert (last.stop_reason, "17" in last.content[0].text) == ("end_turn", True)


def test_gemini(gemini):
    asked = []

    def get_weather(city: str) -> dict:
        """Get the current weather in a city."""
        asked.append(city)
        return json.loads(WEATHER)

    config = types.GenerateContentConfig(tools=[get_weather], temperature=0, max_output_tokens=100)
    answer = gemini.chats.create(model="chat", config=config).send_message(QUESTION)  # the SDK runs the loop
    assert (asked, "17" in answer.text) == (["Oslo"], True)


@every_way
def test_a_required_call_is_made_for_both_cities(sdk, stream):
    messages = [{"role": "user", "content": "What is the weather in Oslo and in Lima?"}]
    calls = chat(sdk, stream, messages=messages, tool_choice="required").message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]


def test_with_tool_choice_none_it_answers_in_words(sdk):
    choice = chat(sdk, False, messages=[{"role": "user", "content": QUESTION}], tool_choice="none")
    assert choice.message.tool_calls is None
    assert "get_weather" not in choice.message.content
