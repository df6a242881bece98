"""How many replicas each deployment has, by Serve's controller."""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from deployments.cluster.placement import Nodes
from deployments.cluster.ray_internals import serve_details
from gateway.errors import unavailable

_FRESH_S, _RECENT_S = 0.5, 30
_TIMEOUT_S = 5


@dataclass(frozen=True)
class Replicas:
    ready: int
    wanted: bool  # false for a model that is scaled to zero
    nodes: int = 0
    scales: bool = False
    cluster: Nodes | None = None  # given while no replica is ready or has a node
    max_ongoing: int | None = None
    max_queued: int = -1


def _unknown() -> Replicas:
    return Replicas(0, wanted=True)


class ReplicaStatus:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        self._thread = ThreadPoolExecutor(1)  # its own, so that tokenizing cannot fail a health check
        self._reading: asyncio.Future[dict[str, Replicas]] | None = None
        self._read_at = 0.0
        self.last: dict[str, Replicas] = defaultdict(_unknown)
        self.http_host = "localhost"

    async def read(self) -> dict[str, Replicas]:
        """Callers share a recent reading, so that a flood of health checks does not load the controller."""
        try:
            return await asyncio.wait_for(asyncio.shield(self._reading_within(_FRESH_S)), _TIMEOUT_S)
        except Exception as error:
            raise unavailable("Serve's controller does not answer.", "controller_unavailable") from error

    def recent(self) -> dict[str, Replicas]:
        """The last reading. If that is old, another begins."""
        self._reading_within(_RECENT_S)
        return self.last

    def _reading_within(self, age_s: float) -> asyncio.Future[dict[str, Replicas]]:
        if self._reading is None or (self._reading.done() and time.monotonic() - self._read_at > age_s):
            self._reading = asyncio.get_running_loop().run_in_executor(self._thread, self._ask_controller)
            self._read_at = time.monotonic()
        return self._reading

    def _ask_controller(self) -> dict[str, Replicas]:
        # While Serve builds a changed application it lists no deployments, though their replicas run on.
        counts = defaultdict(_unknown, self.last)
        details = serve_details()
        assert details, "this runs inside Serve"
        for name, deployment in details["applications"][self._app_name]["deployments"].items():
            replicas = [replica for replica in deployment["replicas"] if replica["state"] != "STOPPING"]
            ready = sum(replica["state"] in ("RUNNING", "UPDATING", "PENDING_MIGRATION") for replica in replicas)
            at_rest = deployment["status"] in ("HEALTHY", "DOWNSCALING") and not replicas
            nodes = {replica.get("node_id") for replica in replicas} - {None}
            options = deployment["deployment_config"]
            counts[name] = Replicas(
                ready=ready,
                wanted=not at_rest,
                nodes=len(nodes),
                scales=bool(options.get("autoscaling_config")),
                cluster=None if nodes else Nodes.live(),
                max_ongoing=options.get("max_ongoing_requests"),
                max_queued=options.get("max_queued_requests", -1),
            )
        self.last, self.http_host = counts, details["http_options"].get("host") or self.http_host
        return counts
