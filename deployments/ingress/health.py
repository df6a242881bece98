"""What `/health` reports."""

from typing import TYPE_CHECKING

from deployments.ingress.models.local import GenerativeModel
from gateway.access.keys import Key
from gateway.conversation import Json

if TYPE_CHECKING:
    from deployments.ingress.service import Service


async def health_report(service: "Service", key: Key) -> Json:
    """The status is the whole gateway's. The rest names only the models that the key may use."""
    counts = await service.runtime.replicas.read()
    down = [model for name, model in service.local.items() if counts[name].wanted and not counts[name].ready]
    problems = [model.why_down(counts[model.name], key) for model in down]
    if not service.adapter.is_up:
        problems.append("The stream adapter is restarting.")
    own = {name: model for name, model in service.local.items() if key.may_use(name)}
    upstreams = {name: each for name, each in service.upstreams.named.items() if key.may_use(name)}
    config_error = service.config_error
    if config_error and key.models is not None:
        config_error = "The config has an error. See the gateway's log."
    report = {
        "status": "unavailable" if problems else "ok",
        "problems": problems,
        "ready_replicas": {name: counts[name].ready for name in own},
        "fast_path": service.runtime.fast_path,
        "config_error": config_error,
        "store": service.stored.state,
        "upstreams": {name: "resting" if each.is_cooling_down else "ok" for name, each in upstreams.items()},
    }
    warnings = [
        f"Model '{name}': {warning}"
        for name, model in own.items()
        if isinstance(model, GenerativeModel)
        for warning in model.chat.warnings
    ]
    return report | {"warnings": warnings} if warnings else report
