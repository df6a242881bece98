"""This module turns the controller's replicas into the planner's terms: who holds which room, and what is free."""

import sys
from dataclasses import dataclass, field

from deployments.cluster.swap_patches import ServeCluster, ServePool, ServeReplica
from deployments.engine.memory import ENGINE_MEMORY
from deployments.engine.use import CARDS
from deployments.swapping.activity import PoolActivity
from deployments.swapping.needs import Needs
from deployments.swapping.others import OthersUse
from gateway.swapping.room import Part, Place, Room, is_share
from gateway.swapping.turns import Holder

# Ray may have given a replica its resources for this long before the controller learns on which node.
_PLACING_S = 20
# To the planner, the old replicas of a model that is being changed are a pool of their own, so that they can give way
# to its new ones.
OUTDATED = " (outdated)"


@dataclass
class Occupancy:
    room: Room
    holders: list[Holder] = field(default_factory=list)
    floors: dict[str, int] = field(default_factory=dict)
    # These replicas have found no room. None stands for one that Serve is about to make.
    homeless: dict[str, list[ServeReplica | None]] = field(default_factory=dict)


class Surveying:
    """This makes the `Occupancy` of one step."""

    def __init__(self, cluster: ServeCluster, needs: Needs, activities: dict[str, PoolActivity], now: float) -> None:
        self._cluster = cluster
        self._needs = needs
        self._activities = activities
        self._now = now

    def occupancy(self, others: OthersUse) -> Occupancy:
        others.note(self._cluster.nodes, self._maybe_held(), self._now)
        free = {}
        for id, node in self._cluster.nodes.items():
            free[id] = others.left_of(id, node) | {ENGINE_MEMORY: self._needs.engine_memory[id]}
        occupancy = Occupancy(Room(free))

        placed = [(pool, replica) for pool in self._pools() for replica in pool.replicas if replica.node]
        # A share's card is known once its replica is ready. The others' cards are guessed, which is best done last.
        for pool, replica in sorted(placed, key=lambda pair: CARDS not in pair[1].metadata):
            self._hold(occupancy, pool, replica, self._place_of(pool, replica, occupancy.room))
        for pool in self._pools():
            occupancy.floors[pool.key] = _floor_of(pool)
            occupancy.homeless[pool.key] = [new for new in _unplaced(pool) if not self._fit(occupancy, pool, new)]
        return occupancy

    def _pools(self) -> list[ServePool]:
        return list(self._cluster.pools.values())

    def _maybe_held(self) -> list[Part]:
        parts: list[Part] = []
        for pool in self._pools():
            for replica in pool.replicas:
                activity = self._activities[pool.key].replicas[replica.id]
                if replica.node:
                    parts += map(Part, replica.nodes_of_bundles, replica.bundles)
                elif self._now - activity.since < _PLACING_S:
                    parts += [Part(node, bundle) for node in self._needs.nodes_for(pool) for bundle in replica.bundles]
        return parts

    def _place_of(self, pool: ServePool, replica: ServeReplica, room: Room) -> Place:
        bundles = self._needs.with_memory(pool, replica.bundles)
        cards = replica.metadata.get(CARDS)
        parts = []
        for node, bundle in zip(replica.nodes_of_bundles, bundles, strict=False):
            if cards and is_share(bundle):
                parts.append(Part(node, bundle, cards[0]))
            else:
                parts.append(room.part_on(node, bundle))
        return tuple(parts)

    def _fit(self, occupancy: Occupancy, pool: ServePool, replica: ServeReplica | None) -> bool:
        """Give a replica that has no node yet the room that Ray will find for it, if there is any."""
        for need in self._needs.of(pool):
            if replica and replica.assigned_node:
                need = need.on(replica.assigned_node)
            place = occupancy.room.find(need)
            if place and replica:
                self._hold(occupancy, pool, replica, place)
            elif place:
                occupancy.room.take(place)
            if place:
                return True
        return False

    def _hold(self, occupancy: Occupancy, pool: ServePool, replica: ServeReplica, place: Place) -> None:
        of_pool = self._activities[pool.key]
        activity = of_pool.replicas[replica.id]
        name = pool.key
        if pool.gives_way and replica.is_outdated:
            name += OUTDATED
        load_s = of_pool.load_s_of(replica)
        holder = Holder(
            replica.id, name, place, replica.state, activity.since, load_s, activity.live_at, activity.used_at
        )
        occupancy.room.take(place)
        occupancy.holders.append(holder)


def _floor_of(pool: ServePool) -> int:
    if pool.gives_way:
        return 0
    is_being_changed = any(replica.is_outdated for replica in pool.replicas)
    if pool.scaling is None or is_being_changed:
        return sys.maxsize
    return pool.least


def _unplaced(pool: ServePool) -> list[ServeReplica | None]:
    staying = [replica for replica in pool.replicas if replica.state != "stopping"]
    unplaced: list[ServeReplica | None] = [
        replica for replica in staying if replica.state == "starting" and replica.node is None
    ]
    if not pool.has_given_up:
        unplaced += [None] * (pool.target - len(staying))
    return unplaced
