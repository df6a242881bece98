"""What the gateway says of its models: each protocol's list, and llama.cpp's `/props`."""

from datetime import UTC, datetime
from typing import Any, Literal

from gateway.conversation import Json
from gateway.preprocess.limits import ModelFacts

Style = Literal["openai", "anthropic", "gemini"]
_GEMINI_METHODS = {
    "generate": ["generateContent", "streamGenerateContent", "countTokens"],
    "embed": ["embedContent", "batchEmbedContents"],
}


def model_body(style: Style, name: str, created: int, facts: ModelFacts | None = None, task: str = "generate") -> Json:
    window = facts.window if facts else None
    if style == "anthropic":
        created_at = datetime.fromtimestamp(created, UTC).isoformat()
        head = {"id": name, "type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}
        return head | {"max_input_tokens": window, "max_tokens": window}
    if style == "gemini":
        limits = {"inputTokenLimit": window, "outputTokenLimit": window} if window else {}
        methods = _GEMINI_METHODS.get(task, [])
        return {"name": f"models/{name}", "displayName": name, "supportedGenerationMethods": methods, **limits}
    return {"id": name, "object": "model", "created": created, "owned_by": "raygate"}


def model_list_body(style: Style, models: list[Json]) -> Json:
    if style == "anthropic":
        first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
        return {"data": models, "has_more": False, "first_id": first, "last_id": last}
    return {"models": models} if style == "gemini" else {"object": "list", "data": models}


def props_body(
    name: str, facts: ModelFacts, replicas: int, chat_template: str = "", sees: bool = False
) -> dict[str, Any]:
    return {
        "default_generation_settings": {"n_ctx": facts.window, "model": name},
        "total_slots": facts.slots * replicas,
        "model_alias": name,
        "chat_template": chat_template,
        "modalities": {"vision": sees and facts.max_images > 0, "audio": False},
    }
