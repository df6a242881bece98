"""These find a gateway's standby and replicas among its processes."""

import contextlib
import time

import psutil


def _with_title(server, text):
    found = []
    for process in server.tree():
        with contextlib.suppress(psutil.Error):
            if text in " ".join(process.cmdline()):
                found.append(process)
    return found


def fork_servers(server):
    return [process for process in _with_title(server, "standby.fork_server") if "Standby" in process.parent().name()]


def standby_is_ready(server):
    """It has made its imports when it has become large and has stopped computing."""
    servers = fork_servers(server)
    if not servers or servers[0].memory_info().rss < 400 << 20:
        return False
    before = servers[0].cpu_times()
    time.sleep(1)
    return servers[0].cpu_times() == before


def replica_process(server, model):
    (process,) = _with_title(server, f"ServeReplica:raygate-{model}:")
    return process


def engine_processes(server):
    return _with_title(server, "VLLM::EngineCore")
