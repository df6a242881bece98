"""What raygate accepts fits vLLM's V2 sampler. The real input processor and the sampler's real buffers run here."""

import random
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from msgspec import structs
from pydantic import ValidationError
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.multimodal.inputs import PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.sample import logit_bias, sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.states import RequestState

from deployments.engine.vllm_step_checks import MAX_STOP_TOKEN_IDS, StepChecks, refusal_of_setting, sampling_defaults_of
from deployments.link.messages import Job
from gateway.conversation import Constraint, Sampling
from gateway.errors import GatewayError
from gateway.formats.vllm_grammars import structured_outputs
from gateway.preprocess.limits import MAX_ALLOWED_TOKEN_IDS, ModelFacts, check_fit, settle_sampling
from gateway.protocols.common.fields import SamplingFields
from tests.support.made_up import MadeUpModel
from tests.support.vllm_steps import engine_config

VOCAB_SIZE = 2964  # The tokenizer has two more, the markers of a tool call.
BEYOND = VOCAB_SIZE
END_IDS = list(range(2000, 2070))
PROMPT = [300, 400]
FACTS = ModelFacts(512, VOCAB_SIZE, 1, max_logprobs=VOCAB_SIZE)


class _Buffer:
    """This takes the place of memory that a card shares with its host."""

    def __init__(self, size, dtype):
        self.cpu = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()

    def uva(self, length=None):
        return self.cpu[:length]


class Engine:
    def __init__(self, source, speculates=False, **settings):
        with pytest.MonkeyPatch.context() as environment:
            environment.setenv("VLLM_TARGET_DEVICE", "cpu")
            config = engine_config(source, **settings)
        if speculates:
            # Not every build can speculate with no card, and the checks only ask whether it does.
            config.speculative_config = MagicMock(num_speculative_tokens=3)
        self._processor = InputProcessor(config)
        llm = SimpleNamespace(vllm_config=config, model_config=config.model_config, renderer=self._processor.renderer)
        llm.scheduler_config = config.scheduler_config
        self.facts = structs.replace(FACTS, sampling_defaults=sampling_defaults_of(llm))
        self._checks = StepChecks(llm, self.facts)

        cpu = torch.device("cpu")
        with (
            patch.multiple(buffer_utils, UvaBuffer=_Buffer, is_uva_available=lambda: True),
            patch.object(sampler, "flashinfer_sampler_supported", lambda: False),
        ):
            self._sampler = sampler.Sampler(config, 1, VOCAB_SIZE, cpu, RequestState(1, 512, 512, 0, VOCAB_SIZE, cpu))

    def check(self, sampling, prompt=PROMPT, expanded=None):
        check_fit([prompt], sampling, FACTS, "prompt")
        self._checks.check(Job(None, 0, 0, [prompt], "prompt", 1, sampling, None, None), expanded)

    def process(self, settings):
        params = SamplingParams(**settings)
        return self._processor.process_inputs("id", tokens_input(PROMPT), params, ("generate",)).sampling_params

    def step(self, sampling):
        """Do what vLLM does with a new request, up to the first kernel."""
        self._sampler.add_request(0, self.process(settle_sampling(sampling, len(PROMPT), FACTS)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = MadeUpModel(folder, vocab_size=VOCAB_SIZE)
    assert model.tokenizer.encode("<tool_call>") == [BEYOND]
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {END_IDS}}}')
    return model.source


@pytest.fixture(scope="module")
def engine(source):
    return Engine(source)


@pytest.fixture(scope="module")
def speculating(source):
    return Engine(source, speculates=True)


def refusal(engine, *arguments):
    with pytest.raises(GatewayError) as raised:
        engine.check(*arguments)
    assert raised.value.status == 400
    return raised.value.param


def words_of(tokens):
    """Return words of that many tokens in all. A space in front adds a token, so vLLM keeps one spelling of each."""
    words = [digit * 200 for digit in "01234"]
    return [*words, "5" * (tokens - 1000)]


@pytest.mark.parametrize(
    ("field", "most", "sampling_of"),
    [
        ("allowed_token_ids", 1024, lambda count: Sampling(allowed_token_ids=list(range(count)))),
        ("bad_words", 1024, lambda count: Sampling(bad_words=words_of(count))),
        ("stop_token_ids", 57, lambda count: Sampling(min_tokens=1, stop_token_ids=list(range(count)))),
    ],
)
def test_a_list_is_refused_from_exactly_the_length_at_which_vllm_fails(engine, field, most, sampling_of):
    engine.check(sampling_of(most))
    engine.step(sampling_of(most))

    assert refusal(engine, sampling_of(most + 1)) == field
    with pytest.raises((ValueError, VLLMClientError), match="Too many"):
        engine.step(sampling_of(most + 1))


def test_each_fixed_buffer_of_the_sampler_is_known():
    sizes = {name: value for name, value in vars(logit_bias).items() if name.startswith("MAX_")}
    assert sizes == {
        "MAX_NUM_ALLOWED_TOKEN_IDS": MAX_ALLOWED_TOKEN_IDS,
        "MAX_NUM_LOGIT_BIAS_TOKENS": 1024,
        "MAX_NUM_STOP_TOKEN_IDS": MAX_STOP_TOKEN_IDS,
    }
    with pytest.raises(ValidationError, match="logit_bias"):
        SamplingFields.model_validate({"logit_bias": dict.fromkeys(range(1025), 1)})


def test_whatever_is_accepted_fits_the_sampler(engine):
    extremes = {
        "temperature": [0, 1e-9, 2],
        "top_p": [0, 1e-300, 1],
        "top_k": [-1, 0, 2**31 - 1],
        "min_p": [0, 1],
        "presence_penalty": [-2, 2],
        "repetition_penalty": [0.01, 100],
        "seed": [-(2**63), 2**63 - 1],
        "min_tokens": [1, 2**63 - 1],
        "ignore_eos": [True],
        "logit_bias": [dict.fromkeys(range(1024), -100), {VOCAB_SIZE: 1}],
        "stop_token_ids": [list(range(57)), list(range(64))],
        "allowed_token_ids": [[0], [5] * 1024, [5] * 1025],
        "bad_words": [words_of(1024), words_of(1025), [f"a{number}" for number in range(64)]],
    }
    chance = random.Random(0)
    accepted = 0
    for _ in range(200):
        fields = {name: chance.choice(extremes[name]) for name in chance.sample(list(extremes), 5)}
        sampling = SamplingFields.model_validate(fields).sampling(None)
        try:
            engine.check(sampling)
        except GatewayError:
            continue
        engine.step(sampling)
        accepted += 1
    assert accepted > 50


def test_a_token_that_only_the_tokenizer_knows_is_refused(engine):
    assert refusal(engine, Sampling(), [300, BEYOND]) == "prompt"
    assert refusal(engine, Sampling(bad_words=["<tool_call>"])) == "bad_words"


def test_only_an_images_own_tokens_may_be_beyond_the_vocabulary(engine):
    expanded = {"mm_placeholders": {"image": [PlaceholderRange(offset=1, length=2)]}}
    prompt = [300, BEYOND, BEYOND, 400]
    engine.check(Sampling(repetition_penalty=1, presence_penalty=0), prompt, expanded)
    assert refusal(engine, Sampling(), [*prompt, BEYOND], expanded) == "prompt"
    assert refusal(engine, Sampling(prompt_logprobs=0), prompt, expanded) == "prompt_logprobs"
    assert refusal(engine, Sampling(repetition_penalty=1.1), prompt, expanded) == "repetition_penalty"


def test_the_models_own_penalty_is_held_to_that_too(source):
    engine = Engine(source, override_generation_config={"repetition_penalty": 1.05})
    expanded = {"mm_placeholders": {"image": [PlaceholderRange(offset=1, length=1)]}}
    with pytest.raises(GatewayError, match=r"repetition_penalty.* default is 1\.05, so send 1\."):
        engine.check(Sampling(), [300, BEYOND], expanded)
    engine.check(Sampling(repetition_penalty=1), [300, BEYOND], expanded)
    engine.check(Sampling(), [300, 400], expanded)


@pytest.mark.parametrize(("field", "most"), [("logprobs", 2048), ("prompt_logprobs", 1024)])
def test_the_larger_a_step_the_fewer_alternatives_a_request_may_ask_for(source, engine, field, most):
    large = Engine(source, max_logprobs=-1, max_num_seqs=8192, max_num_batched_tokens=16384)
    large.check(Sampling(**{field: most}))
    assert refusal(large, Sampling(**{field: most + 1})) == field
    assert refusal(large, Sampling(**{field: -1})) == field
    engine.check(Sampling(**{field: -1}))


def test_a_drafts_tokens_count_as_rows_of_a_step(source):
    large = Engine(source, speculates=True, max_num_seqs=8192, max_num_batched_tokens=32768)
    large.check(Sampling(logprobs=512))
    assert refusal(large, Sampling(logprobs=513)) == "logprobs"


def test_settings_that_leave_no_token_are_refused(engine):
    engine.check(Sampling(allowed_token_ids=END_IDS))
    assert refusal(engine, Sampling(allowed_token_ids=END_IDS, min_tokens=1)) == "allowed_token_ids"
    assert refusal(engine, Sampling(allowed_token_ids=[256], bad_words=["aa"])) == "allowed_token_ids"


def test_chosen_logprobs_are_refused_exactly_where_speculation_would_lose_them(engine, speculating):
    sampling = Sampling(logprob_token_ids=[5])
    engine.check(sampling)
    with open(rejection_sampler.__file__) as code:
        scores_them = "logprob_token_ids" in code.read()
    if scores_them:
        speculating.check(sampling)
    else:
        assert refusal(speculating, sampling) == "logprob_token_ids"


@pytest.mark.skipif(not hasattr(SamplingParams, "_validate_spec_decode"), reason="this vLLM speculates with both")
@pytest.mark.parametrize(("field", "value"), [("min_p", 0.1), ("logit_bias", {5: 1})])
def test_a_setting_that_speculation_refuses_is_named_and_not_the_schema(speculating, field, value):
    settings = {"min_p": 0, field: value}
    with pytest.raises(VLLMClientError) as raised:
        speculating.process(settings | {"structured_outputs": structured_outputs(Constraint("regex", "a"))})
    assert refusal_of_setting(raised.value, settings).param == field


def test_the_models_own_min_p_is_left_out_only_where_speculation_would_refuse_every_request(source):
    defaults = {"min_p": 0.1, "top_k": 20}
    assert Engine(source, override_generation_config=defaults).facts.sampling_defaults == defaults

    speculating = Engine(source, speculates=True, override_generation_config=defaults)
    params = speculating.process(settle_sampling(Sampling(), len(PROMPT), speculating.facts))
    assert params.top_k == 20
    if params.min_p == 0:
        with pytest.raises(VLLMClientError, match="min_p"):
            speculating.process(defaults)


def test_a_grammar_that_vllm_refuses_is_not_blamed_on_a_setting_that_it_mentions(engine):
    settings = {"temperature": 0.5}
    with pytest.raises(VLLMClientError) as raised:
        engine.process(settings | {"structured_outputs": structured_outputs(Constraint("regex", "( temperature "))})
    assert refusal_of_setting(raised.value, settings) is None
