"""A Serve file names these builders in `import_path`: `deployments.app:build` and `deployments.app:build_model`."""

from collections.abc import Callable
from typing import Any

from ray import serve

from deployments.cluster.placement import CPU_SHARE, Nodes, place, resource_options
from deployments.cluster.router import router_config
from deployments.engine.replica import EngineReplica
from deployments.engine.settings import PLACES_PER_SLOT, EnginePlan
from deployments.util.log import logger
from gateway.config.models import INGRESS, ModelSpec, read_chat_template, read_models

__all__ = ["build", "build_model"]

_LONGEST_REQUEST_S = 3600
_MAX_QUEUED_REQUESTS = 2048
# This is how the controller, and so /health, learns of a death. After three timeouts a frozen replica counts as dead.
_HEALTH_CHECKS: dict[str, Any] = {"health_check_period_s": 1, "health_check_timeout_s": 4}
_ROOT = "(root)"  # No model can have this name.

# This chooses the class of a model's replicas, so that a test can put a scripted engine in one.
ReplicaClassOf = Callable[[ModelSpec], type]


def build(args: dict[str, Any]) -> serve.Application:
    """Build the gateway, with the `models` in `args`. Raise ConfigError for a bad setting."""
    return _assemble(read_models(args), lambda _: EngineReplica)


def build_model(args: dict[str, Any]) -> serve.Application:
    """Build an application for the replicas of the `model` in `args`. `raygate render` writes its entry."""
    return _assemble_model(args, lambda _: EngineReplica)


class _Root:
    """Serve lets no application's root have a router of its own. So the model is below this, which never runs."""

    def __init__(self, model: Any) -> None:
        pass


def _assemble_model(args: dict[str, Any], replica_class_of: ReplicaClassOf) -> serve.Application:
    (model,) = read_models({"models": [args.get("model")]})
    replicas = _pools(model, _plans([model]), replica_class_of(model), max_surge_percent=100)

    at_zero = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    root = serve.deployment(_Root, name=_ROOT, autoscaling_config=at_zero, ray_actor_options={"num_cpus": 0})
    app: serve.Application = root.bind(replicas)
    return app


def _plans(models: list[ModelSpec]) -> dict[str, EnginePlan]:
    """Return the plan of every pool of the models, by its name."""
    pools: list[ModelSpec] = []
    for model in models:
        pools.extend(model.pools)

    nodes = Nodes.live()
    templates = [read_chat_template(pool) for pool in pools]
    plans = place(pools, templates, nodes)

    for plan in plans:
        logger.info("Model '%s' will run on a %s.", plan.model.name, plan.device.upper())
        shortfall = nodes.shortfall(plan)
        if shortfall:
            logger.warning("Model '%s' is waiting for more nodes: %s.", plan.model.name, shortfall)
    return {plan.model.name: plan for plan in plans}


def _assemble(models: list[ModelSpec], replica_class_of: ReplicaClassOf) -> serve.Application:
    # This is imported here, so that a model's application is built without the ingress's modules.
    from deployments.ingress.deployment import ServedIngress

    plans = _plans(models)
    ingress = serve.deployment(
        ServedIngress,
        name=INGRESS,
        user_config={},  # Without this, removing the file's would leave the old aliases in force.
        max_ongoing_requests=16384,
        ray_actor_options={"num_cpus": CPU_SHARE},
        graceful_shutdown_timeout_s=_LONGEST_REQUEST_S,
        **_HEALTH_CHECKS,
        max_surge_percent=100,  # Without this, nothing would answer while a lone ingress is replaced.
    )
    model_plans = [plans[model.name] for model in models]
    engines = [_pools(model, plans, replica_class_of(model)) for model in models]
    app: serve.Application = ingress.bind(model_plans, engines)
    return app


def _pools(model: ModelSpec, plans: dict[str, EnginePlan], replica_class: type, **options: Any) -> serve.Application:
    """Bind the model's replicas, which get the handle of its prefill pool if it has one."""
    own_pool, *prefill_pools = model.pools
    prefillers = [_engine(plans[pool.name], replica_class, **options) for pool in prefill_pools]
    return _engine(plans[own_pool.name], replica_class, *prefillers, **options)


def _engine(plan: EnginePlan, replica_class: type, *handles: Any, **options: Any) -> serve.Application:
    deployment = serve.deployment(
        replica_class,
        name=plan.model.name,
        max_ongoing_requests=PLACES_PER_SLOT * plan.slots,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        request_router_config=router_config(),
        graceful_shutdown_timeout_s=_LONGEST_REQUEST_S,
        graceful_shutdown_wait_loop_s=0.2,  # Another model may be waiting for its room, and Serve would look after 2 s.
        **_HEALTH_CHECKS,
        **resource_options(plan),
        **options,
    )
    app: serve.Application = deployment.bind(plan, *handles)
    return app
