"""Front-end CPU: that of every process a command starts, but for the engine's and Ray's control processes."""

import collections
import contextlib

import psutil

_NOT_FRONT_END = (
    "VLLM::EngineCore",
    "VLLM::Worker",
    "/gcs_server ",
    "/raylet/raylet ",
    "ray::ServeController",
    "ray::DashboardAgent",
    "ray-dashboard-",
    "/dashboard.py ",
    "/monitor.py ",
    "/log_monitor.py ",
)
_ROLES = {
    "ray::ServeReplica:raygate:ingress": "ingress",
    "ray::ServeReplica:": "replica",
    "ray::StreamAdapter": "adapter",
    "/haproxy ": "HAProxy",
    "/vllm serve ": "API server",
}


def front_end_seconds(processes):
    """User and system time so far, by role."""
    seconds = collections.Counter()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline()[:4]) + " "
            if not any(mark in command for mark in _NOT_FRONT_END):
                role = next((role for mark, role in _ROLES.items() if mark in command), "other")
                seconds[role] += sum(process.cpu_times()[:2])
    return seconds
