"""What is remembered of a conversation changes nothing in its next turn, and spares reading it again."""

import copy
import gc
import json
import random
import tracemalloc
from unittest.mock import patch

import pytest
from jinja2.runtime import LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

from gateway import GatewayError, Preprocessor
from gateway.conversation import Image, Message, ToolCall
from gateway.memo import Memo, age_memos
from gateway.preprocess import known_inputs
from gateway.preprocess.jinja_lookups import shorten_lookups
from gateway.protocols import operations, read_conversation, read_next_turn
from gateway.protocols.common import known_parts
from gateway.protocols.openai import messages as chat_messages
from gateway.protocols.openai.protocol import CHAT
from tests.support.families import family, marked_tokenizer, template
from tests.support.outside import TEMPLATE_FILES

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
TEXTS = ["a", "b ", "", "<|im_end|>", "<think>x</think>y", "é\n", "<tool_"]
# Python takes these for equal, and a prompt does not.
ARGUMENTS = [{"a": 1}, {"a": 1.0}, {"a": True}, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
ODDITIES = [{"colour": "red"}, {"parts": [{"text": "a"}]}, {"images": [PIXEL]}, {"content": 7}, {"name": "ada"}]


def chat_step(text, arguments):
    call = {"id": "c", "type": "function", "function": {"name": "t0", "arguments": json.dumps(arguments)}}
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    return [
        [{"role": "user", "content": text}],
        [{"role": "assistant", "content": text, "reasoning": "hm"}],
        [
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": text},
        ],
        [{"role": "user", "content": [image, {"type": "text", "text": text, "odd": 1}]}],
    ]


def anthropic_step(text, arguments):
    call = {"type": "tool_use", "id": "c", "name": "t0", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "c", "content": text}
    return [
        [{"role": "user", "content": text}],
        [{"role": "assistant", "content": [{"type": "text", "text": text, "odd": 1}]}],
        [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}],
        [{"role": "user", "content": [{"type": "tool_removal", "tool": {"name": "t1"}}]}],
        [{"role": "assistant", "content": [{"type": "compaction", "content": text}]}],
    ]


def responses_step(text, arguments):
    call = {"type": "function_call", "call_id": "c", "name": "t0", "arguments": json.dumps(arguments)}
    return [
        [{"role": "user", "content": text}],
        [{"type": "reasoning", "summary": [], "encrypted_content": "x"}, {"role": "assistant", "content": text}],
        [call, {"type": "function_call_output", "call_id": "c", "output": text}],
        [{"type": "configuration_update", "reasoning": {"effort": "low"}}],
        [{"type": "reasoning_deadline"}],
    ]


def gemini_step(text, arguments):
    call = {"functionCall": {"name": "t0", "args": arguments}}
    result = {"functionResponse": {"name": "t0", "response": {"output": text}}}
    return [
        [{"role": "user", "parts": [{"text": text, "odd": 1}]}],
        [{"role": "model", "parts": [{"text": text}]}],
        [{"role": "model", "parts": [call]}, {"role": "user", "parts": [result]}],
        [{"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": PIXEL}}]}],
    ]


def chat_tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


PROTOCOLS = {
    "/v1/chat/completions": ("messages", chat_step, chat_tool),
    "/v1/messages": ("messages", anthropic_step, lambda name, schema: {"name": name, "input_schema": schema, "x": 1}),
    "/v1/responses": (
        "input",
        responses_step,
        lambda name, schema: {"type": "function", "name": name, "parameters": schema},
    ),
    ":generateContent": (
        "contents",
        gemini_step,
        lambda name, schema: {"functionDeclarations": [{"name": name, "parametersJsonSchema": schema}]},
    ),
}


def turns(route, chance, count, is_tidy=False):
    """Yield requests whose history mostly grows, and is sometimes edited or cut."""
    field, steps, tool = PROTOCOLS[route]
    history = steps("Go", {})[0]
    for _ in range(count):
        options = steps(chance.choice(TEXTS), chance.choice(ARGUMENTS))
        history += chance.choice(options[:3] if is_tidy else options)
        if chance.random() < 0.15:
            del history[chance.randrange(len(history))]
        sent = copy.deepcopy(history)
        if not is_tidy and sent and chance.random() < 0.3:
            chance.choice(sent).update(chance.choice(ODDITIES))
        schema = {"type": "object", "properties": {"a": {"type": "number", "default": chance.choice([1, 1.0, True])}}}
        yield {"model": "m", field: sent, "tools": [tool(f"t{number}", schema) for number in range(9)]}


def outcome(work, *arguments):
    try:
        return repr(work(*copy.deepcopy(arguments)))
    except GatewayError as error:
        return error.message


@pytest.mark.parametrize("route", PROTOCOLS)
@pytest.mark.parametrize("seed", range(4))
def test_a_turn_is_read_as_if_it_were_the_first(route, seed):
    (operation,) = [each for each in operations() if any(path.endswith(route) for path in each.routes)]
    read = 0
    for request in turns(route, random.Random(seed), 40):
        expected = outcome(lambda body: in_order(read_conversation(operation, body)), request)
        assert outcome(lambda body: in_order(read_next_turn(operation, body, None)), request) == expected
        read += "Dialogue(" in expected
    assert read > 20


def in_order(conversation):
    return conversation.input, conversation.delivery, sorted(conversation.dropped)


@pytest.mark.parametrize("name", ["our own", *TEMPLATE_FILES])
def test_a_turn_has_the_ids_that_a_new_gateway_with_the_usual_sandbox_gives_it(name):
    source = TEMPLATE_FILES[name].read_text() if name in TEMPLATE_FILES else template("hermes", "qwen3")
    preprocessor = Preprocessor(marked_tokenizer(), source)
    sandbox = _compile_jinja_template(source).environment
    assert "getattr" in vars(sandbox)

    def ids_of(request):
        return preprocessor.prepare(request).token_ids

    def from_scratch(request):
        with (
            patch.object(sandbox, "getattr", ImmutableSandboxedEnvironment.getattr.__get__(sandbox)),
            patch.object(known_parts, "FEWEST_ITEMS", 1000),
            patch.object(known_inputs, "FEWEST_ITEMS", 1000),
            patch.object(preprocessor._model.prompts, "_pieces", None),
        ):
            return ids_of(request)

    rendered = 0
    for request in turns("/v1/chat/completions", random.Random(name), 14, is_tidy=True):
        if not preprocessor._model.prompts.template.shows_tools:
            del request["tools"]
            request["messages"] = [message for message in request["messages"] if len(message) == 2]
        expected = outcome(from_scratch, request)
        assert outcome(ids_of, request) == expected
        rendered += expected.startswith("[")
    assert rendered > 7


def test_a_prefill_that_repeats_an_earlier_answer_leaves_that_answer_alone():
    messages = [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Yes"}] * 5
    request = {"model": "m", "messages": messages, "continue_final_message": True}
    with patch.object(known_inputs, "FEWEST_ITEMS", 1000):
        expected = family("hermes").prepare(request).token_ids
    assert [family("hermes").prepare(request).token_ids for _ in range(2)] == [expected] * 2


def test_a_salt_that_is_too_long_is_not_kept():
    messages = [{"role": "user", "content": "a"}] * 10
    tracemalloc.start()
    for number in range(10):
        with pytest.raises(GatewayError, match="cache_salt"):
            read_next_turn(CHAT, {"model": "m", "messages": messages, "cache_salt": str(number) * 500_000}, None)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1_000_000


def test_every_text_of_a_message_is_counted():
    texts = {name: "ab" for name in Message.__struct_fields__ if name not in ("tool_calls", "mixed")}
    message = Message(**texts, tool_calls=(ToolCall("a", "b", "c"),), mixed=("ab", Image("d", what="")))
    assert message.characters == 2 * len(texts) + 4


def test_the_sandbox_gives_and_forbids_what_it_did():
    shorten_lookups("{{ messages }}")
    quick = _compile_jinja_template("{{ messages }}").environment
    usual = ImmutableSandboxedEnvironment()
    values = {"role": "user", "items": 1, "_own": 2, "pop": 3, "fill": "{0.__class__}".format}
    holders = [values, Namespace(values), LoopContext([1, 2], Undefined), "text", [1], None]

    def seen(found):
        if isinstance(found, Undefined):
            return found._undefined_exception, found._undefined_message
        return type(found), getattr(found, "__name__", found)

    for holder in holders:
        for name in [*values, "absent", "__class__", "_iterable", "index0", "previtem", "cycle", "format", "append"]:
            assert seen(quick.getattr(holder, name)) == seen(usual.getattr(holder, name)), (holder, name)


def test_only_new_messages_are_read_and_masked_and_only_under_their_salt():
    preprocessor = family("hermes")
    guard = preprocessor._model.prompts.template.guard
    messages = [{"role": ["user", "assistant"][number % 2], "content": f"only once {number}"} for number in range(21)]

    def work_for(history, **fields):
        with (
            patch.object(chat_messages, "read_blocks", wraps=chat_messages.read_blocks) as read,
            patch.object(guard, "_sealed", wraps=guard._sealed) as masked,
        ):
            preprocessor.prepare({"model": "m", "messages": history, **fields})
        return read.call_count, sum("only once" in call.args[0] for call in masked.call_args_list)

    assert work_for(messages[:19]) == (19, 19)
    assert work_for(messages) == (2, 2)
    assert work_for(messages, cache_salt="another") == (21, 21)


def test_keys_that_share_no_cache_share_no_messages():
    request = {"model": "m", "messages": [{"role": "user", "content": f"secret {number}"} for number in range(9)]}
    first, again, other = (read_next_turn(CHAT, request, salt).input.messages[0] for salt in ("ada", "ada", "bob"))
    assert again is first
    assert other is not first


@pytest.mark.parametrize("content", ["a", "a" * 20_000, "🦙" + "a" * 20_000, [{"type": "text", "text": "a"}] * 100])
def test_what_is_remembered_of_requests_is_bounded(content):
    limit = 1 << 20
    with patch.object(known_parts, "_memo", Memo(limit)):
        tracemalloc.start()
        for number in range(60):
            body = json.dumps({"model": "m", "messages": [{"role": "user", "content": content}] * 10})
            read_next_turn(CHAT, json.loads(body), str(number))
        del body
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert limit / 10 < held < 1.2 * limit


def test_a_memo_keeps_what_is_used_and_forgets_the_rest():
    kept = Memo(100)
    kept.put("used", 1, 10)
    kept.put("unused", 2, 10)
    kept.put("too large", 3, 51)
    for _ in range(2):
        age_memos()
        assert kept.get("used") == 1
    assert (kept.get("unused"), kept.get("too large")) == (None, None)
