"""The scheduler runs in each step of Serve's controller, and sets the targets of the models that take turns.

It stops replicas, and lets a model's target rise only when there is room for it. Otherwise Ray would give the room to
whichever replica it found waiting. Serve still places and starts them.
"""

import time
from typing import ClassVar, Self

from deployments.cluster.draining import give_way
from deployments.cluster.node_supply import NodeSupply, Supply
from deployments.cluster.swap_patches import ServeCluster, ServePool, Start, steer
from deployments.engine.memory import ENGINE_MEMORY
from deployments.standby.roster import Roster
from deployments.swapping.activity import PoolActivity, Reports
from deployments.swapping.messages import Call, SwapState
from deployments.swapping.needs import Needs
from deployments.swapping.occupancy import OUTDATED, Occupancy, Surveying
from deployments.swapping.others import OthersUse
from deployments.swapping.progress import Progress
from deployments.swapping.wants import Wants
from deployments.util.log import logger
from gateway.swapping.planner import Plan, plan
from gateway.swapping.room import Place
from gateway.swapping.turns import Claim, Holder, Urgency


class Scheduler:
    instance: ClassVar[Self | None] = None

    def __init__(self) -> None:
        self.states: dict[str, SwapState] = {}
        self._reports = Reports()
        self._others = OthersUse()
        self._supply = NodeSupply()
        self._roster = Roster()
        self._activities: dict[str, PoolActivity] = {}
        self._wants: dict[str, Wants] = {}
        self._progress: dict[str, Progress] = {}
        self._hurried: set[str] = set()  # replicas
        self._nodes_of_starts: dict[str, list[str]] = {}  # of this step, by pool
        self._pythons: dict[str, str | None] = {}  # by pool
        self._is_steering = False
        self._has_failed = False

    @classmethod
    def running(cls) -> Self:
        if cls.instance is None:
            cls.instance = cls()
            steer(cls.instance)
        return cls.instance

    def hear(self, ingress: str, open_calls: set[Call], ended_calls: set[Call]) -> None:
        self._reports.add(ingress, open_calls, ended_calls, time.monotonic())

    # Serve's controller calls these

    def step(self, cluster: ServeCluster) -> None:
        self._is_steering = False
        self._nodes_of_starts = {}
        self._pythons = {}
        self.states = {}
        try:
            self._step(cluster, time.monotonic())
        except Exception:
            # The controller must go on with its step, which every other application depends on.
            if not self._has_failed:
                logger.exception("Models cannot give way to each other, so Serve scales them by itself.")
            self._has_failed = True
        else:
            self._has_failed = False

    def allowed(self, pool: ServePool, replicas: int) -> int:
        wants = self._wants.get(pool.key)
        if not self._is_steering or wants is None or replicas == pool.target:
            return replicas
        if replicas > pool.target:
            wants.note_wish(pool, replicas, time.monotonic())
            return max(pool.target, pool.least)

        wants.drop_wish()
        # Serve's figures lag, so it may take a pool that is in use for an idle one.
        has_own_idle_time = pool.idle_s is not None and any(replica.node for replica in pool.replicas)
        if self._activities[pool.key].has_calls or has_own_idle_time:
            return max(replicas, 1)
        return replicas

    def start_of(self, pool_key: str) -> Start:
        node = None
        if self._nodes_of_starts.get(pool_key):
            node = self._nodes_of_starts[pool_key].pop()
        return Start(node, self._pythons.get(pool_key))

    # One step

    def _step(self, cluster: ServeCluster, now: float) -> None:
        pools = cluster.pools
        if not any(pool.gives_way for pool in pools.values()):
            self._roster.dismiss_all()
            return

        supply = self._supply.now()
        self._follow(pools, now)
        for pool in pools.values():
            self._let_go_if_due(pool, now)

        needs = Needs(cluster, self._roster.weight_bytes)
        self._roster.update(cluster, needs.nodes_for, supply is not Supply.FIXED, now)
        occupancy = Surveying(cluster, needs, self._activities, now).occupancy(self._others)
        claims = []
        for key, pool in pools.items():
            homeless = len(occupancy.homeless[key])
            claims += self._wants[key].claims(pool, self._activities[key], needs.of(pool), homeless, supply, now)

        decided = plan(occupancy.room, occupancy.holders, claims, occupancy.floors, now)
        self._carry_out(decided, claims, pools, occupancy, supply, now)
        for key, pool in pools.items():
            self._pythons[key] = self._python_for(pool, needs, decided)
            if pool.gives_way:
                activity = self._activities[key]
                self.states[key] = self._progress[key].state(pool, activity, self._wants[key], decided, supply, now)
        self._is_steering = True

    def _follow(self, pools: dict[str, ServePool], now: float) -> None:
        open_calls = self._reports.open_calls(now)
        ended_calls = self._reports.take_ended_calls()
        self._activities = {key: self._activities.get(key) or PoolActivity() for key in pools}
        self._progress = {key: self._progress.get(key) or Progress() for key in pools}
        self._wants = {key: wants for key, wants in self._wants.items() if key in pools}
        self._hurried &= {replica.id for pool in pools.values() for replica in pool.replicas}
        for key, pool in pools.items():
            self._activities[key].update(pool, open_calls[key], ended_calls[key], now)
            if key not in self._wants or self._wants[key].version != pool.version:
                self._wants[key] = Wants(pool.version)

    def _let_go_if_due(self, pool: ServePool, now: float) -> None:
        """Stop the replicas of a pool that has been idle for its `idle_s`, or those that keep failing to start."""
        if self._wants[pool.key].rests_after_failures(pool, now):
            _shrink(pool, {replica.id for replica in pool.replicas if replica.state == "starting"})
        if not pool.gives_way or pool.idle_s is None or pool.is_deploying:
            return
        staying = [replica for replica in self._activities[pool.key].replicas.values() if replica.state != "stopping"]
        if staying and all(replica.state == "ready" and now - replica.used_at > pool.idle_s for replica in staying):
            logger.info("Model '%s' leaves, since it has had no request for %g s.", pool.plan.model.name, pool.idle_s)
            self._wants[pool.key].drop_wish()
            _shrink(pool, {replica.id for replica in pool.replicas})

    def _carry_out(
        self,
        decided: Plan,
        claims: list[Claim],
        pools: dict[str, ServePool],
        occupancy: Occupancy,
        supply: Supply,
        now: float,
    ) -> None:
        for holder in decided.stops:
            self._stop(pools[holder.pool.removesuffix(OUTDATED)], holder)

        # A replica that waits for a node would take the room that is being cleared for another.
        may_wait_for_nodes = not decided.swapping_in or supply is Supply.GROWING
        waiting_for_nodes = list(decided.without_room)
        if may_wait_for_nodes:
            waiting_for_nodes += decided.asks_for_node
        for claim in waiting_for_nodes:
            wants = self._wants[claim.pool]
            wants.asked_for_node_at = wants.asked_for_node_at or now

        for key, pool in pools.items():
            places = [place for claim, place in decided.starts if claim.pool == key]
            entitled = len(places) + sum(claim.pool == key for claim in waiting_for_nodes)
            homeless = occupancy.homeless[key]
            if entitled > len(homeless):
                self._grow(pool, entitled - len(homeless), places)
            elif not may_wait_for_nodes and key not in decided.swapping_in:
                owed = sum(claim.pool == key and claim.urgency is Urgency.OWED for claim in claims)
                self._withdraw(pool, occupancy, keep=max(entitled, owed), now=now)

    def _stop(self, pool: ServePool, holder: Holder) -> None:
        if holder.id in self._hurried:
            return
        self._hurried.add(holder.id)
        if holder.state != "stopping":
            logger.info("Replica %s of model '%s' gives way.", holder.id, pool.plan.model.name)
            self._wants[pool.key].drop_wish()
            _shrink(pool, {holder.id})
        for replica in pool.replicas:
            if replica.id == holder.id and holder.state != "starting":
                replica.call(give_way, holder.finishing_s)

    def _grow(self, pool: ServePool, count: int, places: list[Place]) -> None:
        if pool.scaling is None:
            return
        pool.scale_to(pool.within_bounds(pool.target + count))
        if places:
            self._wants[pool.key].note_start()
        # Ray finds the room that it counts itself, but not a node's engine memory.
        self._nodes_of_starts[pool.key] = [place[0].node for place in places if ENGINE_MEMORY in place[0].resources]

    def _withdraw(self, pool: ServePool, occupancy: Occupancy, keep: int, now: float) -> None:
        surplus = occupancy.homeless[pool.key][keep:]
        if surplus and pool.scaling:
            _shrink(pool, {replica.id for replica in surplus if replica})
            self._wants[pool.key].note_withdrawal(now)

    def _python_for(self, pool: ServePool, needs: Needs, decided: Plan) -> str | None:
        # A node that has yet to come has no standby, and may keep Python somewhere else.
        if any(claim.pool == pool.key for claim in [*decided.asks_for_node, *decided.without_room]):
            return None
        return self._roster.python_for(pool, needs.nodes_for(pool))


def _shrink(pool: ServePool, ids: set[str]) -> None:
    """Stop these replicas, and lower the pool's target so that Serve does not replace them."""
    for replica in pool.replicas:
        if replica.id in ids:
            replica.stop()
    remaining = sum(replica.state != "stopping" for replica in pool.replicas)
    pool.scale_to(pool.within_bounds(min(pool.target, remaining)))
