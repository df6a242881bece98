"""A head that keeps its state in Redis ends its GCS when it is cut off from everyone.

The GCS would soon give up every worker, and end them all once the network heals. A GCS that starts again
from Redis has given up nobody, and the workers serve on while they wait for it.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import psutil

from deployments.cluster.host_watch import Contact, Endpoint
from deployments.cluster.ray_internals import serve_log_folder
from deployments.util.log import logger

_ALONE_S = 45


@dataclass(frozen=True)
class RestartableHead:
    gcs: psutil.Process
    redis: Endpoint

    @classmethod
    def of_this_node(cls) -> Self | None:
        """Return this node's head, or None if its state would end with its GCS. Call this in a worker of Ray's."""
        # One machine may have several clusters, and each of those has its own folder of logs.
        log_folder = str(serve_log_folder().parent)
        for process in psutil.process_iter(["name"]):
            if process.info["name"] == "gcs_server":
                flags = _flags_of(process)
                if flags.get("log_dir") == log_folder and flags.get("redis_address"):
                    return cls(process, Endpoint(flags["redis_address"], int(flags["redis_port"])))
        return None

    def step_down_if_alone(self, others: list[Contact]) -> None:
        """End the GCS if these hosts, which are Redis and every worker, have all been silent for long."""
        now = time.monotonic()
        if all(contact.silent_s(now) > _ALONE_S for contact in others) and self.gcs.is_running():
            logger.error("The head reaches neither Redis nor a worker, so it ends. Start it again.")
            with suppress(psutil.NoSuchProcess):
                self.gcs.kill()


def _flags_of(process: psutil.Process) -> dict[str, str]:
    flags = {}
    with suppress(psutil.Error):
        for word in process.cmdline():
            name, _, value = word.partition("=")
            flags[name.removeprefix("--")] = value
    return flags
