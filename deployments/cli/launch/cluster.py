"""This module starts and removes the Ray cluster of `raygate serve`, or connects to one that runs."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError

from deployments.cli.launch.dashboard import offer_dashboard, without_event_reports
from deployments.cli.launch.environment import avoid_busy_ports, private_home, quiet_serve_logger
from deployments.cli.signals import StopSignals
from deployments.cli.start_note import start_in_progress
from deployments.cluster.ray_internals import ensure_auth_token
from deployments.cluster.ray_patches import (
    keep_ray_out_of_process_group,
    without_optional_processes,
    write_prometheus_targets,
)
from gateway.errors import ConfigError

_PR_SET_CHILD_SUBREAPER = 36
# This is loopback, but not 127.0.0.1. A Python caller's Ray would swap that for the machine's address, and miss us.
_NODE_ADDRESS = "127.0.0.2"


def _init(address: str, **options: Any) -> Any:
    context = ray.init(address, namespace="serve", log_to_driver=False, logging_level=logging.ERROR, **options)
    quiet_serve_logger()
    return context


@contextmanager
def own_cluster(signals: StopSignals) -> Iterator[Any]:
    # Engines and HAProxy can outlive the actors that started them. As orphans they then come to this process.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ensure_auth_token()  # first, so that the private home links to it
    avoid_busy_ports()
    keep_ray_out_of_process_group()
    with private_home(), without_event_reports():
        try:
            with without_optional_processes():
                context = _init("local", _node_ip_address=_NODE_ADDRESS)
            signals.listen()
            write_prometheus_targets()
            offer_dashboard()
            yield context
        finally:
            signals.ignore()
            ray.shutdown()
            _kill_descendants()


@contextmanager
def running_cluster(signals: StopSignals) -> Iterator[Any]:
    """Connect to the cluster at RAY_ADDRESS, or else to the last one started on this machine."""
    try:
        context = _init("auto")
    except ConnectionError:
        absence = "no Ray cluster is running: run `raygate serve`, or set RAY_ADDRESS"
        raise ConfigError(start_in_progress() or absence) from None
    except AuthenticationError:
        raise ConfigError("the Ray cluster refused this user's token: set RAY_AUTH_TOKEN to the cluster's") from None
    try:
        signals.listen()
        yield context
    finally:
        ray.shutdown()


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)
