"""What raygate assumes of vLLM's internals. It starts no engine, so it runs on the official wheel without a GPU."""

import ast
import asyncio
import inspect
import json
import subprocess
import sys
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from vllm import sampling_params
from vllm.config import ModelConfig
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.logprobs import Logprob
from vllm.lora.request import LoRARequest
from vllm.multimodal.processing import BaseProcessingInfo
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.pooling_params import PoolingParams
from vllm.reasoning import ReasoningParserManager
from vllm.renderers import BaseRenderer
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.stats import IterationStats, RequestStateStats
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar
from vllm.v1.structured_output.utils import grammar_is_likely_lark

from deployments.engine.vllm_metrics import EngineMetrics
from deployments.engine.vllm_outputs import chunk_of, refusal_of
from gateway import EngineChunk, TokenScore
from gateway.conversation import Constraint, Sampling
from gateway.errors import UnusableSchema
from gateway.formats.backends import grammar_for
from gateway.formats.families import ModelFormat
from gateway.formats.parsers import parsers_of
from gateway.formats.reasoning import CALL_THAT_ENDS_THOUGHT, markers_named
from gateway.formats.vllm_grammars import structured_outputs
from gateway.formats.xgrammar_checks import MAX_SCHEMA_DEPTH, MAX_TAG_DEPTH, check, compiler_for, is_lark
from gateway.postprocess.vocabulary import all_tokens
from gateway.preprocess.limits import ModelFacts, settle_sampling
from tests.support.server import ROOT

# Each file that imports vLLM, and the tests that hold it to its word.
COVERED = {
    "deployments/engine/vllm_engine.py": "tests/engine/test_vllm_contract.py",
    "deployments/engine/vllm_start.py": "tests/engine/generation/test_resuming.py",
    "deployments/engine/vllm_pooling.py": "tests/end_to_end/serving/test_retrieval.py",
    "deployments/engine/vllm_images.py": "tests/end_to_end/replicas_and_images/test_images.py",
    "deployments/engine/vllm_transfers.py": "tests/engine/test_transfers.py",
    "deployments/engine/vllm_connector.py": "tests/engine/test_transfers.py",
    "deployments/engine/vllm_scheduler.py": "tests/engine/test_vllm_steps.py",
    "deployments/engine/vllm_holding.py": "tests/engine/generation/test_sliding_window.py",
    "deployments/engine/vllm_step_checks.py": "tests/engine/test_step_checks.py",
    "deployments/engine/vllm_metrics.py": "tests/engine/test_vllm_contract.py",
    "deployments/engine/vllm_executor.py": "tests/engine/test_executor.py",
    "deployments/engine/vllm_worker.py": "tests/cuda/test_kernels.py",
    "deployments/engine/vllm_cpu_worker.py": "tests/end_to_end/main_job/test_chat.py",
    "deployments/engine/vllm_arguments.py": "tests/engine/test_engine_settings.py",
    "deployments/engine/vllm_flags.py": "tests/cli/test_flags.py",
    "deployments/engine/vllm_model_config.py": "tests/cli/test_short_config.py",
    "deployments/engine/vllm_spare_process.py": "tests/end_to_end/launch/test_changes.py",
    "deployments/engine/vllm_speech.py": "tests/end_to_end/speech",
    "deployments/standby/vllm_imports.py": "tests/end_to_end/swapping/test_swapping.py",
    "gateway/formats/vllm_grammars.py": "tests/engine/test_vllm_contract.py",
    "gateway/formats/vllm_parsers.py": "tests/gateway/formats/test_formats.py",
    "gateway/formats/vllm_renderers.py": "tests/gateway/preprocess/test_histories.py",
}


def test_no_other_file_imports_vllm():
    def imports_vllm(file):
        imports = [
            node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        return any(ast.unparse(node).split()[1].partition(".")[0] == "vllm" for node in imports)

    files = [file for package in ("gateway", "deployments") for file in (ROOT / package).rglob("*.py")]
    assert {str(file.relative_to(ROOT)) for file in files if imports_vllm(file)} == COVERED.keys()


def test_the_engine_object():
    named = {"priority", "data_parallel_rank", "lora_request", "reasoning_ended", "reasoning_parser_kwargs"}
    arguments = list(inspect.signature(AsyncLLM.generate).parameters)
    assert (arguments[1:4], named <= set(arguments)) == (["prompt", "sampling_params", "request_id"], True)
    assert inspect.isasyncgenfunction(AsyncLLM.generate)
    assert inspect.iscoroutinefunction(AsyncLLM.add_lora)
    assert (isinstance(AsyncLLM.errored, property), inspect.iscoroutinefunction(AsyncLLM.shutdown)) == (True, False)


def test_a_request():
    given = Sampling(9, 1, 0.5, 0.9, 5, 0.1, 0.2, 0.3, 1.1, 7, True, [3], {4: 1.0}, 2, 2)
    settings = settle_sampling(given, 1, ModelFacts(99, 99, 1))
    params = SamplingParams(**settings, detokenize=False, output_kind=RequestOutputKind.DELTA, skip_clone=True)
    assert {name: getattr(params, name) for name in settings} == settings
    assert tokens_input([1], cache_salt="a").items() >= {"prompt_token_ids": [1], "cache_salt": "a"}.items()
    lora = LoRARequest("name", 1, "folder")
    assert (lora.lora_name, lora.lora_int_id, lora.lora_path) == ("name", 1, "folder")


def test_an_output():
    delta = CompletionOutput(0, "", [5], None, [{5: Logprob(-2.0), 6: Logprob(-1.0)}], finish_reason="length")
    output = RequestOutput("", None, None, None, [delta], True, num_cached_tokens=3)
    expected = EngineChunk([5], 1, "length", 3, [TokenScore(-2.0, [(6, -1.0)])])
    assert chunk_of(output, 1, [1], SamplingParams(logprobs=1)) == expected


def test_its_errors():
    with pytest.raises(VLLMClientError) as raised:
        SamplingParams(top_p=7)
    assert refusal_of(raised.value, None).param == "top_p"
    assert "message" in inspect.signature(GracefulHTTPError).parameters


def test_grammars_are_checked(smol):
    with pytest.raises(UnusableSchema):
        check(Constraint("regex", "("))
    grammars = {"json_schema": "{}", "regex": "a+", "choice": '["a"]', "grammar": 'start: "a"'}
    compiler = compiler_for(all_tokens(smol), smol.eos_token_id)
    assert [check(Constraint(*each), compiler) for each in grammars.items()] == [None] * 4


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return json.dumps(schema)


def is_taken(check, constraint):
    try:
        check(constraint)
    except Exception:
        return False
    return True


@pytest.mark.parametrize(
    ("kind", "value", "is_usable"),
    [
        ("regex", "a\0", False),
        ("regex", "[a-z]+\\d", True),
        ("choice", json.dumps(['a"\\', "\n\t\r\b\f\x01\x7f", "é🦙", "/", ""]), True),
        ("grammar", 'root ::= "a" # b', True),
        ("grammar", 'start: "a" // root ::= b', True),
        ("grammar", "root ::= (", False),
        ("json_schema", nested(MAX_SCHEMA_DEPTH), True),
        ("json_schema", nested(MAX_SCHEMA_DEPTH + 1), False),
        ("structural_tag", '{"type": "structural_tag", "format": {"type": "other"}}', False),
    ],
    ids=range(9),
)
def test_vllm_takes_the_grammars_that_pass_the_check(kind, value, is_usable):
    def by_vllm(constraint):
        validate_xgrammar_grammar(SamplingParams(structured_outputs=structured_outputs(constraint)))

    assert [is_taken(judge, Constraint(kind, value)) for judge in (check, by_vllm)] == [is_usable] * 2
    assert is_lark(value) == grammar_is_likely_lark(value)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "multipleOf": 2},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "contains": {"const": 1}},
        {"type": "string", "format": "iri"},
        {"type": "string", "pattern": "a", "maxLength": 3},
        {"type": "object", "propertyNames": {"pattern": "a", "maxLength": 3}},
        {"type": "object", "properties": {"b": {}}, "propertyNames": {"maxLength": 3}},
        {"type": "object", "properties": {"b": {}}, "patternProperties": {"a": {"type": "null"}}},
        {"allOf": [{"type": "string"}, {"enum": ["a"]}]},
    ],
)
@pytest.mark.parametrize("marks", [{}, {"x-raygate-lenient": True}])
def test_no_keyword_that_vllm_refuses_for_xgrammar_is_left_to_it(schema, marks):
    def is_taken_by_vllm(value):
        params = SamplingParams(structured_outputs=structured_outputs(Constraint("json_schema", value)))
        return is_taken(validate_xgrammar_grammar, params)

    try:
        grammar = grammar_for(Constraint("json_schema", json.dumps(schema | marks)))
    except UnusableSchema:
        assert not marks
    else:
        assert grammar.lark or is_taken_by_vllm(grammar.constraint.value)


def test_a_tag_may_be_as_deep_as_in_vllm():
    assert MAX_SCHEMA_DEPTH + sampling_params.STRUCTURAL_TAG_WRAPPER_NESTING == MAX_TAG_DEPTH


def test_the_checker_can_import_this_xgrammar_without_torch():
    program = """
from deployments.util.imports import import_xgrammar_alone
import_xgrammar_alone()
from gateway.conversation import Constraint
from gateway.formats.xgrammar_checks import check, compiler_for
check(Constraint("grammar", 'root ::= "a"'), compiler_for([b"a", b""], 1))
print("libtorch" in open("/proc/self/maps").read())
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False\n"


@pytest.mark.parametrize("name", sorted(CALL_THAT_ENDS_THOUGHT.keys() & ReasoningParserManager.list_registered()))
@pytest.mark.parametrize("missing", [None, "the end", "the call"])
def test_the_tokens_that_end_a_thought_are_vllms(name, missing):
    markers = markers_named(name)
    tokens = {markers.start.removesuffix("thought"), markers.end, *filter(None, CALL_THAT_ENDS_THOUGHT.values())}
    if CALL_THAT_ENDS_THOUGHT[name]:
        tokens.discard({"the end": markers.end, "the call": CALL_THAT_ENDS_THOUGHT[name]}.get(missing))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    tokenizer.add_tokens(sorted(tokens))

    parsers = parsers_of(ModelFormat(None, name, markers), tokenizer)
    assert "_vllm" not in vars(parsers)
    by_vllm = parsers.load_vllm().ids_that_end_thought - {parsers.reasoning_ids[1]}
    assert parsers.call_markers == tokenizer.convert_ids_to_tokens(sorted(by_vllm))


def test_pooling():
    params = PoolingParams(task="classify", dimensions=None, extra_kwargs={"compressed_token_type_ids": 3})
    arguments = list(inspect.signature(AsyncLLM.encode).parameters)
    assert (arguments[1:4], "priority" in arguments) == (["prompt", "pooling_params", "request_id"], True)
    assert (params.task, inspect.iscoroutinefunction(AsyncLLM.get_supported_tasks)) == ("classify", True)
    assert all(hasattr(ModelConfig, name) for name in ("embedding_size", "is_matryoshka", "matryoshka_dimensions"))


def test_images():
    assert "skip_mm_cache" in inspect.signature(BaseRenderer.process_for_engine_async).parameters
    assert hasattr(BaseProcessingInfo, "allowed_mm_limits")


def test_models_with_different_windows_have_the_same_buckets():
    def buckets_for(window):
        buckets = [size for power in range(8) for digit in (1, 2, 5) if (size := digit * 10**power) <= window]
        return EngineMetrics._histogram_cls(name="vllm:request_prompt_tokens", buckets=buckets).metric.boundaries

    assert "_histogram_cls" in vars(EngineMetrics.__base__)
    assert buckets_for(448) == buckets_for(8192) == buckets_for(10_000_000)


def test_every_step_is_recorded_soon_though_no_other_follows():
    async def record_steps():
        metrics = EngineMetrics(None)
        for step in ("first", "second"):
            metrics.record(None, None, engine_idx=step)
        assert not record.called
        await asyncio.sleep(0.3)

    with (
        patch.object(EngineMetrics.__base__, "__init__", return_value=None),
        patch.object(EngineMetrics.__base__, "record") as record,
    ):
        asyncio.run(record_steps())
    assert [call.kwargs["engine_idx"] for call in record.call_args_list] == ["first", "second"]


def test_metrics():
    assert "stat_loggers" in inspect.signature(AsyncLLM).parameters
    assert list(inspect.signature(EngineMetrics.__base__.record).parameters)[1:3] == [
        "scheduler_stats",
        "iteration_stats",
    ]
    assert (
        IterationStats().inter_token_latencies_iter,
        RequestStateStats().scheduled_ts,
        RequestStateStats().queued_ts,
    ) == ([], 0, 0)
