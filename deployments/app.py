"""The Serve application: `import_path: deployments.app:build`."""

from collections.abc import Callable
from typing import Any

from ray import serve

from deployments.cluster.placement import CPU_SHARE, Nodes, place, resource_options
from deployments.cluster.router import router_config
from deployments.engine.replica import EngineReplica
from deployments.engine.settings import PLACES_PER_SLOT, EnginePlan
from deployments.ingress.deployment import Ingress
from deployments.util.log import logger
from gateway.config.models import INGRESS, ModelSpec, read_chat_template, read_models

__all__ = ["build"]

_LONGEST_REQUEST_S = 3600
_MAX_QUEUED_REQUESTS = 2048


def build(args: dict[str, Any]) -> serve.Application:
    """The gateway for the `models` in `args`. Raises ConfigError for a bad setting."""
    return _assemble(read_models(args), lambda _: EngineReplica)


def _assemble(models: list[ModelSpec], replica_class: Callable[[ModelSpec], type]) -> serve.Application:
    nodes = Nodes.live()
    plans = place(models, [read_chat_template(model) for model in models], nodes)
    for plan in plans:
        if shortfall := nodes.shortfall(plan):
            logger.warning("Model '%s' is waiting for more nodes: %s.", plan.model.name, shortfall)
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name=INGRESS,
        user_config={},  # without one, removing the file's would leave the old aliases in force
        max_ongoing_requests=16384,
        ray_actor_options={"num_cpus": CPU_SHARE},
        graceful_shutdown_timeout_s=_LONGEST_REQUEST_S,
        max_surge_percent=100,  # or nothing would answer while a lone ingress is replaced
    )
    app: serve.Application = ingress.bind(plans, [_engine(plan, replica_class(plan.model)) for plan in plans])
    return app


def _engine(plan: EnginePlan, replica_class: type) -> serve.Application:
    deployment = serve.deployment(
        replica_class,
        name=plan.model.name,
        max_ongoing_requests=PLACES_PER_SLOT * plan.slots,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        request_router_config=router_config(),
        graceful_shutdown_timeout_s=_LONGEST_REQUEST_S,
        health_check_period_s=1,  # this is how the controller, and so /health, learns of a death
        **resource_options(plan),
    )
    app: serve.Application = deployment.bind(plan)
    return app
