"""Three models share one card.

`tiny` has vLLM's defaults. `other` has a sliding window, and starts as on a machine with no CUDA toolkit.
The cases share one gateway, and run in this order. Their names are the rows of the report.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.end_to_end.gpu.shared import (
    GREEDY,
    PROMPT,
    SHARE,
    START_S,
    assert_batch_is_paused_and_goes_on,
    on_first_card,
    placed,
)
from tests.end_to_end.gpu.speed import speed_figures
from tests.support.made_up import TOLERANCE
from tests.support.replicas import pid_of
from tests.support.replies import user
from tests.support.server import answers, short_config
from tests.support.vllm_serve import VllmServe

COLOUR = {"enum": ["red", "green", "blue"]}
both_models = pytest.mark.parametrize("model", ["tiny", "other"])


@pytest.fixture(scope="module")
def server(cards, tiny, other, report, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    chat = {"tool_parser": "hermes", "reasoning_parser": "qwen3", "chat_template_kwargs": {"enable_thinking": False}}
    no_toolkit = {"num_cpus": 0, "runtime_env": {"env_vars": {"CUDA_HOME": str(folder / "absent")}}}
    if cards:
        no_toolkit["num_gpus"] = SHARE
    config = short_config(
        placed(cards, "tiny", tiny) | chat,
        placed(cards, "other", other, enforce_eager=True) | chat | {"deployment": {"ray_actor_options": no_toolkit}},
        placed(cards, "embed", tiny, enforce_eager=True) | {"task": "embed"},
    )
    with on_first_card(config, cards, folder, report, "the three models") as server:
        yield server


@pytest.fixture
def reference(model, request):
    return request.getfixturevalue(model)


def ids_of(chunks):
    return [id for chunk in chunks for choice in chunk.choices for id in getattr(choice, "token_ids", None) or ()]


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def colours(count):
    schema = {"type": "array", "items": COLOUR, "minItems": count, "maxItems": count}
    return {"type": "json_schema", "json_schema": {"name": "colours", "schema": schema}}


def test_a_stream_has_the_tokens_of_transformers(sdk, tiny):
    chunks = list(sdk.chat.completions.create(model="tiny", messages=user("Go"), max_tokens=64, stream=True, **GREEDY))
    reply = ids_of(chunks)
    assert len(reply) == 64
    assert text_of(chunks) == tiny.tokenizer.decode(reply)
    assert tiny.shortfall(chunks[0].prompt_token_ids, reply) < TOLERANCE


def test_logprobs_in_a_mixed_batch_are_each_requests_own(sdk, tiny):
    def ask(number):
        options = {"model": "tiny", "prompt": [300 + number, *PROMPT], "max_tokens": 100, "temperature": 0}
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return sdk.completions.create(**options, logprobs=[None, 1, None, 5][number % 4], extra_body=as_ids).choices[0]

    with ThreadPoolExecutor(16) as pool:
        choices = list(pool.map(ask, range(16)))

    for choice in choices[::2]:
        assert choice.logprobs is None
        assert tiny.shortfall(choice.prompt_token_ids, choice.token_ids) < TOLERANCE
    for choice in choices[1::2]:
        rows = tiny.logprobs(choice.prompt_token_ids, choice.token_ids)
        expected = rows[range(100), choice.token_ids].tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=TOLERANCE)
        for row, alternatives in zip(rows, choice.logprobs.top_logprobs, strict=True):
            expected = {token: float(row[int(token.removeprefix("token_id:"))]) for token in alternatives}
            assert alternatives == pytest.approx(expected, abs=TOLERANCE)
    assert len(choices[3].logprobs.top_logprobs[0]) == 5


@both_models
def test_top_p_and_top_k_sample_among_the_likeliest(sdk, model, reference):
    options = {"temperature": 1, "top_p": 0.9, "extra_body": {"top_k": 10, "return_token_ids": True}}
    choices = sdk.completions.create(model=model, prompt=PROMPT, max_tokens=16, n=32, **options).choices
    assert len({choice.text for choice in choices}) > 16
    for choice in choices:
        rows = reference.logprobs(PROMPT, choice.token_ids)
        tenth_likeliest = rows.topk(10).values[:, -1]
        assert (rows[range(16), choice.token_ids] > tenth_likeliest - TOLERANCE).all()


def test_a_grammar_is_kept(sdk):
    reply = sdk.chat.completions.create(model="tiny", messages=user("Go"), response_format=colours(20))
    chosen = json.loads(reply.choices[0].message.content)
    assert len(chosen) == 20
    assert set(chosen) <= set(COLOUR["enum"])


def test_a_forced_call_keeps_its_schema(sdk):
    schema = {"type": "object", "properties": {"colour": COLOUR}, "required": ["colour"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "paint", "parameters": schema}}
    forced = {"type": "function", "function": {"name": "paint"}}
    reply = sdk.chat.completions.create(model="tiny", messages=user("Go"), tools=[tool], tool_choice=forced)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "paint"
    assert json.loads(call.function.arguments) in [{"colour": colour} for colour in COLOUR["enum"]]


@both_models
def test_a_thought_ends_at_its_budget(sdk, model, reference):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 20}
    options = {"max_tokens": 40, "temperature": 0, "extra_body": thinking | {"return_token_ids": True}}
    choice = sdk.chat.completions.create(model=model, messages=user("Go"), **options).choices[0]
    assert choice.message.reasoning.strip() == reference.tokenizer.decode(choice.token_ids[:20])
    assert choice.message.content == reference.tokenizer.decode(choice.token_ids[21:])
    assert len(choice.token_ids) == 40


def test_a_second_turn_is_read_from_the_cache(sdk):
    def cached(messages):
        reply = sdk.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    first_turn = user("tea " * 300)
    assert cached(first_turn) < 256
    assert cached([*first_turn, {"role": "assistant", "content": "Yes?"}, *user("More")]) >= 256


def test_the_samplers_largest_lists_are_served_and_larger_ones_refused(sdk):
    def ask(**fields):
        fields["return_token_ids"] = True
        return sdk.completions.create(model="tiny", prompt=PROMPT, max_tokens=8, extra_body=fields).choices[0]

    pid = pid_of("tiny")
    allowed = list(range(300, 1324))
    largest = {"allowed_token_ids": allowed, "logit_bias": dict.fromkeys(allowed, 1), "bad_words": ["ab" * 100]}
    assert set(ask(**largest).token_ids) <= set(allowed)

    too_large = {"allowed_token_ids": [*allowed, 1324], "bad_words": [letter * 250 for letter in "abcdefghij"]}
    for field, value in too_large.items():
        with pytest.raises(openai.BadRequestError, match=field):
            ask(**{field: value})
    assert pid_of("tiny") == pid


def test_two_models_on_one_card_answer_at_once(sdk, tiny, other):
    def ask(model):
        return sdk.completions.create(model=model, prompt=PROMPT, max_tokens=200, **GREEDY).choices[0].token_ids

    with ThreadPoolExecutor(2) as pool:
        of_tiny, of_other = pool.map(ask, ["tiny", "other"])
    assert tiny.shortfall(PROMPT, of_tiny) < TOLERANCE
    assert other.shortfall(PROMPT, of_other) < TOLERANCE
    assert tiny.shortfall(PROMPT, of_other) > TOLERANCE


def test_vectors_are_those_of_transformers(sdk, tiny):
    texts = ["The ferry leaves at nine.", "Tea is served at four."]
    for text, item in zip(texts, sdk.embeddings.create(model="embed", input=texts).data, strict=True):
        assert tiny.cosine_with(item.embedding, text) > 0.999


@both_models
def test_a_batch_is_paused_for_a_live_request_and_goes_on(sdk, cards, model, reference):
    assert_batch_is_paused_and_goes_on(sdk, cards, model, reference)


def test_a_stream_and_a_grammar_go_on_after_their_replica_is_killed(server, sdk, tiny, report):
    replica = psutil.Process(pid_of("tiny"))
    options = {"model": "tiny", "messages": user("Go"), "stream": True, "timeout": START_S, **GREEDY}
    constrained = sdk.chat.completions.create(**options, response_format=colours(300))
    constrained_chunks = [next(constrained) for _ in range(3)]
    plain = sdk.chat.completions.create(**options, max_tokens=1500)
    plain_chunks = [next(plain) for _ in range(3)]

    replica.kill()
    killed_at = time.monotonic()
    plain_chunks += plain
    constrained_chunks += constrained
    report.figures["From the kill to the streams' end, with a second start, s"] = f"{time.monotonic() - killed_at:.0f}"

    assert len(ids_of(plain_chunks)) == 1500
    assert tiny.shortfall(plain_chunks[0].prompt_token_ids, ids_of(plain_chunks)) < TOLERANCE
    assert len(json.loads(text_of(constrained_chunks))) == 300
    ingress_logs = "".join(log.read_text() for log in server.logs.glob("serve/replica*ingress*"))
    assert ingress_logs.count("lost its replica") == 2


def test_speed_is_measured_beside_vllm_serve(server, http, cards, tiny, report, tmp_path):
    """The figures are only reported. This fails if either server does not start, or gives a wrong number of tokens."""
    with VllmServe(placed(cards, "tiny", tiny), tmp_path) as peer:
        peer.wait_for(lambda: answers(f"{peer.url}/health"), START_S)
        report.figures |= speed_figures(server, peer)
