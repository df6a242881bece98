"""Every route that runs a model, by its kind, and the task that a local model needs for it."""

from typing import Any

from gateway.errors import GatewayError
from gateway.pooling.routes import POOLING_ROUTES
from gateway.protocols import PROTOCOLS

_RELAYED_ONLY = {"/v1/images/generations": "images", "/v1/images/edits": "image_edits"}
# Each POST path, with its kind and the request fields that it stands for.
MODEL_ROUTES: dict[str, tuple[str, dict[str, Any]]] = (
    {path: (kind, implied) for kind, each in PROTOCOLS.items() for path, implied in each.routes.items()}
    | {path: (kind, {}) for kind, each in POOLING_ROUTES.items() for path in each.paths}
    | {path: (kind, {}) for path, kind in _RELAYED_ONLY.items()}
)
TASKS: dict[str, str] = dict.fromkeys(PROTOCOLS, "generate") | {
    kind: each.task for kind, each in POOLING_ROUTES.items()
}


def protocol_of(kind: str) -> str:
    """Whose errors and heartbeats a route has."""
    return kind if kind in PROTOCOLS else POOLING_ROUTES[kind].errors_as if kind in POOLING_ROUTES else "chat"


def wrong_route(alias: str, task: str) -> GatewayError:
    paths = [path for path, (kind, _) in MODEL_ROUTES.items() if TASKS.get(kind) == task and "/v1/models/" not in path]
    listed = ", ".join(paths).replace("{model:path}", alias)
    message = f"The model '{alias}' has `task: {task}`, so it does not serve this route. It serves {listed}."
    return GatewayError(message, 400, "unsupported_route", "model")
