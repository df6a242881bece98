"""This module has raygate's changes to Ray in the commands and the replicas. It may use Ray's private names.

tests/cluster/test_ray_internals.py states what is assumed of each.
"""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any

import ray._private.services
import ray._private.worker
from ray._private.node import Node
from ray._private.ray_constants import DASHBOARD_ADDRESS, KV_NAMESPACE_DASHBOARD, PROCESS_TYPE_DASHBOARD
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put

from deployments.util.patching import replaced

_OPTIONAL_PROCESSES = ("start_monitor", "start_log_monitor", "start_api_server")


def keep_ray_out_of_process_group() -> None:
    """Make a signal to this command's group spare the Ray that it starts. Ray still dies with its parent."""
    services: Any = ray._private.services
    services.ConsolePopen.__init__ = partialmethod(services.ConsolePopen.__init__, process_group=0)


def print_notices_as_errors() -> None:
    """Keep Ray's notices, such as that a node has died, out of a command's output, which may be JSON or CSV."""
    worker: Any = ray._private.worker
    usual = worker.print_to_stdstream

    def print_notice(data: dict[str, Any], ignore_prefix: bool) -> None:
        usual(data | {"is_err": True}, ignore_prefix)

    worker.print_to_stdstream = print_notice


@contextmanager
def without_optional_processes() -> Iterator[None]:
    """Leave the dashboard, the autoscaler and the log monitor out of a Ray that starts in this block.

    `ray.init` has no option for the last two, and with `include_dashboard=False` it still starts a dashboard process.
    """

    def skip(node: Any, **_: Any) -> None:
        node._webui_url = None

    with ExitStack() as patches:
        for name in _OPTIONAL_PROCESSES:
            patches.enter_context(replaced(Node, name, skip))
        yield


@contextmanager
def dashboard_environment(variables: dict[str, str]) -> Iterator[None]:
    """Give these variables to a dashboard that starts in this block, and to no other process of Ray's."""
    usual = ray._private.services.start_ray_process

    def start(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == PROCESS_TYPE_DASHBOARD:
            rays_own = kwargs.get("env_updates") or {}
            kwargs["env_updates"] = rays_own | variables
        return usual(command, process_type, *args, **kwargs)

    with replaced(ray._private.services, "start_ray_process", start):
        yield


def publish_dashboard_address(address: str) -> None:
    """Tell `ray list`, `ray job` and Ray's agent where the dashboard is. Until it knows, the agent logs errors."""
    _internal_kv_put(DASHBOARD_ADDRESS, address, namespace=KV_NAMESPACE_DASHBOARD)


def start_optional_processes(dashboard_port: int) -> None:
    """Start what was left out, and block until the dashboard is up. It all ends with the calling thread."""
    node: Any = ray._private.worker._global_node
    node._ray_params.dashboard_port = dashboard_port

    # Ray would take a published address to mean that the dashboard is up.
    _internal_kv_del(DASHBOARD_ADDRESS, namespace=KV_NAMESPACE_DASHBOARD)
    # The dashboard would skip files of events that are over half an hour old.
    for file in Path(node.get_logs_dir_path(), "events").glob("*.log"):
        file.touch()

    node.start_monitor()
    node.start_log_monitor()
    node.start_api_server(include_dashboard=True, raise_on_failure=True)


def write_prometheus_targets() -> None:
    """Write the file that tells Prometheus of Ray's exporters, which is usually the dashboard's job."""
    from ray._private.metrics_agent import PrometheusServiceDiscoveryWriter

    node: Any = ray._private.worker._global_node
    PrometheusServiceDiscoveryWriter(node.gcs_address, node.temp_dir, node.get_session_dir_path()).write()


def on_http_server(adapt: Callable[[Any], Awaitable[None]]) -> None:
    """Have `adapt` called with the uvicorn server that Serve makes for this replica, before that has started.

    Call this in the replica's constructor. Serve has no public way to reach the server.
    """
    replica: Any = importlib.import_module("ray.serve._private.replica")
    usual = replica.start_asgi_http_server

    async def start(*args: Any, **kwargs: Any) -> Any:
        task, server = await usual(*args, **kwargs)
        await adapt(server)
        return task, server

    replica.start_asgi_http_server = start


async def told_to_stop() -> None:
    """Wait until Serve begins to stop this replica. Serve itself tells a replica only after its last call has ended."""
    replica: Any = importlib.import_module("ray.serve._private.replica").Replica
    usual = replica.perform_graceful_shutdown
    loop = asyncio.get_running_loop()
    is_told = asyncio.Event()

    async def stop(self: Any) -> None:
        loop.call_soon_threadsafe(is_told.set)  # Off the fast path, Serve runs our code on another loop.
        await usual(self)

    with replaced(replica, "perform_graceful_shutdown", stop):
        await is_told.wait()
