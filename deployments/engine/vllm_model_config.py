"""This module checks a model's settings against its `config.json`, with the code that its engine would run first."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import orjson
from pydantic import ValidationError
from vllm import ModelRegistry
from vllm.config import ModelConfig

from deployments.engine.vllm_arguments import engine_args, inspecting_in_process
from deployments.util.patching import replaced
from gateway.config.models import ModelSpec
from gateway.config.tasks import architecture_of
from gateway.errors import ConfigError, at_setting
from gateway.hub_files import find_file
from gateway.vllm_versions import NEWEST, installed_version, may_patch

# Only these settings are checked. The others depend on the card, which the checking machine may not have.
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
# For a model that it lacks, vLLM tries transformers and then the model's own code, and the error may come from any.
_SIGNS_OF_A_NEW_MODEL = ("are not supported for now", "does not recognize this architecture", "trust_remote_code")
_MISTRAL_LARGE_4 = "MistralLarge4ForCausalLM"


class NotChecked(Exception):
    """The check could not be made, and the fault may be this machine's and not the model's."""


def check_against_config(model: ModelSpec) -> None:
    settings = {name: value for name, value in model.engine.items() if name in _CHECKED}
    runner = "pooling" if model.task in ("embed", "rerank") else "generate"
    settings = {"runner": runner} | settings

    try:
        _check_mistral_params(model)
        with _without_quantization(), inspecting_in_process():
            config = engine_args(model.source, settings).create_model_config()
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise _refusal(message, model) from None
    except ConfigError:
        raise
    except (OSError, RuntimeError, ImportError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise NotChecked(first_line) from None

    heads = config.model_arch_config.total_num_attention_heads
    size = model.engine.get("tensor_parallel_size", 1)
    if heads % size:
        problem = f"{size} does not divide the model's {heads} attention heads"
        raise ConfigError(problem, at_setting("engine", "tensor_parallel_size"))


def _check_mistral_params(model: ModelSpec) -> None:
    """Refuse Mistral Large 4 where vLLM lacks it. Its file names no architecture, and would pass for Large 3's."""
    if _MISTRAL_LARGE_4 in ModelRegistry.get_supported_archs() or "://" in model.source:
        return
    file = find_file(model.source, "params.json", revision=model.engine.get("revision"), **model.hub_options)
    if file and orjson.loads(file.read_bytes()).get("dsa"):
        raise ConfigError(_lacking(_MISTRAL_LARGE_4, has_own_code=False), at_setting("source"))


def _without_quantization() -> AbstractContextManager[Any]:
    """Leave out the check of quantization, in which vLLM asks what the card supports."""
    if not may_patch():
        return nullcontext()
    return replaced(ModelConfig, "_verify_quantization", lambda _: None)


def _lacking(architecture: str, has_own_code: bool) -> str:
    problem = (
        f"vLLM {installed_version()} does not have the architecture {architecture}. "
        f"A newer release may have it, and raygate is tested up to {NEWEST}"
    )
    if has_own_code:
        problem += ". vLLM may also be able to run the model's own code, with `engine.trust_remote_code: true`"
    return problem


def _refusal(message: str, model: ModelSpec) -> Exception:
    """Return the error for vLLM's message, under the setting that the user should change."""
    message = " ".join(message.split())
    is_about_the_card = "quantization" in message.lower() and not may_patch()
    if "failed to be inspected" in message or is_about_the_card:
        return NotChecked(message)
    if "--runner" in message:
        return ConfigError(f"this model cannot `{model.task}`", at_setting("task"))
    architecture = architecture_of(model)
    is_lacking = architecture and architecture not in ModelRegistry.get_supported_archs()
    if is_lacking and any(sign in message for sign in _SIGNS_OF_A_NEW_MODEL):
        return ConfigError(_lacking(architecture, has_own_code="trust_remote_code" in message), at_setting("source"))
    if "are not supported for now" in message:
        return ConfigError(message.partition(" Supported architectures")[0], at_setting("source"))

    short_message = message.partition(" VLLM_ALLOW_LONG_MAX_MODEL_LEN must")[0]
    for setting in ("max_model_len", "trust_remote_code", "dtype"):
        if setting in message:
            return ConfigError(short_message, at_setting("engine", setting))
    return ConfigError(short_message, at_setting("source"))
