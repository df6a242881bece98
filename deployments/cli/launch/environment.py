"""This module prepares the environment for a Ray that does not call out, or disturb another cluster.

It is imported before Ray, which reads its variables on import.
"""

import errno
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deployments.cli.config.serve_variables import RECOVERY
from deployments.cli.variables import is_local_cluster
from deployments.util.ports import claim_port, try_listening
from gateway.errors import ConfigError, at_setting

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
# With these, Ray and vLLM do not look for a route out to learn their own address.
_ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "VLLM_HOST_IP": "127.0.0.1"}
_BUSY_MACHINE = {
    # The proxy can take longer to start than Serve allows, which would fail the whole start.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # Ray would keep a spare worker for each core, and each takes about 1% of one.
    "RAY_num_workers_soft_limit": "0",
}
# Ray's timers are set for clusters that schedule thousands of tasks a second. A gateway starts a few actors.
_FEW_TIMERS = {
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "5000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_task_events_report_interval_ms": "10000",
    "RAY_ray_events_report_interval_ms": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    # This halves the controller's CPU. A longer step would save little more, and a start takes several steps.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
}
# Serve would share these ports with another cluster on the machine, and get some of its requests.
_SIDE_PORTS = {
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": 8500,
    "RAY_SERVE_HAPROXY_METRICS_PORT": 9101,
    "RAY_SERVE_HAPROXY_STATS_PORT": 8404,
}
_claims: list[socket.socket] = []


def check_port(host: str, port: int) -> None:
    """Refuse a busy port. The gateway would share it with another one, and each would get half of the requests."""
    try:
        try_listening(host, port)
    except OSError as error:
        raise cannot_listen(host, port, error) from None


def cannot_listen(host: str, port: int, error: OSError) -> ConfigError:
    reason = error.strerror
    if error.errno and error.errno > 0:  # a name that does not resolve has a negative one
        reason = os.strerror(error.errno)
    setting = "host"
    if error.errno in (errno.EADDRINUSE, errno.EACCES):
        setting = "port"
    return ConfigError(f"cannot listen on {host}:{port}: {reason}", at_setting("http_options", setting))


def avoid_busy_ports() -> None:
    for name, usual in _SIDE_PORTS.items():
        try:
            try_listening("127.0.0.1", usual)
            # Serve takes the port only seconds from now, so a second gateway that starts meanwhile must be told.
            _claims.append(claim_port(usual))
        except OSError:
            with socket.create_server(("127.0.0.1", 0)) as spare:
                os.environ.setdefault(name, str(spare.getsockname()[1]))


def turn_off_reports() -> None:
    """Turn off usage reports, and tune a local cluster. A variable that the user has set stays as it is."""
    variables = dict(_QUIET)
    if is_local_cluster():
        variables |= _ONE_MACHINE | _BUSY_MACHINE | _FEW_TIMERS | RECOVERY
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def quiet_serve_logger() -> None:
    """Keep Serve's notices out of the command's output. Importing Serve undoes this, and so does `ray.init`."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


@contextmanager
def private_home() -> Iterator[None]:
    """Give a dashboard that starts in this block a home folder that has `ray_bootstrap_config.yaml`.

    Without that file, Ray's dashboard asks cloud metadata addresses where it runs. All else in the folder links to the
    user's, such as Ray's token. Every other process keeps the real home, since what it writes must outlast this one.
    """
    from deployments.cluster.ray_patches import dashboard_environment  # Ray reads its variables on import

    with tempfile.TemporaryDirectory(prefix="raygate-home-") as folder:
        bootstrap = Path(folder, "ray_bootstrap_config.yaml")
        bootstrap.write_text("{}\n")
        for entry in Path.home().glob("*"):
            if entry.name != bootstrap.name:
                Path(folder, entry.name).symlink_to(entry)
        with dashboard_environment({"HOME": folder}):
            yield
