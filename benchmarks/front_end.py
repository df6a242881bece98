"""CPU and memory of a command's processes, but for the engine's. The front end is those without Ray's control."""

import collections
import contextlib

import psutil

_ENGINE = ("VLLM::EngineCore", "VLLM::Worker")
_RAY_CONTROL = (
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
    ":ingress": "ingress",
    "OpenAiIngress": "ingress",
    "LLMRouter": "router",
    ":adapter": "adapter",
    "deployments.grammar.worker": "grammar checker",
    "ray::ServeReplica:": "replica",
    "ray::StreamAdapter": "adapter",
    "/haproxy ": "HAProxy",
    "/vllm serve ": "replica",  # the process beside the engine
}
_CONTROL = "Ray's control"
CPU, ALL_CPU, RATE = "front-end CPU, µs a token", "with all of Ray, µs a token", "tokens a second"


def _command(process):
    return " ".join(process.cmdline()[:4]) + " "


def role_of(process):
    return next((role for mark, role in _ROLES.items() if mark in _command(process)), "other")


def _by_role(server, measure, of_control=False):
    totals = collections.Counter()
    for process in server.tree():
        with contextlib.suppress(psutil.NoSuchProcess):
            command = _command(process)
            is_engine, is_control = (any(mark in command for mark in marks) for marks in (_ENGINE, _RAY_CONTROL))
            if not is_engine and is_control == of_control:
                totals[role_of(process)] += measure(process)
    return totals


def seconds(server, of_control=False):
    """User and system time so far."""
    return _by_role(server, lambda process: sum(process.cpu_times()[:2]), of_control)


def seconds_with_control(server):
    return seconds(server) + collections.Counter({_CONTROL: seconds(server, of_control=True).total()})


def scaled(by_role, factor):
    return collections.Counter({role: factor * value for role, value in by_role.items()})


def memory(server):
    """The front end's, in bytes, without the pages of files, which processes share. It is quick enough to poll."""
    return _by_role(server, lambda process: (pages := process.memory_info()).rss - pages.shared)


def memory_rows(server):
    """PSS, in which a shared page counts in equal parts for the processes that have it."""
    own, control = (_by_role(server, lambda process: process.memory_full_info().pss, each) for each in (False, True))
    # A replica may share pages with its engine, and the first row then has only its own part of those.
    whole = sum(process.memory_full_info().pss for process in server.tree())
    front_end = rows("PSS with all of Ray, MiB", own + collections.Counter({_CONTROL: control.total()}), 2**-20)
    return front_end | {"PSS with the engine too, MiB": whole * 2**-20}


def rows(label, by_role, scale):
    parts = {f"  {role}, {label.split(', ')[1].split()[0]}": scale * value for role, value in by_role.items()}
    return {label: scale * by_role.total(), **parts}


def costs(server, load):
    """The rows of one round. `load` returns the replies and its seconds."""
    before, control_before = seconds(server), seconds(server, of_control=True).total()
    replies, elapsed = load()
    spent, made = seconds(server) - before, sum(reply.tokens for reply in replies)
    control = seconds(server, of_control=True).total() - control_before
    return {
        **rows(CPU, spent, 1e6 / made),
        ALL_CPU: (spent.total() + control) * 1e6 / made,
        "  Ray's control, % of a core": 100 * control / elapsed,
        RATE: made / elapsed,
        "tokens an event": made / sum(reply.events for reply in replies),
        **memory_rows(server),
    }
