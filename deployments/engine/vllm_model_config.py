"""A model's settings against its `config.json`, by the code that its engine would run first."""

from unittest.mock import patch

from pydantic import ValidationError
from vllm.config import ModelConfig

from deployments.engine.vllm_arguments import engine_args, inspecting_in_process
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError

# The others depend on the card, which the checking machine may not have.
_CHECKED = {
    "max_model_len",
    "hf_overrides",
    "hf_config_path",
    "config_format",
    "trust_remote_code",
    "revision",
    "code_revision",
    "dtype",
    "runner",
    "convert",
    "model_impl",
    "disable_sliding_window",
    "tokenizer",
    "tokenizer_revision",
}


class NotChecked(Exception):
    """The fault may be this machine's."""


def check_against_config(model: ModelSpec) -> None:
    settings = {name: value for name, value in model.engine.items() if name in _CHECKED}
    settings = {"runner": "generate" if model.task == "generate" else "pooling"} | settings
    try:
        # Quantization is left out, since vLLM asks what the card supports.
        with patch.object(ModelConfig, "_verify_quantization"), inspecting_in_process():
            config = engine_args(model.source, settings).create_model_config()
    except ValidationError as error:
        raise _refusal(error.errors()[0]["msg"].removeprefix("Value error, "), model) from None
    except ConfigError:
        raise
    except (OSError, RuntimeError, ImportError) as error:
        raise NotChecked(str(error).strip().partition("\n")[0]) from None
    heads, size = config.model_arch_config.total_num_attention_heads, model.engine.get("tensor_parallel_size", 1)
    if heads % size:
        raise ConfigError(f"engine.tensor_parallel_size: {size} does not divide the model's {heads} attention heads")


def _refusal(message: str, model: ModelSpec) -> Exception:
    message = " ".join(message.split())
    if "failed to be inspected" in message:
        return NotChecked(message)
    if "--runner" in message:
        return ConfigError(f"task: this model cannot `{model.task}`")
    if "are not supported for now" in message:
        return ConfigError("source: " + message.partition(" Supported architectures")[0])
    setting = next((name for name in ("max_model_len", "trust_remote_code", "dtype") if name in message), None)
    message = message.partition(" VLLM_ALLOW_LONG_MAX_MODEL_LEN must")[0]
    return ConfigError(f"engine.{setting}: {message}" if setting else f"source: {message}")
