"""What raygate's patches must do inside vLLM's real scheduler and output processor, on any release."""

import json
import random
import re
from types import SimpleNamespace

import pytest

from deployments.engine.vllm_scheduler import SCHEDULER, create_config
from gateway.conversation import Constraint, Grammar
from gateway.formats.backends import grammar_for
from gateway.formats.guidance import GuidanceGrammar, bytes_vocabulary
from tests.support.families import marked_tokenizer
from tests.support.tiny_model import write_tiny_model
from tests.support.vllm_steps import Steps, engine_config, logprob_of

PROMPT = [500, 501, 502]
DIGITS = Constraint("regex", "[0-9]{6}")
CODE = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^x[0-9]{3}$"}}, "required": ["a"]}
# For each backend, a constraint and a reply that it allows.
BACKENDS = {"xgrammar": (DIGITS, "314159"), "llguidance": (Constraint("json_schema", json.dumps(CODE)), '{"a":"x123"}')}


@pytest.fixture(scope="module")
def tokenizer():
    return marked_tokenizer()


@pytest.fixture(scope="module")
def config(tmp_path_factory, tokenizer):
    source = write_tiny_model(tmp_path_factory.mktemp("marked"), tokenizer)
    return engine_config(source, reasoning_parser="qwen3")


@pytest.fixture
def steps(config, tokenizer):
    return Steps(config, tokenizer.eos_token_id)


@pytest.fixture(params=BACKENDS)
def example(request, tokenizer):
    """Gives a backend's grammar, and the ids of a whole reply that it allows."""
    constraint, text = BACKENDS[request.param]
    grammar = grammar_for(constraint)
    assert bool(grammar.lark) == (request.param == "llguidance")
    return grammar, [*tokenizer.encode(text), tokenizer.eos_token_id]


@pytest.mark.parametrize("seed", range(6))
def test_in_a_mixed_batch_each_request_gets_its_own_tokens_and_logprobs(config, tokenizer, seed):
    chance = random.Random(seed)
    steps = Steps(config, tokenizer.eos_token_id, slice_size=chance.choice([2, 3, 100]))
    replies = []
    for logprobs in [None, 1, *chance.choices([None, 0, 1], k=6)]:
        wanted = chance.sample(range(1000, 9000), chance.randrange(10, 20))
        replies.append((steps.add(PROMPT, wanted, logprobs=logprobs), wanted))
        steps.step()
    steps.run()

    for reply, wanted in replies:
        assert reply.error is None
        assert reply.token_ids == wanted
        if reply.params.logprobs is None:
            assert reply.slow_outputs == 2
        else:
            assert [score.logprob for score in reply.scores] == [logprob_of(token) for token in wanted]
    assert steps.stats.num_generation_tokens == sum(len(wanted) for _, wanted in replies)


def test_tokens_that_vllm_holds_back_are_not_overtaken(config, tokenizer):
    steps = Steps(config, tokenizer.eos_token_id, stream_interval=4)
    reply = steps.add(PROMPT, range(1000, 1010))
    steps.run()
    assert reply.token_ids == list(range(1000, 1010))


def test_a_grammar_lets_a_right_reply_through_and_mends_a_wrong_one(steps, example, tokenizer):
    grammar, right = example
    allowed = steps.add(PROMPT, right, grammar)
    mended = steps.add(PROMPT, tokenizer.encode("No, thank you."), grammar, max_tokens=40)
    steps.run()
    assert allowed.token_ids == right
    assert allowed.chunks[-1].finish_reason == "stop"
    assert re.fullmatch(r'\d{6}|\{"a": ?"x\d{3}"\}', tokenizer.decode(mended.token_ids[:-1]))


def test_a_grammar_goes_on_from_every_cut(steps, example):
    grammar, right = example
    replies = {cut: steps.add(PROMPT, right[cut:], grammar, made=right[:cut]) for cut in range(1, len(right))}
    steps.run()
    for cut, reply in replies.items():
        assert reply.token_ids == right[cut:]


def test_a_grammar_waits_for_the_end_of_a_thought_and_resumes_on_either_side(steps, example, tokenizer):
    grammar, right = example
    thought = tokenizer.encode("Not {JSON</think>")
    whole = thought + right
    replies = [steps.add(PROMPT, whole[cut:], grammar, made=whole[:cut], is_thinking=True) for cut in range(len(whole))]
    refused = steps.add(PROMPT, [*thought, *tokenizer.encode("No")], grammar, is_thinking=True)
    steps.run()
    for cut, reply in enumerate(replies):
        assert reply.token_ids == whole[cut:]
    assert tokenizer.decode(refused.token_ids[len(thought) :]) != "No"


@pytest.mark.parametrize("broken", [Grammar(DIGITS, "start: missing"), Grammar(Constraint("regex", "("))])
def test_a_grammar_that_does_not_compile_fails_alone(steps, broken):
    failed = steps.add(PROMPT, [1000], broken)
    other = steps.add(PROMPT, [1000, 1001])
    steps.run()
    assert failed.error
    assert other.token_ids == [1000, 1001]


def test_a_grammar_that_is_over_its_time_is_ended(steps, example):
    grammar, right = example
    slow = steps.add(PROMPT, right, grammar, grammar_token_s=1e-12)
    other = steps.add(PROMPT, right, grammar)
    steps.run()
    assert "too long to check" in slow.error.message
    assert other.token_ids == right


def test_the_v2_runner_is_told_that_a_resumed_replys_tokens_are_output(config, tokenizer, monkeypatch):
    monkeypatch.setattr(type(config), "use_v2_model_runner", True, raising=False)
    steps = Steps(config, tokenizer.eos_token_id)
    steps.add(PROMPT, [1002], made=[1000, 1001], presence_penalty=1)
    (new,) = steps.scheduler.schedule().scheduled_new_reqs
    assert list(new.prompt_token_ids) == PROMPT
    assert list(new.prefill_token_ids) == [*PROMPT, 1000, 1001]


def test_a_model_that_has_a_scheduler_of_its_own_keeps_it(config):
    assert config.scheduler_config.scheduler_cls == SCHEDULER

    def create_engine_config(_):
        assert args.scheduler_cls is None
        return SimpleNamespace(scheduler_config=SimpleNamespace(scheduler_cls="vllm.its.Own"))

    args = SimpleNamespace(scheduler_cls=SCHEDULER, create_engine_config=create_engine_config)
    assert create_config(args, None).scheduler_config.scheduler_cls == "vllm.its.Own"


@pytest.mark.parametrize("seed", range(20))
def test_llguidance_is_unchanged_by_tokens_that_it_refuses(seed):
    chance = random.Random(seed)
    end = bytes_vocabulary().end_id
    grammar = GuidanceGrammar('start: "abcdef"', bytes_vocabulary(), (), has_markers=True)
    rest = list(b"abcdef")
    while rest:
        right = rest[: chance.randrange(len(rest))]
        assert not grammar.accept_tokens("", [*right, chance.choice([ord("x"), end])])
        assert grammar.accept_tokens("", [rest.pop(0)])
    assert not grammar.accept_tokens("", [ord("x")])
    assert grammar.accept_tokens("", [end])
    assert grammar.is_terminated()
