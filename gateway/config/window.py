"""This module works out a model's context length from its files, by vLLM's rules, for when no engine runs."""

import json
from typing import Any

from gateway.config.models import ModelSpec
from gateway.config.numbers import read_amount
from gateway.config.tasks import config_of, read_file

_LENGTHS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_TEXT_PARTS = ("text_config", "llm_config", "language_config")
# With these kinds of RoPE, the config's length has the scaling in it already.
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_SIGNS_OF_OTHER_LAYERS = ("mamba", "ssm", "linear_", "hybrid", "kv_lora_rank", "multi_query", "chunk_size")
_CPU_BLOCK_TOKENS = 128

Config = dict[str, Any]


def window_of(model: ModelSpec, settings: dict[str, Any], device: str) -> int | None:
    """Return the window of an engine with these settings, or None if only the engine can know. This may download."""
    given = read_amount(settings.get("max_model_len"))
    if given:
        return given

    try:
        return _from_files(model, settings, device)
    except (AttributeError, TypeError, ValueError):  # The config has a form that only its model's code can read.
        return None


def _from_files(model: ModelSpec, settings: dict[str, Any], device: str) -> int | None:
    config = _text_config(model)
    own = _own_length(model, config)
    fits_to_cache = "max_model_len" in settings  # it is `auto` or -1
    if own is None or not fits_to_cache or model.task != "generate":
        return own
    if device != "cpu":
        return None
    return _within_cpu_cache(own, config, settings)


def _text_config(model: ModelSpec) -> Config:
    config = config_of(model) or _json_of(model, "params.json")
    for part in _TEXT_PARTS:
        if isinstance(config.get(part), dict):
            return {"model_type": config.get("model_type")} | dict(config[part])
    return config


def _own_length(model: ModelSpec, config: Config) -> int | None:
    if model.task != "generate":
        for_sentences = _json_of(model, "sentence_bert_config.json").get("max_seq_length")
        if for_sentences:
            return int(for_sentences)

    lengths = [config[name] for name in _LENGTHS if isinstance(config.get(name), int)]
    length: float = config.get("model_max_length") or min(lengths, default=0)
    if not length:
        return None
    if model.task != "generate" and config.get("position_embedding_type") == "absolute":
        length = min(length, _json_of(model, "tokenizer_config.json").get("model_max_length", length))
    if model.engine.get("disable_sliding_window") and config.get("sliding_window"):
        length = min(length, config["sliding_window"])

    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type")
    if kind in ("su", "longrope"):
        return int(config.get("original_max_position_embeddings", length))
    if kind not in _ALREADY_SCALED and "gemma3" not in str(config.get("model_type")):
        length *= rope.get("factor") or 1
    return int(length)


def _within_cpu_cache(own: int, config: Config, settings: dict[str, Any]) -> int | None:
    """Return as much of the length as the cache holds."""
    cache_bytes = read_amount(settings.get("kv_cache_memory_bytes"))
    heads = config.get("num_attention_heads") or config.get("n_head")
    width = config.get("hidden_size") or config.get("n_embd")
    layers = config.get("num_hidden_layers") or config.get("n_layer")
    if not (cache_bytes and heads and width and layers):
        return None

    number_bytes = 4 if settings.get("dtype") in ("float32", "float") else 2
    head_size = config.get("head_dim") or width // heads
    token_bytes = 2 * layers * (config.get("num_key_value_heads") or heads) * head_size * number_bytes
    blocks = cache_bytes // (token_bytes * _CPU_BLOCK_TOKENS) - 1  # vLLM keeps one block for itself
    held = int(blocks * _CPU_BLOCK_TOKENS)
    if held >= own:
        return own
    if _keeps_less(config):
        return None
    return held


def _keeps_less(config: Config) -> bool:
    """Say whether some layers may keep less than a key and a value for each token."""
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        return True
    has_sliding_window = config.get("sliding_window") and config.get("use_sliding_window") is not False
    return bool(has_sliding_window) or any(sign in name for name in config for sign in _SIGNS_OF_OTHER_LAYERS)


def _json_of(model: ModelSpec, name: str) -> Config:
    try:
        return dict(json.loads(read_file(model, name)))
    except (ValueError, TypeError):
        return {}
