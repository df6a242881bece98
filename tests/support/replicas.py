"""Looking at the replicas of a running gateway."""

import contextlib

import psutil
from ray import serve

from tests.support.server import eventually


def details(deployment):
    return serve.context._get_global_client().get_serve_details()["applications"]["raygate"]["deployments"][deployment]


def running(deployment):
    return [replica for replica in details(deployment)["replicas"] if replica["state"] == "RUNNING"]


def probes(model, count):
    """One of each replica."""
    handle, found = serve.get_deployment_handle(model, "raygate"), {}

    def has_all():
        probe = handle.probe.remote().result(timeout_s=120)
        found[probe["pid"]] = probe
        return len(found) == count

    eventually(has_all, timeout=120, period=0)
    return list(found.values())


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != "zombie"
        return False

    return list(filter(is_alive, processes))


def engine_of(replica):
    (engine,) = [child for child in replica.children() if "EngineCore" in child.cmdline()[0]]
    return engine
