"""How many replicas each deployment has, by Serve's controller."""

import asyncio
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from deployments.cluster.applications import model_app, models_run_by
from deployments.cluster.notes import last_failure_of, progress_of
from deployments.cluster.placement import Nodes
from deployments.cluster.ray_internals import serve_details
from gateway.config.models import INGRESS, PREFILL
from gateway.errors import unavailable
from gateway.results import LastFailure

_FRESH_S, _RECENT_S = 0.5, 30
_TIMEOUT_S = 5
_READY = ("RUNNING", "UPDATING", "PENDING_MIGRATION", "RECOVERING")  # the last while a new controller finds them
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RAISED = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)): ", re.MULTILINE)


@dataclass(frozen=True)
class Replicas:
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
    is_building: bool = False  # so the counts are those of an earlier reading, if there was one
    progress: list[str] = field(default_factory=list)  # the stages so far of a replica that is starting
    app: str | None = None  # that has the deployment; "" if none has
    each: list[dict[str, Any]] = field(default_factory=list)  # a replica's id, state and node
    problem: str | None = None  # why the config cannot be reached


def _unknown() -> Replicas:
    return Replicas(0, wanted=True)


class ReplicaStatus:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        self._thread = ThreadPoolExecutor(1)  # its own, so that tokenizing cannot fail a health check
        self._reading: asyncio.Future[dict[str, Replicas]] | None = None
        self._read_at = 0.0
        self.last: dict[str, Replicas] = defaultdict(_unknown)
        self._apps: dict[str, str] = {}  # of each deployment
        self.http_host: str | None = None  # until the first reading

    async def read(self, timeout_s: float = _TIMEOUT_S) -> dict[str, Replicas]:
        """Callers share a recent reading, so that a flood of health checks does not load the controller."""
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.shield(self._reading_within(_FRESH_S))
        except Exception as error:
            raise unavailable("Serve's controller does not answer.", "controller_unavailable") from error

    def recent(self) -> dict[str, Replicas]:
        """The last reading. If that is old, another begins."""
        self._reading_within(_RECENT_S)
        return self.last

    def forget(self, model: str) -> None:
        """What is known is of an earlier model with that name."""
        self.last.pop(model, None)
        self.expire()

    def expire(self) -> None:
        self._reading = None

    async def last_failures(self, models: list[str]) -> dict[str, LastFailure | None]:
        def read() -> dict[str, LastFailure | None]:
            apps = {name: self._apps.get(name, model_app(self._app_name, name)) for name in models}
            return {name: last_failure_of(app, name) for name, app in apps.items()}

        return await asyncio.get_running_loop().run_in_executor(self._thread, read)

    def _reading_within(self, age_s: float) -> asyncio.Future[dict[str, Replicas]]:
        if self._reading is None or (self._reading.done() and time.monotonic() - self._read_at > age_s):
            self._reading = asyncio.get_running_loop().run_in_executor(self._thread, self._ask_controller)
            self._read_at = time.monotonic()
        return self._reading

    def _ask_controller(self) -> dict[str, Replicas]:
        details = serve_details()
        assert details, "Serve is running"
        counts: dict[str, Replicas] = defaultdict(lambda: Replicas(0, wanted=True, app=""))
        for app_name, app in details["applications"].items():
            problem = cause_in(app["message"]) if app["status"] == "DEPLOY_FAILED" else None
            for name in app["deployments"] or self._expected_in(app_name, app):
                own_apps = (model_app(self._app_name, each) for each in (name, name.removesuffix(PREFILL)))
                if app_name not in (self._app_name, *own_apps):
                    continue
                self._apps[name] = app_name
                if app["status"] == "DELETING":  # the ingress hears of that a moment later
                    counts.setdefault(name, Replicas(0, wanted=False, app=""))
                elif app["deployments"]:
                    counts[name] = replace(_count(app["deployments"][name]), app=app_name)
                else:  # while Serve builds a changed application it lists no deployments, though their replicas run on
                    before = self.last.get(name) or _unknown()
                    counts[name] = replace(before, is_changing=True, is_building=True, app=app_name, problem=problem)
        self.last, self.http_host = counts, details["http_options"].get("host") or "localhost"
        return counts

    def _expected_in(self, app_name: str, app: dict[str, Any]) -> list[str]:
        if app_name != self._app_name and not app_name.startswith(f"{self._app_name}-"):
            return []
        if app["status"] == "DELETING" and app_name != self._app_name:  # Serve has dropped its config already
            return [name for name, last_app in self._apps.items() if last_app == app_name]
        models = models_run_by(app.get("deployed_app_config") or {})
        names = [str(each["name"]) for each in models if isinstance(each, dict) and "name" in each]
        return [INGRESS, *names]


def _count(deployment: dict[str, Any]) -> Replicas:
    replicas = [replica for replica in deployment["replicas"] if replica["state"] != "STOPPING"]
    starting = [replica["replica_id"] for replica in replicas if replica["state"] == "STARTING"]
    status, message, options = deployment["status"], deployment["message"], deployment["deployment_config"]
    nodes = {replica.get("node_id") for replica in replicas} - {None}
    # Of Serve's notes on a slow start, only the one about resources calls for action.
    waiting = [message] if "to be scheduled" in message else []
    # Serve would try a replica twice more, for a minute each, and the cause rarely changes.
    has_failed = status == "DEPLOY_FAILED" or "failed to start" in message
    return Replicas(
        ready=sum(replica["state"] in _READY for replica in replicas),
        wanted=bool(replicas) or status not in ("HEALTHY", "DOWNSCALING"),
        nodes=len(nodes),
        scales=bool(options.get("autoscaling_config")),
        cluster=None if nodes else Nodes.live(),
        max_ongoing=options.get("max_ongoing_requests"),
        max_queued=options.get("max_queued_requests", -1),
        target=deployment["target_num_replicas"],
        stopping=len(deployment["replicas"]) - len(replicas),
        is_changing=status != "HEALTHY" and deployment["status_trigger"] != "AUTOSCALING",
        progress=next(filter(None, map(progress_of, starting)), waiting),
        each=[
            {"id": each["replica_id"], "state": each["state"].lower(), "node": each.get("node_ip")}
            for each in deployment["replicas"]
        ],
        problem=cause_in(message) if has_failed else None,
    )


def cause_in(report: str) -> str:
    """The last exception's message, out of Serve's nested tracebacks."""
    report = _COLOUR.sub("", report)
    if not (raised := list(_RAISED.finditer(report))):
        return report.strip()
    last = raised[-1]
    return report[last.end() if last[1] == "ConfigError" else last.start() :].strip()
