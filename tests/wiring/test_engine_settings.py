import pytest

from deployments.engine.arguments import engine_args
from deployments.engine.settings import EnginePlan
from gateway.errors import ConfigError
from gateway.models import ModelSpec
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
    assert (half.gpus, half.settings["gpu_memory_utilization"]) == (0.5, 0.45)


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
