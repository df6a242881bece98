"""The Serve application: `import_path: deployments.app:build`."""

from collections.abc import Callable
from typing import Any, Literal

import ray
from ray import serve

from deployments.engine.replica import EngineReplica
from deployments.engine.settings import EnginePlan
from deployments.ingress.deployment import Ingress
from deployments.ingress.local_model import ModelSource
from deployments.log import logger
from gateway.config import INGRESS, ModelSpec, read_chat_template, read_models
from gateway.errors import ConfigError

__all__ = ["build"]

# A token share, so that several models and the user's own deployments fit on a small machine.
_CPU_SHARE = 0.1
_LONGEST_REQUEST_S = 3600


def build(args: dict[str, Any]) -> serve.Application:
    return _assemble(read_models(args), lambda _: EngineReplica)


def _assemble(models: list[ModelSpec], replica_class: Callable[[ModelSpec], type]) -> serve.Application:
    devices = [_device_for(model) for model in models]
    cpu_workers = sum(model.workers for model, device in zip(models, devices, strict=True) if device == "cpu")
    sources = [ModelSource(model, read_chat_template(model)) for model in models]
    engines = [
        _engine(EnginePlan(source.spec, device, cpu_workers, source.chat_template), replica_class(source.spec))
        for source, device in zip(sources, devices, strict=True)
    ]
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name=INGRESS,
        user_config={},  # without one, removing the file's would leave the old aliases in force
        max_ongoing_requests=16384,
        ray_actor_options={"num_cpus": _CPU_SHARE},
        graceful_shutdown_timeout_s=_LONGEST_REQUEST_S,
    )
    app: serve.Application = ingress.bind(sources, engines)
    return app


def _engine(plan: EnginePlan, replica_class: type) -> serve.Application:
    resources: dict[str, Any] = {"num_cpus": _CPU_SHARE, "num_gpus": plan.gpus}
    if plan.model.accelerator_type:
        resources["accelerator_type"] = plan.model.accelerator_type
    deployment = serve.deployment(
        replica_class,
        name=plan.model.name,
        # The surplus waits inside the engine, so a slot that frees is filled in the next step.
        max_ongoing_requests=2 * plan.settings["max_num_seqs"],
        ray_actor_options=resources,
        graceful_shutdown_timeout_s=_LONGEST_REQUEST_S,
        health_check_period_s=1,  # this is how the controller, and so /health, learns of a death
    )
    return deployment.bind(plan)


def _device_for(model: ModelSpec) -> Literal["cpu", "gpu"]:
    if model.device != "auto":
        return model.device
    if not ray.is_initialized():
        raise ConfigError(f"model '{model.name}': device: `auto` looks at the cluster, so call ray.init() first")
    device: Literal["cpu", "gpu"] = "gpu" if ray.cluster_resources().get("GPU") else "cpu"
    logger.info("Model '%s' has `device: auto`, and goes on a %s.", model.name, device.upper())
    return device
