"""How many engine workers share a node's cores.

A replica counts them as it starts, and not when its application is built. So adding a model restarts no other.
"""

import math
from typing import Any

from deployments.cluster.applications import deployed_apps, first_replicas, models_run_by, options_of
from deployments.cluster.placement import Nodes, device_for
from gateway.config.models import read_models
from gateway.errors import ConfigError


def cpu_workers_on(node: str, details: dict[str, Any], nodes: Nodes) -> int:
    """Replicas that have no node yet are taken to spread evenly."""
    workers = 0.0
    for name, app in deployed_apps(details).items():
        try:
            models = read_models({"models": models_run_by(app)})
        except ConfigError:
            continue  # not one of raygate's
        for model in (pool for each in models for pool in each.pools):
            if device_for(model, nodes) == "cpu":
                deployment = details["applications"][name]["deployments"].get(model.name, {})
                wanted = deployment.get("target_num_replicas", first_replicas(options_of(app, model.name)))
                live = [each for each in deployment.get("replicas", ()) if each["state"] != "STOPPING"]
                placed = [each["node_id"] for each in live if each.get("node_id")]
                unplaced = max(wanted - len(placed), 0) / len(nodes.resources)
                # One that is being replaced does not count beside its successor.
                workers += model.workers * (min(placed.count(node), wanted) + unplaced)
    return math.ceil(workers)
