"""A `Room` is what the nodes have free, counted as Ray counts it."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

GPU = "GPU"
# Ray gives every node one of each resource that begins like this. Serve limits the replicas on a node with one.
IMPLICIT = "node:__internal_implicit_resource_"
_ROUNDING = 1e-6

Resources = Mapping[str, float]
_unused_cards = (f"unused-{number}" for number in itertools.count())


@dataclass(frozen=True)
class Need:
    """This is what one replica needs. Each bundle must fit on one node."""

    bundles: tuple[Resources, ...]
    nodes: frozenset[str] | None = None  # those that it may use, or None for all

    def on(self, node: str) -> "Need":
        return Need(self.bundles, frozenset({node}))


class Part(NamedTuple):
    """This is what a replica holds on one node."""

    node: str
    resources: Resources
    card: str | None = None  # of a share of one GPU


Place = tuple[Part, ...]


def is_share(resources: Resources) -> bool:
    return 0 < resources.get(GPU, 0) < 1


class Room:
    def __init__(self, free: Mapping[str, Resources]) -> None:
        """`free` has each node's resources, of which the GPUs are whole cards."""
        self._free = {node: dict(resources) for node, resources in free.items()}
        self._shared: dict[str, dict[str, float]] = {node: {} for node in free}  # how much of each card is taken

    @property
    def nodes(self) -> list[str]:
        return list(self._free)

    def copy(self) -> "Room":
        room = Room(self._free)
        room._shared = {node: dict(cards) for node, cards in self._shared.items()}
        return room

    def take(self, place: Place) -> None:
        for part in place:
            self._add(part, -1)

    def give_back(self, place: Place) -> None:
        for part in place:
            self._add(part, 1)

    def keep_only_common(self, other: "Room") -> None:
        """Keep only what is free in the other room too."""
        for node, free in self._free.items():
            for name in free.keys() | other._free[node].keys():
                free[name] = min(self._amount(node, name), other._amount(node, name))
            ours = self._shared[node]
            theirs = other._shared[node]
            # A card that is shared in only one of the rooms may be taken whole in the other.
            for card in sorted(ours.keys() | theirs.keys()):
                ours[card] = max(ours.get(card, 1), theirs.get(card, 1))

    def find(self, need: Need) -> Place | None:
        """Return a place for the replica, or None if there is none. This takes nothing."""
        nodes = [node for node in self._free if need.nodes is None or node in need.nodes]
        parts: list[Part] = []
        for bundle in need.bundles:
            part = self._best_part(bundle, nodes)
            if part is None:
                break
            self._add(part, -1)
            parts.append(part)
        self.give_back(tuple(parts))
        if len(parts) < len(need.bundles):
            return None
        return tuple(parts)

    def part_on(self, node: str, bundle: Resources) -> Part:
        """Return the bundle on that node, whether or not it fits. A share gets the fullest card that can hold it."""
        if not is_share(bundle):
            return Part(node, bundle)
        shared = self._shared.get(node, {})
        roomy = [card for card, taken in shared.items() if taken + bundle[GPU] <= 1 + _ROUNDING]
        card = max(roomy, key=shared.__getitem__, default=None)
        return Part(node, bundle, card or next(_unused_cards))

    def _best_part(self, bundle: Resources, nodes: Iterable[str]) -> Part | None:
        """Return the bundle on the node with the fewest free cards, so that whole nodes stay free."""
        parts = [self.part_on(node, bundle) for node in nodes]
        fitting = [part for part in parts if self._fits(part)]
        return min(fitting, key=lambda part: self._amount(part.node, GPU), default=None)

    def _fits(self, part: Part) -> bool:
        needed = dict(part.resources)
        if part.card in self._shared[part.node]:
            del needed[GPU]
        return all(amount <= self._amount(part.node, name) + _ROUNDING for name, amount in needed.items() if amount)

    def _amount(self, node: str, name: str) -> float:
        if name in self._free[node]:
            return self._free[node][name]
        if name.startswith(IMPLICIT):
            return 1
        return 0

    def _add(self, part: Part, sign: int) -> None:
        if part.node not in self._free:  # it has died, or is being drained
            return
        for name, amount in part.resources.items():
            if name == GPU and part.card:
                self._add_share(part.node, part.card, sign * amount)
            else:
                self._free[part.node][name] = self._amount(part.node, name) + sign * amount

    def _add_share(self, node: str, card: str, amount: float) -> None:
        shared = self._shared[node]
        was_whole = card not in shared
        taken = shared.pop(card, 0) - amount
        is_whole = taken < _ROUNDING
        if not is_whole:
            shared[card] = taken
        self._free[node][GPU] = self._amount(node, GPU) + is_whole - was_whole
