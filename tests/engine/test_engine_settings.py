import pytest

from deployments.app import _engine
from deployments.engine.settings import EnginePlan
from deployments.engine.startup import stages_in
from deployments.engine.vllm_arguments import engine_args
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError
from tests.support.tiny_model import SMOL


def plan(device, **fields):
    return EnginePlan(ModelSpec(name="m", source=SMOL, **fields), device)


def test_a_gpu_engine_gets_none_of_the_cpu_settings():
    gpu = plan("gpu")
    args = engine_args(SMOL, gpu.settings)
    assert (gpu.gpus, args.dtype, args.enforce_eager, args.kv_cache_memory_bytes) == (1, "auto", False, None)
    assert "OMP_NUM_THREADS" not in gpu.environment()


def test_gpus_follow_from_the_model():
    assert plan("gpu", engine={"tensor_parallel_size": 2, "pipeline_parallel_size": 2}).gpus == 4
    half = plan("gpu", gpus=0.5)
    assert (half.gpus, half.settings["gpu_memory_utilization"]) == (0.5, 0.46)
    assert plan("gpu", engine={"prefill_context_parallel_size": 2, "data_parallel_size": 3}).gpus == 6


@pytest.mark.parametrize(
    ("device", "fields", "slots"),
    [
        ("gpu", {}, 1024),
        ("gpu", {"accelerator_type": "a card of next year"}, 1024),
        ("gpu", {"accelerator_type": "L40S", "engine": {"data_parallel_size": 2}}, 512),
        ("gpu", {"engine": {"performance_mode": "throughput"}}, 2048),
        ("gpu", {"engine": {"max_num_seqs": 10, "data_parallel_size": 4}}, 40),
        ("cpu", {}, 256),
    ],
)
def test_serves_limit_and_a_frame_allow_for_every_slot_that_a_replica_can_have(device, fields, slots):
    planned = plan(device, **fields)
    assert _engine(planned, object)._bound_deployment.max_ongoing_requests == 2 * slots
    assert planned.environment()["VLLM_V1_OUTPUT_PROC_CHUNK_SIZE"] == str(slots)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"enable_in_reasoning": True}, ("xgrammar", False, True)),
        ('{"enable_in_reasoning": true}', ("xgrammar", False, True)),
        ({"disable_any_whitespace": True}, ("xgrammar", True, False)),
        ({"backend": "guidance"}, ("guidance", False, False)),
        ({"backend": "outlines"}, ("outlines", False, False)),
    ],
)
def test_one_grammar_setting_leaves_the_others(given, expected):
    ours = engine_args(
        SMOL, plan("gpu", engine={"structured_outputs_config": given}).settings
    ).structured_outputs_config
    assert (ours.backend, ours.disable_any_whitespace, ours.enable_in_reasoning) == expected


def test_the_users_settings_win_and_are_read_as_vllm_reads_them():
    engine = {"dtype": "bfloat16", "enforce_eager": False, "max_model_len": "2K", "hf_overrides": {"a": [1]}}
    args = engine_args(SMOL, plan("cpu", engine=engine).settings)
    assert (args.dtype, args.enforce_eager, args.max_model_len) == ("bfloat16", False, 2048)
    assert (args.hf_overrides, args.structured_outputs_config.backend) == ({"a": [1]}, "xgrammar")


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"max_model_length": 5}, "engine.max_model_length: .*did you mean max_model_len"),
        ({"max_model_len": "long"}, "engine.max_model_len: "),
        ({"dtype": "float7"}, "engine.dtype: invalid choice"),
        ({"enforce_eager": "maybe"}, "engine.enforce_eager: it should be true or false"),
        ({"seed": [1, 2]}, "engine.seed: it takes one value"),
    ],
)
def test_bad_setting_is_named(engine, message):
    with pytest.raises(ConfigError, match=message):
        engine_args(SMOL, engine)


def test_a_start_is_read_from_vllms_log():
    log = "vLLM is imported\nStarting to load model a...\nLoading safetensors checkpoint shards:  47% Completed | 8/17"
    assert stages_in("") == ["importing vLLM"]
    assert stages_in(log)[1:] == ["starting the engine", "loading weights", "loading weights: 40%"]
    assert stages_in(log, downloaded_bytes=7 << 29)[-1] == "downloading weights: 3 GiB so far"
    graphs = "\rCapturing CUDA graphs (decode, FULL):   3%|\rCapturing CUDA graphs (decode, FULL):  65%|"
    assert stages_in(f"{log}\nModel loading took 2 GiB{graphs}")[-3:] == [
        "warming up",
        "warming up: capturing CUDA graphs",
        "warming up: capturing CUDA graphs: 60%",
    ]


def test_vllms_wait_for_its_engine_is_as_long_as_its_timer_allows():
    plan = EnginePlan(ModelSpec(name="a", source="a"), "cpu")
    assert 86400 < int(plan.environment()["VLLM_ENGINE_READY_TIMEOUT_S"]) < 2**31 / 1000
