"""Whether a new replica can start while the one that it replaces still runs."""

from contextlib import suppress
from dataclasses import replace

import ray

from deployments.cli.capacity import Demand, demand_of, demands_of, fits
from deployments.cli.doctor.host import memory_of_replica
from deployments.cli.hub import look_up
from deployments.cli.repos import repos_of
from deployments.cli.running import Running, models_of
from deployments.cli.serve_file import ServeFile
from deployments.cluster.applications import model_app, options_of
from deployments.cluster.placement import Nodes, place
from deployments.cluster.ray_internals import free_memory_bytes
from gateway.config.models import PREFILL, ModelSpec
from gateway.errors import ConfigError


class Room:
    def __init__(self, file: ServeFile, running: Running, is_local: bool) -> None:
        self._file, self._is_local, self._nodes = file, is_local, Nodes.live()
        self._wanted = {each.plan.model.name: each for each in demands_of(file, self._nodes)}
        self._now: dict[str, Demand] = {}
        for name, settings in models_of(running.apps.get(file.name, {})).items():
            app = own if (own := model_app(file.name, name)) in running.apps else file.name
            with suppress(ConfigError):  # then it has no replica
                for pool in ModelSpec.read(settings, "").pools:
                    demand = demand_of(place([pool], [None], self._nodes)[0], options_of(running.apps[app], pool.name))
                    self._now[pool.name] = replace(demand, replicas=running.replicas_of(app, pool.name))

    def beside(self, changed: list[str], removed: list[str]) -> bool:
        """Whether all that the file adds, and the successors of `changed`, fit beside what runs of both lists."""
        changed = [*changed, *(name + PREFILL for name in changed if name + PREFILL in self._now.keys() & self._wanted)]
        removed = [*removed, *(name + PREFILL for name in removed)]
        added = [each for name, each in self._wanted.items() if name not in self._now]
        successors = [self._wanted[name] for name in changed]
        staying = [each for name, each in self._now.items() if name in self._wanted or name in removed]
        leaving = [each for each in self._now.values() if each not in staying]
        # One successor is enough, since each that is ready frees the GPUs of an old replica.
        new = [*added, *(replace(each, replicas=1) for each in successors)]
        free = ray.available_resources().get("GPU", 0) + _gpus(leaving)  # other programs may hold some
        has_gpus = fits([*staying, *new], self._nodes) and round(_gpus(new), 4) <= round(free, 4)
        return has_gpus and (not self._is_local or self._memory([*added, *successors]) <= free_memory_bytes())

    def _memory(self, demands: list[Demand]) -> float:
        """That of replicas on this machine's CPU."""
        needed = 0.0
        for demand in demands:
            if demand.plan.device == "cpu":
                repos = [repo for repo in repos_of(self._file) if demand.plan.model in repo.model.pools]
                weights = sum(look_up(repo).weight_bytes for repo in repos if repo.kind in ("model", "draft"))
                needed += demand.replicas * memory_of_replica(demand.plan.model.workers, weights)
        return needed


def _gpus(demands: list[Demand]) -> float:
    return sum(each.gpus * each.replicas for each in demands)
