"""Fetches models ahead of their replicas, so that the user sees progress and a wrong id fails at once."""

import os
from pathlib import Path

from huggingface_hub import model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from gateway.errors import ConfigError
from gateway.models import ModelSpec

_NEEDED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.py"]
_COPIES = ["[!0-9]*/*", "consolidated*"]  # the same weights in other formats, but not an embedder's 1_Pooling


def fetch(model: ModelSpec) -> None:
    if Path(model.source).exists() or "://" in model.source:
        return
    is_online = _hub_answers(model.source)
    if not is_online:
        # Replicas would retry the hub for minutes and then fail, even with the model in the cache.
        os.environ["HF_HUB_OFFLINE"] = "1"
    print(f"Fetching {model.source}" if is_online else f"The hub is out of reach: using the cached {model.source}")
    try:
        snapshot_download(
            model.source,
            revision=model.engine.get("revision"),
            cache_dir=model.engine.get("download_dir"),
            allow_patterns=_NEEDED,
            ignore_patterns=_COPIES,
            local_files_only=not is_online,
        )
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ConfigError(
            f"model '{model.name}': source: '{model.source}' is no folder, and the hub says: {reason}"
        ) from None


def _hub_answers(source: str) -> bool:
    try:
        model_info(source, timeout=10)
    except (HfHubHTTPError, HFValidationError):
        return True  # the download reports it
    except Exception:
        return False
    return True
