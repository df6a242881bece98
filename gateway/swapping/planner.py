"""The planner decides which replicas start and which stop. It keeps nothing, and is asked again at each step."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gateway.swapping.room import Need, Place, Room
from gateway.swapping.turns import Claim, Holder

# This sorts replicas so that the one which should go first comes first.
Rank = Callable[[Holder], tuple[Any, ...]]


@dataclass
class Plan:
    starts: list[tuple[Claim, Place]] = field(default_factory=list)
    stops: list[Holder] = field(default_factory=list)  # Some may be stopping already, and should be hurried.
    asks_for_node: list[Claim] = field(default_factory=list)
    waits_for: dict[str, list[str]] = field(default_factory=dict)  # the pools in the way of each pool that waits
    swapping_in: set[str] = field(default_factory=set)  # the pools whose room is being cleared
    without_room: list[Claim] = field(default_factory=list)  # which would not fit even if all gave way


def plan(room: Room, holders: list[Holder], claims: list[Claim], floors: Mapping[str, int], now: float) -> Plan:
    """`room` is what is free beside the holders. `floors` says how many replicas each pool must keep."""
    planner = _Planner(room, holders, floors, now)
    for claim in sorted(claims, key=lambda claim: (claim.urgency, claim.since)):
        planner.serve(claim)
    return planner.plan


@dataclass(frozen=True)
class _Clearing:
    """With these replicas gone, a claim would have this place."""

    victims: list[Holder]
    place: Place


class _Planner:
    """This serves the claims in order. What one claim has been promised is kept from those after it."""

    def __init__(self, room: Room, holders: list[Holder], floors: Mapping[str, int], now: float) -> None:
        self.plan = Plan()
        self._now = now
        self._all_holders = holders
        self._first_room = room
        self._first_surplus = Counter(holder.pool for holder in holders if holder.state != "stopping")
        self._first_surplus.subtract(floors)

        self._free_now = room.copy()
        self._free_soon = room.copy()  # once the replicas that are stopping for a claim have gone
        self._unpromised = list(holders)
        self._surplus = self._first_surplus.copy()
        self._ahead: list[str] = []  # the pools of the claims so far that have taken room, or been promised it

    def serve(self, claim: Claim) -> None:
        need = next(filter(self._could_ever_fit, claim.needs), None)
        if need is None:
            self.plan.without_room.append(claim)
        elif not self._start(claim, need) and not self._clear_room(claim, need):
            self._wait(claim, need)

    def _could_ever_fit(self, need: Need) -> bool:
        clearing = _clearing_for(need, self._first_room, self._all_holders, self._first_surplus, self._by_disuse)
        return clearing is not None

    def _start(self, claim: Claim, need: Need) -> bool:
        free = self._free_now.copy()
        free.keep_only_common(self._free_soon)
        place = free.find(need)
        if place is None:
            return False
        self._free_now.take(place)
        self._free_soon.take(place)
        self._ahead.append(claim.pool)
        self.plan.starts.append((claim, place))
        return True

    def _clear_room(self, claim: Claim, need: Need) -> bool:
        """Stop the replicas in the claim's way, if all of them give way now."""
        willing = [holder for holder in self._others(claim) if holder.gives_way(claim, self._now)]
        if claim.may_get_node:
            willing = [holder for holder in willing if not holder.is_busy(self._now)]
        clearing = _clearing_for(need, self._free_soon, willing, self._surplus, self._by_disuse)
        if clearing is None:
            return False

        for victim in clearing.victims:
            self._free_soon.give_back(victim.place)
            # One that stops for a reason of its own may have live streams, which only an awaited claim may hurry.
            if victim.state != "stopping" or claim.is_awaited:
                self.plan.stops.append(victim)
        self._free_soon.take(clearing.place)
        self.plan.swapping_in.add(claim.pool)
        self._promise(claim, clearing.victims)
        return True

    def _wait(self, claim: Claim, need: Need) -> None:
        if claim.may_get_node:
            self.plan.asks_for_node.append(claim)
            return

        def by_end_of_turn(holder: Holder) -> tuple[Any, ...]:
            return (max(holder.turn_ends_at(claim, self._now), self._now), *self._by_disuse(holder))

        clearing = _clearing_for(need, self._free_soon, self._others(claim), self._surplus, by_end_of_turn)
        if clearing is None:
            self._note_wait(claim, self._ahead)
        elif claim.is_awaited:
            # Otherwise smaller models could keep taking the pieces of room that a large one waits for.
            after_swap = _without(clearing.victims, self._free_soon)
            after_swap.take(clearing.place)
            self._free_soon.keep_only_common(after_swap)
            self._promise(claim, clearing.victims)
        else:
            self._note_wait(claim, [victim.pool for victim in clearing.victims])

    def _others(self, claim: Claim) -> list[Holder]:
        """Return the replicas that may give way to the claim. A pool's own must be stopping already."""
        return [holder for holder in self._unpromised if holder.pool != claim.pool or holder.state == "stopping"]

    def _promise(self, claim: Claim, victims: list[Holder]) -> None:
        for victim in victims:
            self._unpromised.remove(victim)
            if victim.state != "stopping":
                self._surplus[victim.pool] -= 1
        self._note_wait(claim, [victim.pool for victim in victims] or self._ahead)
        self._ahead.append(claim.pool)

    def _note_wait(self, claim: Claim, pools: Iterable[str]) -> None:
        self.plan.waits_for.setdefault(claim.pool, sorted(set(pools) - {claim.pool}))

    def _by_disuse(self, holder: Holder) -> tuple[Any, ...]:
        is_stopping = holder.state == "stopping"
        return (not is_stopping, holder.is_busy(self._now), holder.used_at, holder.live_at, holder.since)


def _clearing_for(need: Need, room: Room, holders: list[Holder], surplus: Counter[str], rank: Rank) -> _Clearing | None:
    """Return the way to make room whose last victim comes earliest in the ranking, or None if there is no way."""
    place = room.find(need)
    if place:
        return _Clearing([], place)

    ranked = sorted(holders, key=rank)
    if len(need.bundles) > 1:
        return _clear_in_order(need, room, ranked, surplus)

    # Each node is tried by itself, or a pool might give up its one spare replica on a node where that is of no use.
    clearings = []
    for node in room.nodes:
        if need.nodes is None or node in need.nodes:
            on_node = [holder for holder in ranked if any(part.node == node for part in holder.place)]
            clearing = _clear_in_order(need.on(node), room, on_node, surplus)
            if clearing:
                clearings.append(clearing)
    return min(clearings, key=lambda clearing: rank(clearing.victims[-1]), default=None)


def _clear_in_order(need: Need, room: Room, ranked: list[Holder], surplus: Counter[str]) -> _Clearing | None:
    """Remove replicas in order until the need fits, and then spare each one that turns out not to be in the way."""
    room = room.copy()
    surplus = surplus.copy()
    removed = []
    for holder in ranked:
        if holder.state != "stopping":
            if surplus[holder.pool] <= 0:
                continue
            surplus[holder.pool] -= 1
        room.give_back(holder.place)
        removed.append(holder)
        if room.find(need):
            break
    else:
        return None

    victims = []
    for holder in reversed(removed):
        room.take(holder.place)
        if not room.find(need):
            room.give_back(holder.place)
            victims.append(holder)
    place = room.find(need)
    assert place, "only replicas that were not in the way have been put back"
    return _Clearing(victims[::-1], place)


def _without(holders: list[Holder], room: Room) -> Room:
    cleared = room.copy()
    for holder in holders:
        cleared.give_back(holder.place)
    return cleared
