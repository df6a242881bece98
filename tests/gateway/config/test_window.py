"""A model's window, as its files give it, is the one that vLLM works out."""

import json

import pytest

from deployments.engine.settings import EnginePlan
from gateway.config.models import ModelSpec
from gateway.config.tasks import with_task
from gateway.config.window import window_of

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 4096,
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
LLAMA_3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
PHI = {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "original_max_position_embeddings": 1024}


def folder_with(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def window(source, device="gpu", **engine):
    model = with_task(ModelSpec(name="m", source=source, engine=engine))
    return window_of(model, EnginePlan(model, device).settings, device)


def vllms_window(source, **engine):
    from deployments.engine.vllm_arguments import engine_args, inspecting_in_process

    with inspecting_in_process():
        return engine_args(source, engine).create_model_config().max_model_len


@pytest.mark.parametrize(
    ("changes", "engine"),
    [
        ({}, {}),
        ({}, {"max_model_len": "2k"}),
        ({}, {"max_model_len": "2K"}),
        ({}, {"hf_overrides": {"max_position_embeddings": 9000}}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, {}),
        ({"rope_scaling": LLAMA_3_ROPE | {"original_max_position_embeddings": 1024}}, {}),
        ({"rope_scaling": YARN}, {}),
        ({"model_max_length": 16384}, {}),
        (PHI | {"rope_scaling": LONG_ROPE}, {}),
    ],
)
def test_it_follows_vllms_rules(tmp_path, changes, engine):
    source = folder_with(tmp_path, LLAMA | changes)
    assert window(source, **engine) == vllms_window(source, **engine)


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {}),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", {}),
        ("ibm-granite/granite-4.0-350m", {}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"runner": "pooling"}),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", {"runner": "pooling"}),
    ],
)
def test_it_agrees_with_vllm_on_published_models(source, engine):
    assert window(source, **engine) == vllms_window(source, **engine)


def test_on_a_cpu_it_is_what_the_cache_holds(tmp_path):
    source = folder_with(tmp_path, LLAMA | {"max_position_embeddings": 131072})
    # A token takes 128 KiB, so 1 GiB is 64 blocks of 128 tokens. tests/end_to_end/swapping asks a real engine.
    assert window(source, "cpu") == 63 * 128


def test_it_is_unknown_where_only_the_engine_can_tell(tmp_path):
    source = folder_with(tmp_path, LLAMA | {"max_position_embeddings": 131072, "sliding_window": 512})
    assert window(source, "cpu") is None
    assert window(source, "gpu", max_model_len="auto") is None
    assert window(folder_with(tmp_path, {"rope_scaling": 3, "n_positions": 5})) is None
