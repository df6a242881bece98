"""An ingress and the scheduler exchange these. The functions here run in Serve's controller."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Call(NamedTuple):
    """This is a call of an ingress to one of a pool's replicas."""

    pool: str
    replica: str | None  # that the router has chosen
    is_live: bool


@dataclass(frozen=True)
class SwapState:
    """This is what the scheduler knows of a pool that gives way."""

    waited_s: float | None = None  # since it was asked for, while it has no ready replica
    waits_for: list[str] = field(default_factory=list)  # the models in its way
    is_waiting: bool = False  # for its turn or for a node, as opposed to starting
    lacks_room: bool = False  # even if all others gave way, and no node is on its way
    swaps: int = 0  # how often it has been loaded
    last_swap_s: float | None = None  # from when its turn came until its replica was ready
    failure: str | None = None  # of its last starts
    is_resting: bool = False  # after those, so that requests for it should not wait


def report_calls(controller: object, ingress: str, open_calls: set[Call], ended_calls: set[Call]) -> None:
    """Tell the scheduler of an ingress's calls. The first report starts the scheduler, also in a new controller."""
    from deployments.swapping.scheduler import Scheduler

    Scheduler.running().hear(ingress, open_calls, ended_calls)


def swap_states(controller: object) -> dict[str, SwapState]:
    from deployments.swapping.scheduler import Scheduler

    if Scheduler.instance is None:
        return {}
    return Scheduler.instance.states
