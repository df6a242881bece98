"""Where a model's replicas go, and whether the cluster has room for one."""

from dataclasses import dataclass
from typing import Any, Literal

import ray

from deployments.engine.settings import EnginePlan
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError

# A token share, so that several models and the user's own deployments fit on a small machine.
CPU_SHARE = 0.1
_TYPE_SHARE = 0.001  # what Ray itself takes for `accelerator_type`


@dataclass(frozen=True)
class Nodes:
    resources: list[dict[str, float]]

    @classmethod
    def live(cls) -> "Nodes":
        return cls([node["Resources"] for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else [])

    def gpus_for(self, model: ModelSpec) -> list[float]:
        """Of each node that has the right kind."""
        needed = _type_resource(model)
        return [each["GPU"] for each in self.resources if each.get("GPU") and needed.keys() <= each.keys()]

    def shortfall(self, plan: EnginePlan) -> str | None:
        """Why one replica would not fit even on idle nodes."""
        gpus = self.gpus_for(plan.model)
        have = sum(gpus) if plan.spans_nodes else max(gpus, default=0)
        if have >= plan.gpus:
            return None
        kind = f"{plan.model.accelerator_type} GPU" if plan.model.accelerator_type else "GPU"
        if plan.spans_nodes:
            return f"it needs {plan.gpus:g} {kind}, and all live nodes together have {have:g}"
        return f"it needs {plan.gpus:g} {kind} on one node, and the largest live node has {have:g}"


def place(models: list[ModelSpec], templates: list[str | None], nodes: Nodes) -> list[EnginePlan]:
    devices = [device_for(model, nodes) for model in models]
    cpu_workers = sum(model.workers for model, device in zip(models, devices, strict=True) if device == "cpu")
    return [
        EnginePlan(model, device, cpu_workers, template, device == "gpu" and _spans_nodes(model, nodes))
        for model, device, template in zip(models, devices, templates, strict=True)
    ]


def resource_options(plan: EnginePlan) -> dict[str, Any]:
    """Serve's deployment options."""
    if not plan.spans_nodes:
        kind = {"accelerator_type": plan.model.accelerator_type} if plan.model.accelerator_type else {}
        return {"ray_actor_options": {"num_cpus": CPU_SHARE, "num_gpus": plan.gpus, **kind}}
    # vLLM starts a worker in each bundle. The replica shares the first, since it must be on a worker's node.
    bundle = {"GPU": 1} | _type_resource(plan.model)
    return {
        "ray_actor_options": {"num_cpus": CPU_SHARE},
        "placement_group_bundles": [bundle | {"CPU": CPU_SHARE}, *[bundle] * (plan.model.workers - 1)],
        "placement_group_strategy": "PACK",
    }


def _type_resource(model: ModelSpec) -> dict[str, float]:
    return {f"accelerator_type:{model.accelerator_type}": _TYPE_SHARE} if model.accelerator_type else {}


def _spans_nodes(model: ModelSpec, nodes: Nodes) -> bool:
    """With no GPU node to go by, one is taken to be large enough."""
    per_node = model.gpus_per_node or max(nodes.gpus_for(model), default=model.workers)
    spans = model.workers > per_node or (model.engine.get("distributed_executor_backend") == "ray" and not model.gpus)
    if spans and model.engine.get("distributed_executor_backend", "ray") != "ray":
        raise ConfigError(f"model '{model.name}': engine.distributed_executor_backend: across nodes it must be `ray`")
    return spans


def device_for(model: ModelSpec, nodes: Nodes) -> Literal["cpu", "gpu"]:
    if model.device != "auto":
        return model.device
    if not nodes.resources:
        raise ConfigError(f"model '{model.name}': device: `auto` looks at the cluster, so call ray.init() first")
    return "gpu" if any(each.get("GPU") for each in nodes.resources) else "cpu"
