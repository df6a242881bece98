"""Fetches models ahead of their replicas, so that the user sees progress and a wrong id fails at once."""

from pathlib import Path

from huggingface_hub import snapshot_download

from gateway.config import ModelSpec
from gateway.errors import ConfigError

_NEEDED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.py"]
_COPIES = ["*/*", "consolidated*"]  # the same weights in other formats


def fetch(model: ModelSpec) -> None:
    if Path(model.source).exists() or "://" in model.source:
        return
    print(f"Fetching {model.source}")
    try:
        snapshot_download(
            model.source,
            revision=model.engine.get("revision"),
            cache_dir=model.engine.get("download_dir"),
            allow_patterns=_NEEDED,
            ignore_patterns=_COPIES,
        )
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ConfigError(
            f"model '{model.name}': source: '{model.source}' is no folder, and the hub says: {reason}"
        ) from None
