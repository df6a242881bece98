"""This module asks Serve's controller how many replicas each deployment has, and in what state."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ray.exceptions import RayTaskError

from deployments.cluster.applications import App, deployed_apps, model_app, models_run_by, pool_key
from deployments.cluster.node_status import Node, known_nodes, silent_among
from deployments.cluster.notes import progress_of
from deployments.cluster.placement import Nodes
from deployments.cluster.ray_internals import call_in_controller, serve_details
from deployments.cluster.shared_reading import SharedReading
from deployments.swapping.messages import SwapState, swap_states
from gateway.config.models import INGRESS, PREFILL
from gateway.errors import GatewayError, unavailable

_FRESH_S = 0.5
_RECENT_S = 5
_PROBE_PERIOD_S = 2
_TIMEOUT_S = 5
# A replica is RECOVERING while a new controller looks for it, and serves meanwhile.
_READY = ("RUNNING", "UPDATING", "PENDING_MIGRATION", "RECOVERING")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RAISED = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)): ", re.MULTILINE)


@dataclass(frozen=True)
class Replicas:
    """This is the state of one deployment's replicas at one reading."""

    ready: int
    wanted: bool  # false for a model that is scaled to zero
    nodes: int = 0
    scales: bool = False
    cluster: Nodes | None = None  # given while no replica is ready or has a node
    max_ongoing: int | None = None
    max_queued: int = -1
    target: int = 1
    stopping: int = 0
    is_changing: bool = True  # Serve has not yet reached the config
    is_deploying: bool = True  # It never has, as opposed to having lost a replica since.
    is_building: bool = False  # If so, the counts are those of an earlier reading, if there was one.
    progress: list[str] = field(default_factory=list)  # the stages so far of a replica that is starting
    app: str | None = None  # the application that has the deployment, or "" if none has it
    states: list[dict[str, Any]] = field(default_factory=list)  # each replica's id, state and node
    problem: str | None = None  # why the config cannot be reached
    node_ids: dict[str, str] = field(default_factory=dict)  # of each replica that Serve takes for ready
    lacks_node: bool = False  # Serve has long found no node for a replica
    gives_way: bool = False  # it has `min: 0`
    swap: SwapState | None = None  # of one that gives way, once the scheduler runs

    @property
    def is_taking_its_turn(self) -> bool:
        """Say whether it has no replica only because it has given way, or is being loaded for a request."""
        if self.swap is None or self.is_deploying or self.unreachable:
            return False
        return not (self.problem or self.swap.lacks_room)

    @property
    def unreachable(self) -> list[dict[str, Any]]:
        return [replica for replica in self.states if replica["state"] == "unreachable"]

    def without(self, silent: Collection[str]) -> "Replicas":
        """Return the state in which these replicas are not ready. Serve counts them until Ray gives their node up."""
        lost = self.node_ids.keys() & silent
        if not lost:
            return self
        states = []
        for replica in self.states:
            if replica["id"] in lost:
                replica = replica | {"state": "unreachable"}
            states.append(replica)
        reached = {replica: node for replica, node in self.node_ids.items() if replica not in lost}
        return replace(self, ready=self.ready - len(lost), states=states, node_ids=reached)


def _unknown() -> Replicas:
    return Replicas(0, wanted=True)


def without_replicas(counts: dict[str, Replicas], silent: Collection[str]) -> dict[str, Replicas]:
    if not silent:
        return counts
    corrected = counts.copy()  # which keeps the default for a name that it lacks
    for name in list(corrected):
        corrected[name] = corrected[name].without(silent)
    return corrected


def replicas_on(nodes: Collection[str], counts: dict[str, Replicas]) -> set[str]:
    found = set()
    for replicas in list(counts.values()):
        found |= {replica for replica, node in replicas.node_ids.items() if node in nodes}
    return found


def controller_unavailable() -> GatewayError:
    return unavailable("Serve's controller does not answer.", "controller_unavailable")


class ReplicaStatus:
    """The ingress and the commands read the deployments of one gateway through this."""

    def __init__(self, app_name: str, silent_replicas: Callable[[], set[str]] = set) -> None:
        """`silent_replicas` names those that this process's own calls have found out of reach."""
        self._app_name = app_name
        self._silent_replicas = silent_replicas
        self._controller = SharedReading(self._ask_controller)
        self._counts: dict[str, Replicas] = defaultdict(_unknown)  # as the controller gave them
        self._nodes: dict[str, Node] = {}
        self._on_silent_nodes: set[str] = set()
        self.apps: dict[str, str] = {}  # the application of each deployment
        self.config: App = {}  # the gateway's own application
        self.http_host: str | None = None  # None until the first reading

    @property
    def last(self) -> dict[str, Replicas]:
        """Return the last reading, in which no replica is ready that this process cannot reach now."""
        return without_replicas(self._counts, self.unreachable())

    def unreachable(self) -> set[str]:
        return self._on_silent_nodes | self._silent_replicas()

    async def read(self, timeout_s: float = _TIMEOUT_S) -> dict[str, Replicas]:
        """Return a fresh reading. While the controller is known to be away, this raises at once."""
        try:
            counts = await self._controller.get(_FRESH_S, timeout_s)
        except Exception as error:
            raise controller_unavailable() from error
        return without_replicas(counts, self.unreachable())

    def recent(self) -> dict[str, Replicas]:
        """Return the last reading at once, and begin another if that is old."""
        self._controller.begin(_RECENT_S)
        return self.last

    async def keep_current(self, own_node: str) -> None:
        """Keep `last` true whether or not anyone asks, since it is all there is once the head has gone."""
        node_list = SharedReading(known_nodes)
        self._controller.begin(_RECENT_S)
        while True:
            await asyncio.sleep(_PROBE_PERIOD_S)
            self._controller.begin(_RECENT_S)
            in_use = self._nodes_in_use() - {own_node}
            if not in_use <= self._nodes.keys():
                with suppress(Exception):  # the head is away, and is asked again in the next round
                    self._nodes = {node.id: node for node in await node_list.get(0, _PROBE_PERIOD_S)}
            silent = await silent_among([node for node in self._nodes.values() if node.id in in_use])
            self._on_silent_nodes = replicas_on(silent, self._counts)

    def has_models_that_give_way(self) -> bool:
        return any(replicas.gives_way for replicas in list(self._counts.values()))

    def forget(self, model: str) -> None:
        """Drop what is known under that name, since it is of an earlier model."""
        self._counts.pop(model, None)
        self.expire()

    def expire(self) -> None:
        self._controller.expire()

    def _nodes_in_use(self) -> set[str]:
        nodes: set[str] = set()
        for replicas in list(self._counts.values()):
            nodes.update(replicas.node_ids.values())
        return nodes

    def _ask_controller(self) -> dict[str, Replicas]:
        details = serve_details(_TIMEOUT_S)
        assert details, "Serve is running"

        counts: dict[str, Replicas] = defaultdict(lambda: Replicas(0, wanted=True, app=""))
        apps = dict(self.apps)  # a copy, since other threads go through it
        for app_name, app in details["applications"].items():
            for name in self._own_deployments_in(app_name, app):
                apps[name] = app_name
                if app["status"] == "DELETING":
                    # The ingress hears of the removal a moment later, and until then must not wait for the model.
                    counts.setdefault(name, Replicas(0, wanted=False, app=""))
                elif app["deployments"]:
                    counts[name] = _count(app["deployments"][name], app_name)
                else:
                    counts[name] = self._while_building(name, app_name, app)

        _add_swap_states(counts)
        self._counts = counts
        self.apps = apps
        self.config = deployed_apps(details).get(self._app_name, {})
        self.http_host = details["http_options"].get("host") or "localhost"
        return counts

    def _own_deployments_in(self, app_name: str, app: dict[str, Any]) -> list[str]:
        """Return the names of the application's deployments that belong to this gateway."""
        own = []
        for name in app["deployments"] or self._expected_in(app_name, app):
            models_app = model_app(self._app_name, name)
            decoders_app = model_app(self._app_name, name.removesuffix(PREFILL))
            if app_name in (self._app_name, models_app, decoders_app):
                own.append(name)
        return own

    def _expected_in(self, app_name: str, app: dict[str, Any]) -> list[str]:
        """Return the deployments that an application may have, when Serve lists none for it."""
        is_gateway = app_name == self._app_name
        if not is_gateway and not app_name.startswith(f"{self._app_name}-"):
            return []

        if app["status"] == "DELETING" and not is_gateway:
            # Serve has already dropped the application's config.
            return [name for name, last_app in self.apps.items() if last_app == app_name]

        models = models_run_by(app.get("deployed_app_config") or {})
        names = [str(model["name"]) for model in models if isinstance(model, dict) and "name" in model]
        return [INGRESS, *names]

    def _while_building(self, name: str, app_name: str, app: dict[str, Any]) -> Replicas:
        """Return the last known counts. While Serve builds an application it lists no replicas, though they run on."""
        problem = None
        if app["status"] == "DEPLOY_FAILED":
            problem = cause_in(app["message"])

        before = self._counts.get(name) or _unknown()
        return replace(before, is_changing=True, is_deploying=True, is_building=True, app=app_name, problem=problem)


def _count(deployment: dict[str, Any], app_name: str) -> Replicas:
    status = deployment["status"]
    options = deployment["deployment_config"]
    live = [replica for replica in deployment["replicas"] if replica["state"] != "STOPPING"]
    ready = [replica for replica in live if replica["state"] in _READY]
    node_ids = {replica.get("node_id") for replica in live} - {None}

    cluster = None
    if not node_ids:
        cluster = Nodes.live()

    return Replicas(
        ready=len(ready),
        wanted=bool(live) or status not in ("HEALTHY", "DOWNSCALING"),
        nodes=len(node_ids),
        scales=bool(options.get("autoscaling_config")),
        cluster=cluster,
        max_ongoing=options.get("max_ongoing_requests"),
        max_queued=options.get("max_queued_requests", -1),
        target=deployment["target_num_replicas"],
        stopping=len(deployment["replicas"]) - len(live),
        is_changing=status != "HEALTHY" and deployment["status_trigger"] != "AUTOSCALING",
        is_deploying=status in ("UPDATING", "DEPLOY_FAILED"),
        progress=_progress_of_start(deployment),
        app=app_name,
        states=[_state_of(replica) for replica in deployment["replicas"]],
        problem=_problem_of(deployment),
        node_ids={replica["replica_id"]: replica.get("node_id") for replica in ready},
        lacks_node=_lacks_node(deployment),
        gives_way=(options.get("autoscaling_config") or {}).get("min_replicas") == 0,
    )


def _add_swap_states(counts: dict[str, Replicas]) -> None:
    giving_way = {name: replicas for name, replicas in counts.items() if replicas.gives_way}
    if not giving_way:
        return
    try:
        states = call_in_controller(_TIMEOUT_S, swap_states)
    except RayTaskError:  # The controller cannot import raygate, which the ingress logs.
        return

    for name, replicas in giving_way.items():
        swap = states.get(pool_key(replicas.app or "", name))
        if swap:
            problem = replicas.problem
            if swap.failure and not replicas.ready:
                problem = cause_in(swap.failure)
            wanted = replicas.wanted or swap.waited_s is not None
            counts[name] = replace(replicas, swap=swap, problem=problem, wanted=wanted)


def _state_of(replica: dict[str, Any]) -> dict[str, Any]:
    return {"id": replica["replica_id"], "state": replica["state"].lower(), "node": replica.get("node_ip")}


def _progress_of_start(deployment: dict[str, Any]) -> list[str]:
    """Return the stages of the first starting replica that has noted any."""
    for replica in deployment["replicas"]:
        if replica["state"] == "STARTING":
            stages = progress_of(replica["replica_id"])
            if stages:
                return stages

    # Of Serve's notes on a slow start, only the one about resources calls for action.
    if _lacks_node(deployment):
        return [deployment["message"]]
    return []


def _lacks_node(deployment: dict[str, Any]) -> bool:
    # Serve keeps its message after the replica has found a node.
    is_unplaced = any(not replica.get("node_id") for replica in deployment["replicas"])
    return is_unplaced and "to be scheduled" in deployment["message"]


def _problem_of(deployment: dict[str, Any]) -> str | None:
    # One failed start is enough. Serve would try twice more, for a minute each, and the cause rarely changes.
    if deployment["status"] == "DEPLOY_FAILED" or "failed to start" in deployment["message"]:
        return cause_in(deployment["message"])
    return None


def cause_in(report: str) -> str:
    """Return the last exception's message, out of Serve's nested tracebacks."""
    report = _COLOUR.sub("", report)
    raised = list(_RAISED.finditer(report))
    if not raised:
        return report.strip()

    last = raised[-1]
    # The message of our own error is whole without the name of its class.
    if last[1] == "ConfigError":
        return report[last.end() :].strip()
    return report[last.start() :].strip()
