"""A pool's `Wants` follow what it is asked for from step to step, and turn that into claims for room."""

import math
from dataclasses import dataclass

from deployments.cluster.node_supply import Supply
from deployments.cluster.swap_patches import ServePool
from deployments.swapping.activity import PoolActivity
from gateway.swapping.room import Need
from gateway.swapping.turns import Claim, Urgency

# A request makes one call after another, and a client may try again. A wait goes on over such a gap.
_GAP_S = 2
# The autoscaler looks every five seconds, and shows a node as soon as it has asked for one.
_ASKING_S = 20
# A cloud may have no node to give. This leaves time for a turn and a start within the default `queue_timeout_s`.
_LONGEST_NODE_WAIT_S = 420
_WISH_LASTS_S = 2
_MOST_FAILED_STARTS = 3
_REST_S = 30


@dataclass
class Wants:
    version: str  # of the pool's settings
    since: float | None = None  # when it began to want the replica that it lacks
    asked_for_node_at: float | None = None
    failure: str | None = None
    _wanted_at: float = -math.inf
    _was_live: bool = False
    _in_use_at: float = -math.inf  # when it last had a replica or a call
    _wish: int = 0  # of Serve's autoscaler
    _wish_ends_at: float = -math.inf
    _rests_until: float = -math.inf

    def note_wish(self, pool: ServePool, replicas: int, now: float) -> None:
        """Note that Serve's autoscaler asks for more replicas. It says so once each `upscale_delay_s`."""
        scaling = pool.scaling
        lasts_s = _WISH_LASTS_S
        if pool.target:
            lasts_s += scaling.upscale_delay_s
        elif now - self._in_use_at < scaling.look_back_period_s + scaling.metrics_interval_s + _WISH_LASTS_S:
            return  # Its averages still count the requests that the pool had before it gave way.
        self._wish = replicas
        self._wish_ends_at = now + lasts_s

    def drop_wish(self) -> None:
        self._wish_ends_at = -math.inf

    def is_resting(self, now: float) -> bool:
        return now < self._rests_until

    def rests_after_failures(self, pool: ServePool, now: float) -> bool:
        """Begin a rest if its starts keep failing. Serve would try for ever, and keep the room from other models."""
        if not pool.gives_way or pool.is_deploying or pool.failed_starts < _MOST_FAILED_STARTS:
            return False
        if pool.target <= sum(replica.state == "ready" for replica in pool.replicas):
            return False
        self.failure = pool.last_failure
        self._rests_until = now + _REST_S
        return True

    def claims(
        self,
        pool: ServePool,
        activity: PoolActivity,
        needs: tuple[Need, ...],
        homeless: int,
        supply: Supply,
        now: float,
    ) -> list[Claim]:
        """Return a claim for each replica that it lacks. `homeless` of those exist already, but have no room."""
        if pool.replicas or activity.has_calls:
            self._in_use_at = now
        urgencies = self._urgencies(pool, activity, homeless, now)
        if not urgencies:
            if now - self._wanted_at > _GAP_S:
                self.since = None
            return []

        is_live = urgencies[0] <= Urgency.LIVE
        # A client does not inherit a batch's place in the line.
        if self.since is None or (is_live and not self._was_live):
            self.since = now
            self.asked_for_node_at = None
        self._wanted_at = now
        self._was_live = is_live
        may_get_node = self._may_get_node(supply, now - self.since, now)
        return [Claim(pool.key, needs, urgency, self.since, may_get_node) for urgency in urgencies]

    def note_start(self) -> None:
        """Note that its claim is met, so that its next one begins at the back of the line."""
        self._wanted_at = -math.inf

    def note_withdrawal(self, now: float) -> None:
        """Note that its replica no longer waits for a node. It asks again later, unless it has had its answer."""
        if self.asked_for_node_at is not None and now - self.asked_for_node_at < _ASKING_S:
            self.asked_for_node_at = None

    def _urgencies(self, pool: ServePool, activity: PoolActivity, homeless: int, now: float) -> list[Urgency]:
        if pool.has_given_up or self.is_resting(now):
            return []
        missing = 0
        if pool.scaling:
            wanted = int(activity.has_calls)
            if now < self._wish_ends_at:
                wanted = max(wanted, self._wish)
            missing = max(pool.within_bounds(wanted) - pool.target, 0)

        staying = sum(replica.state != "stopping" for replica in pool.replicas)
        with_room = max(staying, pool.target) - homeless
        is_being_changed = any(replica.is_outdated and replica.state != "stopping" for replica in pool.replicas)
        urgencies = []
        for index in range(homeless + missing):
            rank = with_room + index
            if rank < pool.least or (index < homeless and (is_being_changed or pool.is_deploying)):
                urgencies.append(Urgency.OWED)
            elif rank == 0 and activity.has_live_calls:
                urgencies.append(Urgency.LIVE)
            elif rank == 0 and activity.has_calls:
                urgencies.append(Urgency.BATCH)
            else:
                urgencies.append(Urgency.GROWTH)
        return urgencies

    def _may_get_node(self, supply: Supply, waited_s: float, now: float) -> bool:
        if supply is Supply.FIXED or waited_s > _LONGEST_NODE_WAIT_S:
            return False
        if supply is Supply.GROWING or self.asked_for_node_at is None:
            return True
        return now - self.asked_for_node_at < _ASKING_S
