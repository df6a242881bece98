"""This module works out whether a new replica can start while the one that it replaces still runs."""

from contextlib import suppress
from dataclasses import replace

import ray

from deployments.cli.changes.running import Running, models_of
from deployments.cli.config.serve_file import ServeFile
from deployments.cli.models.capacity import Footprint, fits, footprint_of, footprints_of, total_gpus
from deployments.cli.models.hub import look_up
from deployments.cli.models.repos import repos_of
from deployments.cluster.applications import model_app, options_of
from deployments.cluster.placement import Nodes
from deployments.cluster.ray_internals import free_memory_bytes
from deployments.engine.memory import memory_of_replica
from gateway.config.models import PREFILL, ModelSpec
from gateway.errors import ConfigError


class Room:
    """The room is the cluster's GPUs, and this machine's memory if the cluster is local. The plan consults it."""

    def __init__(self, file: ServeFile, running: Running, is_local: bool) -> None:
        self._file = file
        self._is_local = is_local
        self._nodes = Nodes.live()
        self._wanted = {footprint.model.name: footprint for footprint in footprints_of(file, self._nodes)}
        self._now = _running_footprints(file.name, running, self._nodes)

    def beside(self, changed: list[str], removed: list[str]) -> bool:
        """Return whether the file's models, and the successors of `changed`, fit beside the replicas of `removed`."""
        changed_pools = _pools_of(changed)
        removed_pools = _pools_of(removed)
        peak = []
        for pool in self._wanted:
            peak += self._peak_of(pool, has_successor=pool in changed_pools)
        peak += [footprint for pool, footprint in self._now.items() if pool in removed_pools]

        # Other programs may hold some GPUs, so the free ones count too.
        usable_gpus = ray.available_resources().get("GPU", 0) + total_gpus(list(self._now.values()))
        if not fits(peak, self._nodes) or round(total_gpus(peak), 4) > round(usable_gpus, 4):
            return False
        if not self._is_local:
            return True

        needed_memory = 0.0
        for pool, footprint in self._wanted.items():
            is_starting = pool in changed_pools or pool not in self._now
            if is_starting and footprint.plan.device == "cpu":
                needed_memory += self._memory_on_cpu(footprint)
        return needed_memory <= free_memory_bytes()

    def _peak_of(self, pool: str, has_successor: bool) -> list[Footprint]:
        """Return the replicas that the pool has at the moment of the change when it holds the most GPUs."""
        wanted = self._wanted[pool]
        now = self._now.get(pool)
        if now is None:
            return [wanted]
        if not has_successor:
            return max([now], [wanted], key=total_gpus)
        # One of the other version is enough, since each successor that is ready frees the GPUs of an old replica.
        at_first = [now, replace(wanted, replicas=1)]
        at_last = [wanted, replace(now, replicas=1)]
        return max(at_first, at_last, key=total_gpus)

    def _memory_on_cpu(self, footprint: Footprint) -> float:
        weight_bytes = 0
        for repo in repos_of(self._file):
            if footprint.model in repo.model.pools and repo.kind in ("model", "draft"):
                weight_bytes += look_up(repo).weight_bytes
        return footprint.replicas * memory_of_replica(footprint.plan, weight_bytes)


def _running_footprints(gateway: str, running: Running, nodes: Nodes) -> dict[str, Footprint]:
    footprints = {}
    for name, settings in models_of(running.apps.get(gateway, {})).items():
        app = model_app(gateway, name)
        if app not in running.apps:
            app = gateway
        with suppress(ConfigError):  # a model with invalid settings has no replica
            for pool in ModelSpec.read(settings, "").pools:
                footprint = footprint_of(pool, nodes, options_of(running.apps[app], pool.name))
                footprints[pool.name] = replace(footprint, replicas=running.replicas_of(app, pool.name))
    return footprints


def _pools_of(models: list[str]) -> set[str]:
    return set(models) | {name + PREFILL for name in models}
