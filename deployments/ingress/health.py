"""What an ingress says of itself: at `/health`, and for `raygate status`."""

from typing import TYPE_CHECKING

from deployments.ingress.models.local import GenerativeModel, LocalModel
from deployments.status import IngressReport, ModelReport, UpstreamReport
from gateway.access.keys import Key
from gateway.conversation import Json
from gateway.errors import GatewayError, shutting_down

if TYPE_CHECKING:
    from deployments.ingress.service import Service

_CONTROLLER_WAIT_S = 1


def own_problems(service: "Service") -> list[str]:
    """Why this ingress could serve no model at all."""
    problems = [shutting_down().message if service.is_draining else None, service.adapter.problem]
    return [each for each in problems if each]


async def health_report(service: "Service", key: Key) -> Json:
    """The status is the whole gateway's. The rest names only the models that the key may use."""
    replicas, warnings = service.runtime.replicas, []
    try:
        counts = await replicas.read(_CONTROLLER_WAIT_S)
    except GatewayError as error:  # requests need no controller, so its last word stands
        counts = replicas.last
        warnings.append(f"{error.message} The counts of replicas may be out of date.")
    problems = []
    for name, model in service.local.in_use.items():
        if name in service.local.being_added:
            continue
        if not isinstance(model, LocalModel):
            problems.append(model.refusal().message if key.may_use(name) else "A model is down.")
        elif counts[name].wanted and not counts[name].ready:
            problems.append(model.why_down(counts[name], key))
    problems += own_problems(service)
    own = {name: model for name, model in service.local.in_use.items() if key.may_use(name)}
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
    warnings += [
        f"Model '{name}': {warning}"
        for name, model in own.items()
        if isinstance(model, GenerativeModel)
        for warning in model.chat.warnings
    ]
    return report | {"warnings": warnings} if warnings else report


def ingress_report(service: "Service") -> IngressReport:
    activities, local = service.activities, service.local
    models = {}
    for name, model in local.in_use.items():
        # A LoRA's requests run on its model's replicas.
        users = [name, *(lora for lora, each in service.config.adapters.items() if each.model == name)]
        loaded = model if isinstance(model, LocalModel) else None
        models[name] = ModelReport(
            source=model.spec.source,
            task=loaded.spec.task if loaded else None,
            requests=sum(activities[each].requests for each in users),
            slots=loaded.last_facts.slots if loaded and loaded.last_facts else None,
            replicas=service.runtime.replicas.last[name].ready,
            is_changing=local.is_changing(name),
            problem=local.problem_of(name),
            last_failure=activities[name].last_failure,
        )
    upstreams = {
        name: UpstreamReport(
            is_resting=each.is_cooling_down,
            backends=[(backend.address, each.pool.is_resting(backend)) for backend in each.pool.backends],
            requests=activities[name].requests,
            last_failure=activities[name].last_failure,
        )
        for name, each in service.upstreams.named.items()
    }
    return IngressReport(
        models=models,
        upstreams=upstreams,
        requests=service.accounting.open_requests,
        is_draining=service.is_draining,
        config_error=service.config_error,
    )
