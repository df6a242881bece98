"""What the gateway says of its models: OpenAI's model list and llama.cpp's `/props`."""

from collections.abc import Iterable
from typing import Any

from gateway.preprocess.limits import ModelFacts


def model_body(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "raygate"}


def model_list_body(names: Iterable[str], created: int) -> dict[str, Any]:
    return {"object": "list", "data": [model_body(name, created) for name in names]}


def props_body(name: str, facts: ModelFacts, replicas: int, chat_template: str) -> dict[str, Any]:
    return {
        "default_generation_settings": {"n_ctx": facts.window, "model": name},
        "total_slots": facts.slots * replicas,
        "model_alias": name,
        "chat_template": chat_template,
        "modalities": {"vision": False, "audio": False},  # the readers take only text, whatever the model
    }
