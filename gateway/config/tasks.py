"""This module works out a model's task from its own files. The rules agree with vLLM's, but do not import it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from gateway.config.models import ModelSpec
from gateway.conversation import Task

_RERANKERS = ("ForSequenceClassification", "ForRanking")
# As in BertModel, a bare `Model` is an encoder. These are not.
_GENERATORS = ("ChatModel", "LMHeadModel", "ChatGLMModel", "DiffusionModel")


def with_task(model: ModelSpec) -> ModelSpec:
    """Return the model, with its `task` worked out if the config has none. This may download two small files."""
    if "task" in model.model_fields_set:
        return model
    return model.model_copy(update={"task": _task_of(model)})


def _task_of(model: ModelSpec) -> Task:
    runner = model.engine.get("runner")
    conversion = model.engine.get("convert")
    if runner == "generate" or model.has_chat_settings:
        return "generate"

    architecture = architecture_of(model)
    if architecture == "WhisperForConditionalGeneration":
        return "transcribe"
    if conversion == "classify" or architecture.endswith(_RERANKERS):
        return "rerank"

    is_encoder = architecture.endswith("Model") and not architecture.endswith(_GENERATORS)
    if runner == "pooling" or conversion == "embed" or is_encoder or b"Pooling" in read_file(model, "modules.json"):
        return "embed"
    return "generate"


def architecture_of(model: ModelSpec) -> str:
    """Return the class that the model's config.json names, or "" if it names none."""
    return str(next(iter(config_of(model).get("architectures") or ()), ""))


def config_of(model: ModelSpec) -> dict[str, Any]:
    """Return the model's config.json, with the overrides that its settings give."""
    return _object(read_file(model, "config.json")) | _object(model.engine.get("hf_overrides"))


def read_file(model: ModelSpec, name: str) -> bytes:
    """Return one of the model's files, or no bytes if it has none. Loading the model reports a wrong source."""
    source = str(model.engine.get("hf_config_path", model.source))
    revision = model.engine.get("revision")
    with suppress(OSError, ValueError):
        if Path(source).is_dir():
            return Path(source, name).read_bytes()
        found = hf_hub_download(source, name, revision=revision and str(revision), **model.hub_options)
        return Path(found).read_bytes()
    return b""


def _object(value: Any) -> dict[str, Any]:
    if isinstance(value, str | bytes):
        with suppress(ValueError):
            value = json.loads(value)  # unlike orjson, it takes `Infinity`
    if isinstance(value, dict):
        return value
    return {}
