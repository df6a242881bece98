"""Where a model's files come from."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, Field

Source = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]  # a hub id or a folder


def hub_options(engine: dict[str, Any]) -> dict[str, Any]:
    """vLLM's `hf_token` and `download_dir`, under the names that the hub's client and transformers take."""
    return {"token": engine.get("hf_token"), "cache_dir": engine.get("download_dir")}
