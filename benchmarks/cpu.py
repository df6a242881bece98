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


def costs(server, label, load):
    """The rows of one round. `load` returns the replies and its seconds."""
    before = front_end_seconds(server.tree())
    replies, elapsed = load()
    spent = front_end_seconds(server.tree()) - before
    made = sum(reply.tokens for reply in replies)
    return {
        label: 1e6 * spent.total() / made,
        **{f"  {role}": 1e6 * seconds / made for role, seconds in spent.items()},
        "tokens a second": made / elapsed,
        "tokens an event": made / sum(reply.events for reply in replies),
    }
