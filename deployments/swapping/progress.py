"""This module follows a pool from its first request to its first ready replica, for the status."""

from dataclasses import dataclass

from deployments.cluster.applications import name_in_pool_key
from deployments.cluster.node_supply import Supply
from deployments.cluster.swap_patches import ServePool
from deployments.swapping.activity import PoolActivity
from deployments.swapping.messages import SwapState
from deployments.swapping.occupancy import OUTDATED
from deployments.swapping.wants import Wants
from gateway.swapping.planner import Plan


@dataclass
class Progress:
    _asked_at: float | None = None
    _turn_came_at: float | None = None
    _swaps: int = 0
    _last_swap_s: float | None = None

    def state(
        self, pool: ServePool, activity: PoolActivity, wants: Wants, decided: Plan, supply: Supply, now: float
    ) -> SwapState:
        is_ready = any(replica.state == "ready" for replica in pool.replicas)
        is_without_room = any(claim.pool == pool.key for claim in decided.without_room)
        waits_for_node = is_without_room or any(claim.pool == pool.key for claim in decided.asks_for_node)
        is_waiting = waits_for_node or pool.key in decided.waits_for
        has_turn = pool.key in decided.swapping_in or (pool.target > 0 and not is_waiting)

        if is_ready:
            self._note_ready(wants, now)
        elif not has_turn:
            self._turn_came_at = None
        elif self._turn_came_at is None:
            self._turn_came_at = now

        waited_s = None
        if is_ready or not (activity.has_calls or has_turn or is_waiting):
            self._asked_at = None
        else:
            self._asked_at = self._asked_at or now
            waited_s = round(now - self._asked_at, 1)

        in_the_way = {name_in_pool_key(key.removesuffix(OUTDATED)) for key in decided.waits_for.get(pool.key, ())}
        return SwapState(
            waited_s=waited_s,
            waits_for=sorted(in_the_way),
            is_waiting=is_waiting and not is_ready,
            lacks_room=is_without_room and not is_ready and supply is not Supply.GROWING,
            swaps=self._swaps,
            last_swap_s=self._last_swap_s,
            failure=wants.failure,
            is_resting=wants.is_resting(now) and not is_ready,
        )

    def _note_ready(self, wants: Wants, now: float) -> None:
        wants.failure = None
        if self._turn_came_at is not None:
            self._swaps += 1
            self._last_swap_s = round(now - self._turn_came_at, 1)
            self._turn_came_at = None
