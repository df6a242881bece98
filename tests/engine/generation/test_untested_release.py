"""On a release that raygate does not know, the engine runs with no patch, and refuses what would be wrong."""

import json

import pytest

from gateway import GatewayError
from gateway.conversation import ThinkingBudget
from tests.engine.generation.conftest import running_engine
from tests.engine.generation.test_resuming import AS_CALL, AS_JSON, CODE, same_from_every_cut
from tests.support.families import assert_is_forecast, family, function, marked_tokenizer
from tests.support.releases import as_release
from tests.support.replies import user


@pytest.fixture(scope="module")
def unpatched(tmp_path_factory):
    with as_release("0.99.0", tmp_path_factory.mktemp("release")), running_engine(tmp_path_factory.mktemp("m")) as both:
        yield both


@pytest.fixture
def generate(unpatched):
    return unpatched[1]


def prepared(**request):
    return family().prepare({"model": "m", "messages": user("Go"), **request})


def text_of(chunks):
    token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
    return marked_tokenizer().decode(token_ids[:-1])


def test_nothing_of_vllms_is_replaced(unpatched):
    llm = unpatched[0]._llm
    assert llm.vllm_config.scheduler_config.scheduler_cls is None
    assert llm.vllm_config.parallel_config.worker_cls.startswith("vllm.")
    assert "process_outputs" not in vars(llm.output_processor)


def test_text_is_generated_and_resumed(generate):
    assert same_from_every_cut(generate, family(), {})


def test_logprobs(generate):
    chunks = generate(prepared(), max_tokens=5, ignore_eos=True, logprobs=2)
    assert [len(score.top) for chunk in chunks for score in chunk.logprobs] == [2] * 5


def test_a_schema_and_a_forced_call_are_enforced(generate):
    assert_is_forecast(json.loads(text_of(generate(prepared(**AS_JSON), temperature=0))))
    assert '"name": "forecast"' in text_of(generate(prepared(**AS_CALL), temperature=0))


@pytest.mark.parametrize("fields", [{"guided_json": CODE}, {"tools": [function("f", CODE)], "tool_choice": "required"}])
def test_a_schema_that_needs_llguidance_is_refused_by_its_keyword(generate, fields):
    with pytest.raises(GatewayError, match=r"`maxLength`, which cannot be enforced.*vLLM 0\.99\.0") as raised:
        generate(prepared(**fields))
    assert raised.value.status == 400


@pytest.mark.parametrize(("fields", "settings"), [(AS_JSON, {}), ({}, {"presence_penalty": 1})])
def test_a_grammar_or_a_penalty_is_never_resumed(generate, fields, settings):
    with pytest.raises(GatewayError) as raised:
        generate(prepared(**fields), marked_tokenizer().encode("{"), **settings)
    assert raised.value.code == "not_resumed"

    with pytest.raises(GatewayError, match="A thinking budget cannot be used"):
        generate(prepared(**fields), thinking_budget=ThinkingBudget(5, "<think>", ["</think>"], [1]), **settings)
