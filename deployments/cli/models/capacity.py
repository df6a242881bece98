"""This module works out whether the GPUs hold all the replicas that a config starts with."""

from dataclasses import dataclass
from typing import Any

from deployments.cli.config.serve_file import ServeFile
from deployments.cli.models.packing import CARD, Piece, can_pack
from deployments.cluster.applications import first_replicas
from deployments.cluster.placement import Nodes, place, resource_options
from deployments.cluster.ray_internals import replicas_at_capacity, resources_of_this_machine
from deployments.engine.driver import old_driver_message
from deployments.engine.settings import EnginePlan
from gateway.config.models import ModelSpec
from gateway.errors import ConfigError

_ACCELERATOR = "accelerator_type:"  # how the name of Ray's resource for a kind of GPU begins
_ADVICE = (
    "A replica takes whole GPUs unless its model has a share of one, such as `gpus: 0.25`. "
    "Give small models a share, start fewer replicas, or lower a parallel size."
)


@dataclass(frozen=True)
class Footprint:
    """A footprint is what the replicas of one pool take of the cluster's GPUs."""

    plan: EnginePlan
    replicas: int
    pieces: list[Piece]  # of one replica
    max_per_node: int | None
    bundles: list[dict[str, float]]  # all that Ray reserves for one replica

    @property
    def model(self) -> ModelSpec:
        return self.plan.model

    @property
    def gpus(self) -> float:
        """Return the GPUs of one replica. The file's `ray_actor_options` can make them differ from the plan's."""
        return sum(piece.size for piece in self.pieces) / CARD

    def __str__(self) -> str:
        one_replica = f"{self.gpus:g} GPU"
        if self.model.accelerator_type:
            one_replica = f"{self.gpus:g} {self.model.accelerator_type} GPU"
        if self.replicas == 1:
            return one_replica
        return f"{self.replicas} replicas of {one_replica}"


def this_machine() -> Nodes:
    """Return this machine as Ray will see it once started, so `CUDA_VISIBLE_DEVICES` counts."""
    return Nodes([resources_of_this_machine()])


def footprints_of(file: ServeFile, nodes: Nodes) -> list[Footprint]:
    return [footprint_of(pool, nodes, file.options_of(pool), file.schema.target_capacity) for pool in file.pools]


def footprint_of(
    pool: ModelSpec, nodes: Nodes, given: dict[str, Any], target_capacity: float | None = None
) -> Footprint:
    """Return a pool's footprint. Each of its deployment's `given` options replaces the built one whole, as in Serve."""
    (plan,) = place([pool], [None], nodes)
    options = resource_options(plan) | given
    replicas = replicas_at_capacity(first_replicas(options), target_capacity)
    bundles = options.get("placement_group_bundles") or [_bundle_of_actor(options["ray_actor_options"] or {})]
    return Footprint(plan, replicas, _pieces(bundles, options), options.get("max_replicas_per_node"), bundles)


def total_gpus(footprints: list[Footprint]) -> float:
    return sum(footprint.gpus * footprint.replicas for footprint in footprints)


def uses_gpu(footprints: list[Footprint]) -> bool:
    return any(footprint.plan.device == "gpu" for footprint in footprints)


def fits(footprints: list[Footprint], nodes: Nodes) -> bool:
    pieces = []
    for footprint in footprints:
        pieces += footprint.pieces * footprint.replicas
    return can_pack(pieces, nodes)


def check_gpus(file: ServeFile, nodes: Nodes, is_local: bool) -> None:
    """Refuse models that do not fit this machine, where Serve would wait in silence. Another cluster may yet grow."""
    footprints = footprints_of(file, nodes)
    report = "\n  ".join(shortfalls(footprints, nodes))
    if not is_local:
        if report:
            print(f"Some models wait for nodes:\n  {report}")
        return

    if uses_gpu(footprints):
        driver_problem = old_driver_message()
        if driver_problem:
            raise ConfigError(driver_problem)
    if report:
        raise ConfigError(f"the models do not fit the GPUs:\n  {report}")


def shortfalls(footprints: list[Footprint], nodes: Nodes) -> list[str]:
    """Return a line for each model that does not fit beside those before it in the file, then totals and advice."""
    lines: list[str] = []
    fitted: list[Footprint] = []
    for footprint in footprints:
        if not footprint.pieces:
            continue
        shortfall = _shortfall(footprint, fitted, nodes)
        if shortfall:
            lines.append(f"model '{footprint.model.name}': {shortfall}")
        else:
            fitted.append(footprint)
    if lines:
        lines += _summary(footprints, nodes)
    return lines


def _pieces(bundles: list[dict[str, float]], options: dict[str, Any]) -> list[Piece]:
    pieces = []
    for bundle in bundles:
        if bundle.get("GPU"):
            needed = frozenset(name for name, amount in bundle.items() if amount)
            pieces.append(Piece(round(bundle["GPU"] * CARD), needed - {"GPU", "CPU", "memory"}))

    if pieces and options.get("placement_group_strategy") == "STRICT_PACK":  # all go on one node
        return [Piece(sum(piece.size for piece in pieces), _resources_of(pieces))]
    return pieces


def _bundle_of_actor(actor_options: dict[str, Any]) -> dict[str, float]:
    bundle = {
        "GPU": actor_options.get("num_gpus") or 0,
        "CPU": actor_options.get("num_cpus", 1),
        "memory": actor_options.get("memory") or 0,
    }
    if actor_options.get("accelerator_type"):
        bundle[_ACCELERATOR + actor_options["accelerator_type"]] = 1
    bundle.update(actor_options.get("resources", {}))
    return {name: amount for name, amount in bundle.items() if amount}


def _resources_of(pieces: list[Piece]) -> frozenset[str]:
    resources: frozenset[str] = frozenset()
    for piece in pieces:
        resources |= piece.resources
    return resources


def _shortfall(footprint: Footprint, fitted: list[Footprint], nodes: Nodes) -> str | None:
    """Return why the pool does not fit beside those that are `fitted`, if it does not."""
    of_one_replica = nodes.shortfall(footprint.plan)
    if of_one_replica:
        return f"device: {of_one_replica}"

    if footprint.max_per_node is not None:
        most = footprint.max_per_node * len(nodes.gpus_for(footprint.model))
        if footprint.replicas > most:
            return f"max_replicas_per_node: the live nodes take {most} of its {footprint.replicas} replicas"

    no_room = f"there is no room for its {footprint}"
    if not fits([footprint], nodes):
        absent = _resources_of(footprint.pieces).difference(*_gpu_nodes(nodes))
        if absent:
            return f"{no_room}, since no GPU node has {', '.join(sorted(absent))}"
        return no_room
    if not fits([*fitted, footprint], nodes):
        others = ", ".join(f"'{other.model.name}' ({other})" for other in fitted if other.replicas)
        return f"{no_room} after placing {others}"
    return None


def _summary(footprints: list[Footprint], nodes: Nodes) -> list[str]:
    needed = total_gpus(footprints)
    gpu_nodes = _gpu_nodes(nodes)
    found = " + ".join(_gpus_of_node(resources) for resources in gpu_nodes)
    totals = f"GPUs needed: {needed:g}. GPUs found: {found or 'none'}."
    if not gpu_nodes:
        return [totals, "`raygate doctor` says why a card is not seen. To use the CPU, remove `device: gpu`."]

    is_enough = needed <= sum(resources["GPU"] for resources in gpu_nodes)
    has_shares = any(footprint.gpus % 1 != 0 for footprint in footprints)
    if is_enough and has_shares:
        totals += " A share must fit on one card."
    return [totals, _ADVICE]


def _gpu_nodes(nodes: Nodes) -> list[dict[str, float]]:
    return [resources for resources in nodes.resources if resources.get("GPU")]


def _gpus_of_node(resources: dict[str, float]) -> str:
    kinds = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    return " ".join([f"{resources['GPU']:g}", *kinds])
