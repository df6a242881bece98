"""Text on both sides of a call: its separator, its stop strings and its logprobs. `@` stands for a call."""

import json

import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gateway import EngineChunk, Postprocessor, Preprocessor, TokenScore
from gateway.captures.chat_form import assistant_message
from gateway.events import CALL_SEPARATOR, CallStart, Text
from gateway.protocols.common.parts import WholeChoice
from tests.support.families import SMOL, family, new_tokenizer, output, template
from tests.support.protocols import NAMES, Seen, asking, next_turn, seen_by_client, seen_streamed, seen_whole
from tests.support.relaying import across, repaired
from tests.support.replies import choices_of, events_of, folded, wire_of
from tests.support.upstream_replies import call_piece, chunk, reply, stream_of

TOOLS = {"read": {"type": "object", "properties": {"path": {"type": "string"}}}}
CALL = ("read", {"path": "mid"})
JOINING = ("chat", "gemini")

words = st.sampled_from(["mid", " read", " a < b", " 한글 🦙", ' "q"', "\n\nline", " {x}", " <<", " <tool"])
texts = st.just("") | st.lists(words, max_size=3).map(lambda chosen: "So" + "".join(chosen) + ".")
paddings = st.sampled_from(["", " ", "\n", "\n\n", " \n  "])
leading_paddings = st.sampled_from(["", " ", "\n", "\n\n", " \n  \n"])
padded_texts = st.lists(st.tuples(leading_paddings, texts, paddings), min_size=2, max_size=4)
indents = st.sampled_from(["", "  ", "    ", "\t"])
cuts = st.lists(st.integers(1, 9), min_size=1, max_size=4)


def written(said, thought="Hm", tools="hermes"):
    return output(tools, "qwen3", thought) + said.replace("@", output(tools, None, calls=[CALL]))


def wire(protocol, said, fields=None, preprocessor=None, **options):
    request = asking(protocol, "Go", TOOLS) | (fields or {})
    return wire_of(preprocessor or family("hermes", "qwen3"), request, said, protocol, **options)


def texts_in(protocol, body):
    if protocol == "anthropic":
        return [block["text"] for block in body["content"] if block["type"] == "text"]
    return [item["content"][0]["text"] for item in body["output"] if item["type"] == "message"]


def spelt(logprobs):
    return b"".join(bytes(logprob["bytes"]) for logprob in logprobs).decode()


@pytest.fixture(scope="module")
def spelling_markers():
    """This model has no token for any marker."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    return Preprocessor(tokenizer, template("hermes", "qwen3"), tool_parser="hermes", reasoning_parser="qwen3")


@pytest.mark.parametrize("protocol", JOINING)
@pytest.mark.parametrize(
    ("said", "text"),
    [
        ("Hi.@Done.", "Hi.\n\nDone."),
        ("Hi. @\n\n# Title", "Hi.\n\n# Title"),
        ("Hi\n@\n@\nok", "Hi\n\nok"),
        ("Hi.\n\n@\nmid\n@\nend", "Hi.\n\nmid\n\nend"),
        ("\n@\nok", "ok"),
        ("Code:@ \n    x = 1\n    y = 2", "Code:\n\n    x = 1\n    y = 2"),
        ("Hi\n@\n", "Hi"),
        ("\n    x = 1@", "    x = 1"),
    ],
)
def test_one_text_has_a_blank_line_where_a_call_was(protocol, said, text):
    expected = Seen("Hm", text, [CALL] * said.count("@"))
    assert seen_whole(protocol, json.loads(wire(protocol, written(said)))) == expected
    assert seen_streamed(protocol, wire(protocol, written(said), {"stream": True})) == expected


@pytest.mark.parametrize("protocol", NAMES)
@pytest.mark.parametrize("has_marker_tokens", [True, False])
@settings(max_examples=20)
@given(thought=texts, padding=st.sampled_from(["", "\n", "\n\n", " \n  \n"]), indent=indents, sizes=cuts)
def test_an_answer_keeps_its_indent_after_a_thought(
    spelling_markers, has_marker_tokens, protocol, thought, padding, indent, sizes
):
    preprocessor = family("hermes", "qwen3") if has_marker_tokens else spelling_markers
    answer = f"{indent}x = 1\n{indent}y = 2"
    said = f"<think>{thought}</think>{padding}{answer}"
    expected = Seen(thought, answer, [])
    assert seen_whole(protocol, json.loads(wire(protocol, said, preprocessor=preprocessor))) == expected
    assert seen_streamed(protocol, wire(protocol, said, {"stream": True}, preprocessor, sizes=sizes)) == expected


@pytest.mark.parametrize("padding", ["  ", "\n\n  ", " \n  "])
def test_an_answer_with_a_format_has_no_indent(padding):
    request = {"messages": [{"role": "user", "content": "Go"}], "structured_outputs": {"choice": ["yes", "no"]}}
    body = json.loads(wire_of(family("hermes", "qwen3"), request, f"<think>Hm</think>{padding}yes", "chat"))
    assert seen_whole("chat", body) == Seen("Hm", "yes", [])


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"choice": [" yes", "no"]}, " yes"),
        ({"regex": " +x"}, "  x"),
        ({"regex": "a?\nx"}, "\nx"),
        ({"grammar": 'root ::= " yes"'}, " yes"),
        ({"structural_tag": '{"type": "structural_tag", "format": {"type": "const_string", "value": " a"}}'}, " a"),
    ],
)
def test_whitespace_that_a_format_asks_for_stays_after_a_thought(constraint, answer):
    preprocessor = family("hermes", "qwen3")
    request = {"messages": [{"role": "user", "content": "Go"}], "structured_outputs": constraint}
    body = json.loads(wire_of(preprocessor, request, f"<think>Hm</think>{answer}", "chat"))
    assert seen_whole("chat", body) == Seen("Hm", answer, [])

    tag = preprocessor.prepare({"model": "m", **request}).constraint.value
    grammar = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_structural_tag(tag)
    assert xgrammar.GrammarMatcher(grammar).accept_string(f"<think>Hm</think>{answer}")
    assert not xgrammar.GrammarMatcher(grammar).accept_string(f"<think>Hm</think>\n\n{answer}")


@pytest.mark.parametrize("tools", ["hermes", "llama3_json", "qwen3_coder"])
def test_a_line_keeps_its_indent_after_a_call(tools):
    said = f"Hi\n{output(tools, None, calls=[CALL])}\n    x\n    y"
    body = json.loads(wire("chat", said, preprocessor=family(tools, None)))
    assert seen_whole("chat", body) == Seen("", "Hi\n\n    x\n    y", [CALL])


@settings(max_examples=30)
@given(runs=padded_texts, sizes=cuts)
def test_a_call_that_is_left_out_still_keeps_texts_apart(runs, sizes):
    said = written("@".join(map("".join, runs)))
    expected = Seen("Hm", "\n\n".join(text for _, text, _ in runs if text), [CALL])
    fields = {"parallel_tool_calls": False}
    assert seen_whole("chat", json.loads(wire("chat", said, fields))) == expected
    assert seen_streamed("chat", wire("chat", said, fields | {"stream": True}, sizes=sizes)) == expected


@pytest.mark.parametrize("protocol", NAMES)
@pytest.mark.parametrize("tools", ["hermes", "qwen3_coder"])
@settings(max_examples=30)
@given(runs=padded_texts, sizes=cuts)
def test_any_padding_and_grouping_give_the_same_texts(protocol, tools, runs, sizes):
    said = written("@".join(map("".join, runs)), tools=tools)
    kept = [text for _, text, _ in runs if text]
    preprocessor = family(tools, "qwen3")
    body = json.loads(wire(protocol, said, preprocessor=preprocessor))
    streamed = wire(protocol, said, {"stream": True}, preprocessor, sizes=sizes)

    assert seen_streamed(protocol, streamed) == seen_whole(protocol, body)
    if protocol in JOINING:
        assert seen_whole(protocol, body).text == "\n\n".join(kept)
    else:
        assert texts_in(protocol, body) == kept


@pytest.mark.parametrize("protocol", NAMES)
def test_the_next_prompt_keeps_the_texts_apart(protocol):
    body = json.loads(wire(protocol, written("Hi.@Done.")))
    request = next_turn(protocol, asking(protocol, "Go", TOOLS), body)
    prompt = family("hermes", "qwen3").prepare({"model": "m", **request}, protocol).text
    assert "Hi.\nDone." in prompt.replace("\n\n", "\n")


def test_a_capture_keeps_the_texts_apart():
    choice = WholeChoice()
    for event in [Text(0, "Hi."), CallStart(0, 0, "id", "read"), Text(0, "Done.", separator=CALL_SEPARATOR)]:
        choice.add(event)
    assert assistant_message(choice)["content"] == "Hi.\n\nDone."


@pytest.mark.parametrize(
    ("said", "stop", "text", "calls", "reason"),
    [
        ("Hi.\n\n@\nmid\n@", "\n\n", "Hi.\n\nmid", 2, "tool_calls"),
        ("Hi.\n\n@\n\nmid\n\n@\n\nend", "\n", "Hi.\n\nmid\n\nend", 2, "tool_calls"),
        ("Hi@ok", "Hiok", "Hi\n\nok", 1, "tool_calls"),
        ("Hi@ok", "Hi\n\nok", "Hi\n\nok", 1, "tool_calls"),
        ("Hi@A STOP b@", "STOP", "Hi\n\nA ", 1, "stop"),
        ("Hi@STOP", "STOP", "Hi", 1, "stop"),
        ("Hi\n@\nObservation: none", "\nObservation:", "Hi", 1, "stop"),
        ("Hi\n@\nObserve", "\nObservation:", "Hi\n\nObserve", 1, "tool_calls"),
        ("@\nMy Observation: none", "\nObservation:", "My Observation: none", 1, "tool_calls"),
    ],
)
def test_padding_can_begin_a_stop_string_but_not_be_one(said, stop, text, calls, reason):
    events = events_of([wire("chat", written(said), {"stream": True, "stop": stop})])
    _, seen_text, seen_calls, seen_reason = folded(events)
    assert seen_text == text
    assert len(seen_calls) == calls
    assert seen_reason == reason


@pytest.mark.parametrize("has_marker_tokens", [True, False])
@settings(max_examples=60)
@given(thought=texts, runs=padded_texts, sizes=cuts, stop=st.sampled_from([None, ". Never"]))
def test_logprobs_spell_only_the_texts(spelling_markers, has_marker_tokens, thought, runs, sizes, stop):
    preprocessor = family("hermes", "qwen3") if has_marker_tokens else spelling_markers
    # Line breaks keep a token from having both text and a part of a marker.
    said = written("\n@\n".join(text for _, text, _ in runs), thought)
    kept = [text for _, text, _ in runs if text]

    fields = {"logprobs": True, "stop": stop}
    (choice,) = json.loads(wire("chat", said, fields, preprocessor, scored=True))["choices"]
    whole = (choice["logprobs"] or {"content": []})["content"]
    assert spelt(whole) == "".join(kept)

    events = events_of([wire("chat", said, fields | {"stream": True}, preprocessor, scored=True, sizes=sizes)])
    scored = [choice["logprobs"]["content"] for choice in choices_of(events) if choice["logprobs"]]
    assert [logprob for logprobs in scored for logprob in logprobs] == whole

    body = json.loads(wire("responses", said, {"top_logprobs": 1}, preprocessor, scored=True))
    messages = [item["content"][0] for item in body["output"] if item["type"] == "message"]
    assert [spelt(message["logprobs"]) for message in messages] == kept


def test_a_text_has_its_own_logprobs_where_a_thought_and_a_call_have_its_words():
    preprocessor = family("hermes", "qwen3")
    tokenizer = preprocessor.tokenizer
    token_ids = tokenizer.encode(written("mid\n@\nmid\n@\nmid", thought="mid"))
    scores = [TokenScore(-float(place)) for place in range(len(token_ids) + 1)]
    request = preprocessor.prepare({"model": "m", "logprobs": True, **asking("chat", "Go", TOOLS)})
    chunks = [EngineChunk([*token_ids, tokenizer.eos_token_id], finish_reason="stop", logprobs=scores)]
    sent, _ = Postprocessor(request, tokenizer).push_many(chunks)

    places = [place for place, token_id in enumerate(token_ids) if tokenizer.decode([token_id]) == "mid"]
    logprobs = json.loads(b"".join(sent))["choices"][0]["logprobs"]["content"]
    assert [-logprob["logprob"] for logprob in logprobs] == places[1::2]


@pytest.mark.parametrize(
    ("said", "stop", "tokens"),
    [
        ("Hi@<table> it is", None, "Hi<table> it is"),
        ("Hi@one<|im_start|> two", None, "Hione two"),
        ("Hi@one two three", " two", "Hione"),
    ],
)
def test_logprobs_after_a_call_have_added_tokens_but_no_hidden_token_or_stop_string(said, stop, tokens):
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["<table>"])
    preprocessor = Preprocessor(tokenizer, template("hermes", "qwen3"), tool_parser="hermes", reasoning_parser="qwen3")
    body = json.loads(wire("chat", written(said), {"logprobs": True, "stop": stop}, preprocessor, scored=True))
    assert spelt(body["choices"][0]["logprobs"]["content"]) == tokens


def upstream_stream(upstream, before, after):
    """Return an upstream's stream with a call between two texts."""
    if upstream == "chat":
        call = call_piece(0, json.dumps(CALL[1]), "call_0", CALL[0])
        events = [chunk({"content": before}), call, chunk({"content": after}), chunk(reason="tool_calls")]
        return stream_of(upstream, events)

    events, _ = reply(upstream, thought="", text=before, calls=[CALL])
    later, _ = reply(upstream, thought="", text=after, calls=[])
    if upstream == "gemini":
        events[-1:-1] = later[:-1]
    else:
        events[-2:-2] = [event | {"index": 2} for event in later if "index" in event]
    return stream_of(upstream, events)


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("client", "upstream", "before", "after", "text"),
    [
        ("chat", "anthropic", "Hi.", "Done.", "Hi.\n\nDone."),
        ("chat", "gemini", "Hi.", "Done.", "Hi.\n\nDone."),
        ("gemini", "anthropic", "Hi.", "Done.", "Hi.\n\nDone."),
        ("chat", "anthropic", "Hi.\n", "Done.", "Hi.\nDone."),
        ("chat", "anthropic", "Hi.", "\nDone.", "Hi.\nDone."),
        ("chat", "anthropic", "", "Done.", "Done."),
        ("responses", "anthropic", "Hi.", "Done.", "Hi.Done."),
        ("gemini", "chat", "Let me ch", "eck.", "Let me check."),
    ],
)
def test_a_translation_keeps_apart_only_texts_that_the_upstream_did(streams, client, upstream, before, after, text):
    request = asking(client, "Go", TOOLS) | {"stream": streams}
    sent, error = across(client, upstream, request, upstream_stream(upstream, before, after))
    assert error is None
    if streams:
        assert seen_by_client(client, sent) == Seen("", text, [CALL])
    else:
        assert seen_whole(client, json.loads(sent)) == Seen("", text, [CALL])


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "gemini"])
def test_a_relay_within_one_protocol_adds_no_separator(protocol):
    sent = repaired(protocol, upstream_stream(protocol, "Hi.", "Done."))
    assert seen_by_client(protocol, sent).text == "Hi.Done."
