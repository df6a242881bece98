"""This module starts and removes the Ray cluster of `raygate serve`, or connects to one that runs."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError

from deployments.cli.launch.dashboard import offer_dashboard, without_event_reports
from deployments.cli.launch.environment import avoid_busy_ports, private_home, quiet_serve_logger
from deployments.cli.launch.head_watch import exiting_without
from deployments.cli.signals import StopSignals
from deployments.cli.start_note import start_in_progress
from deployments.cluster.head import HeadGone, check_head
from deployments.cluster.ray_internals import ensure_auth_token
from deployments.cluster.ray_patches import (
    keep_ray_out_of_process_group,
    print_notices_as_errors,
    without_optional_processes,
    write_prometheus_targets,
)
from gateway.errors import ConfigError

_PR_SET_CHILD_SUBREAPER = 36
# This is loopback, but not 127.0.0.1. A Python caller's Ray would swap that for the machine's address, and miss us.
_NODE_ADDRESS = "127.0.0.2"


def _init(address: str, **options: Any) -> Any:
    print_notices_as_errors()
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
def running_cluster(signals: StopSignals, outlasts_head: bool = False) -> Iterator[Any]:
    """Connect to the cluster at RAY_ADDRESS, or else to the last one started on this machine.

    The command exits if the head is lost meanwhile, unless it `outlasts_head` for as long as Ray lets it.
    """
    with ExitStack() as connection:
        with _explaining_failure_to_connect():
            head = check_head("auto")
            if head and not outlasts_head:
                connection.enter_context(exiting_without(head))
            context = _init("auto")
        connection.callback(ray.shutdown)
        signals.listen()
        try:
            yield context
        except TimeoutError as error:  # each call to the head has a deadline, and names the head when that passes
            raise ConfigError(str(error) or "the cluster does not answer") from None


@contextmanager
def _explaining_failure_to_connect() -> Iterator[None]:
    try:
        yield
    except HeadGone as error:
        advice = "Start the cluster again, or set RAY_ADDRESS to one that runs"
        raise ConfigError(start_in_progress() or f"{error}. {advice}") from None
    except ConnectionError:
        absence = "no Ray cluster is running: run `raygate serve`, or set RAY_ADDRESS"
        raise ConfigError(start_in_progress() or absence) from None
    except AuthenticationError:
        raise ConfigError("the Ray cluster refused this user's token: set RAY_AUTH_TOKEN to the cluster's") from None


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)
