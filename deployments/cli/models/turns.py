"""This module says which of the models with `min: 0` can run together, and refuses one that can never run."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from deployments.cli.config.serve_file import ServeFile
from deployments.cli.models.capacity import Footprint, fits, footprints_of
from deployments.cli.models.hub import Listing, look_up
from deployments.cli.models.repos import repos_of
from deployments.cli.sizes import size
from deployments.cluster.applications import first_replicas, options_of
from deployments.cluster.placement import CPU_SHARE, Nodes
from deployments.engine.memory import ENGINE_MEMORY, memory_at_start, memory_for_replicas, memory_of_replica
from gateway.config.models import INGRESS
from gateway.errors import ConfigError, at_model
from gateway.swapping.room import GPU, Need, Resources, Room

_ADVICE = "Give it or the others less, such as a share of a GPU, or let more models give way with `min: 0`"


def gives_way(file: ServeFile) -> bool:
    """Say whether any of the file's models does."""
    return any(_least(file.options_of(pool)) == 0 for pool in file.pools)


def is_for_other_machines(file: ServeFile, nodes: Nodes) -> bool:
    """Say whether the file names GPUs that these nodes do not have at all, or starts more than they hold."""
    footprints = footprints_of(file, nodes)
    lacks_kind = any(footprint.pieces and not nodes.gpus_for(footprint.model) for footprint in footprints)
    return lacks_kind or not fits(footprints, nodes)


def check_turns(file: ServeFile, nodes: Nodes, can_grow: bool) -> None:
    if not gives_way(file):
        return
    turns = _Turns(file, nodes)
    runnable = []
    for footprint in turns.giving_way:
        obstacle = turns.obstacle_of(footprint)
        if obstacle is None:
            runnable.append(footprint)
        elif can_grow:
            print(f"Model '{footprint.model.name}' needs a node that the cluster has yet to add: {obstacle}.")
        else:
            raise ConfigError(f"it can never run: {obstacle}. {_ADVICE}", at_model(footprint.model.name))
    if len(runnable) > 1:
        print("\n  ".join(turns.description(runnable)))


class _Turns:
    def __init__(self, file: ServeFile, nodes: Nodes) -> None:
        self._file = file
        self._nodes = nodes
        self._staying: list[Footprint] = []
        self.giving_way: list[Footprint] = []
        for footprint in footprints_of(file, nodes):
            least = _least(file.options_of(footprint.model))
            if least:
                self._staying.append(replace(footprint, replicas=min(least, footprint.replicas)))
            else:
                self.giving_way.append(replace(footprint, replicas=1))

        on_cpu = [footprint for footprint in (*self._staying, *self.giving_way) if footprint.plan.device == "cpu"]
        self._listings = {footprint.model.name: _listing_of(file, footprint) for footprint in on_cpu}

    def obstacle_of(self, footprint: Footprint) -> str | None:
        """Return why a replica would not fit even if all others gave way."""
        shortfall = self._nodes.shortfall(footprint.plan) or self._lack_of_memory(footprint)
        if shortfall or self._hold([footprint], with_estimates=False):
            return shortfall
        needed = ", ".join(f"{amount:g} {name}" for name, amount in footprint.bundles[-1].items())
        if not self._staying:
            return f"no node has {needed} free beside the gateway"
        return f"no node has {needed} free beside {_names(self._staying)}"

    def description(self, footprints: list[Footprint]) -> list[str]:
        if self._hold(footprints):
            return [f"All {len(footprints)} models with `min: 0` can run together."]

        smallest_first = sorted(footprints, key=self._size)
        counts = {self._how_many_fit(smallest_first), self._how_many_fit(smallest_first[::-1])}
        at_once = " to ".join(map(str, sorted(counts)))
        lines = [f"The {len(footprints)} models with `min: 0` take turns, {at_once} at a time."]
        if counts == {1}:
            return lines
        for footprint in footprints:
            others = [other for other in footprints if other is not footprint]
            rivals = [other for other in others if not self._hold([footprint, other])]
            if rivals == others:
                lines.append(f"'{footprint.model.name}' runs with none of the others.")
            elif rivals:
                lines.append(f"'{footprint.model.name}' does not run with {_names(rivals)}.")
        if len(lines) == 1:
            lines.append("Any two of them can run together.")
        return lines

    def _how_many_fit(self, footprints: list[Footprint]) -> int:
        fitted = footprints[:1]
        for footprint in footprints[1:]:
            if not self._hold([*fitted, footprint]):
                break
            fitted.append(footprint)
        return len(fitted)

    def _size(self, footprint: Footprint) -> tuple[float, ...]:
        return (footprint.gpus, footprint.bundles[0].get("CPU", 0), self._memory_of(footprint))

    def _hold(self, footprints: list[Footprint], with_estimates: bool = True) -> bool:
        """Say whether the nodes hold these beside the replicas that stay. GPUs are packed apart from the rest."""
        everything = [*self._staying, *footprints]
        if not fits(everything, self._nodes):
            return False

        bundles = self._of_ingresses()
        for footprint in sorted(everything, key=self._size, reverse=True):
            first, *others = [_without_gpus(bundle) for bundle in footprint.bundles]
            if with_estimates:
                first[ENGINE_MEMORY] = self._memory_of(footprint)
            bundles += [first, *others] * footprint.replicas

        free = {}
        for index, node in enumerate(self._nodes.resources):
            free[str(index)] = node | {ENGINE_MEMORY: memory_for_replicas(node)}
        hardest_first = sorted(bundles, key=lambda bundle: (len(bundle), bundle.get("CPU", 0)), reverse=True)
        return Room(free).find(Need(tuple(hardest_first))) is not None

    def _of_ingresses(self) -> list[Resources]:
        options = options_of(self._file.apps[self._file.name], INGRESS)
        cores = (options.get("ray_actor_options") or {}).get("num_cpus", CPU_SHARE)
        return [{"CPU": cores}] * first_replicas(options)

    def _memory_of(self, footprint: Footprint) -> float:
        if footprint.plan.device != "cpu":
            return 0
        listing = self._listings[footprint.model.name]
        weight_bytes = listing.weight_bytes if listing else 0
        return footprint.bundles[0].get("memory") or memory_of_replica(footprint.plan, weight_bytes)

    def _lack_of_memory(self, footprint: Footprint) -> str | None:
        """Return a reason only if the weights alone are too large, since the rest is an estimate."""
        listing = self._listings.get(footprint.model.name)
        if listing is None:
            return None
        loaded = listing.weight_bytes
        if footprint.plan.settings["dtype"] == "float32" and not listing.is_float32:
            loaded *= 2
        largest = max(map(memory_at_start, self._nodes.resources))
        if loaded > largest > 0:
            return f"its weights take {size(loaded)} on a CPU, and the largest node has {size(largest)} of memory"
        return None


def _least(options: dict[str, object]) -> int:
    scaling = options.get("autoscaling_config")
    if isinstance(scaling, dict):
        return int(scaling.get("min_replicas", 1))
    return max(first_replicas(options), 1)


def _listing_of(file: ServeFile, footprint: Footprint) -> Listing | None:
    for repo in repos_of(file):
        if repo.kind == "model" and footprint.model in repo.model.pools:
            with suppress(ConfigError):  # The nodes may have a folder or a token that this machine lacks.
                return look_up(repo)
    return None


def _without_gpus(bundle: Resources) -> dict[str, float]:
    return {name: amount for name, amount in bundle.items() if name != GPU and not name.startswith("accelerator_type:")}


def _names(footprints: Iterable[Footprint]) -> str:
    return ", ".join(f"'{footprint.model.name}'" for footprint in footprints)
