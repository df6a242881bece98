"""This module has raygate's changes to the actor that runs HAProxy on each node.

It may use Ray's private names. tests/cluster/test_ray_internals.py states what is assumed of them.
"""

import asyncio
import signal
import time
from contextlib import suppress
from typing import Any

import ray
from ray.serve._private import constants, controller, haproxy

from deployments.cluster.haproxy_config import adapted
from deployments.cluster.ray_internals import draining_nodes
from deployments.cluster.tied_child import tied_to_this_thread


def use_own_haproxy() -> None:
    """Have Serve's controller start our proxy actors in place of its own. Call this in the controller."""
    module: Any = controller
    usual: Any = module.HAProxyManager.__ray_actor_class__

    class HAProxyManager(usual):  # type: ignore[misc]
        _is_closing = False

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # Ray ends a node's actors abruptly when it loses the head. HAProxy would keep the port from the next start.
            tie_subprocesses()
            adapt_haproxy_config()
            super().__init__(*args, **kwargs)

        async def has_requests(self) -> bool:
            if self._haproxy.has_alive_old_procs():
                return True
            if self._is_closing:
                return self._haproxy._proc.returncode is None
            stats = await self._haproxy.get_haproxy_stats()
            return not stats.is_system_idle

        async def is_drained(self, _after: Any = None) -> bool:
            """Close the port of a drained node. Serve waits for a quiet moment, which a busy port never has."""
            if not self._is_closing and await _is_due_to_close(self._node_id, self._draining_start_time):
                async with self._reload_lock:
                    self._is_closing = True
                    self._haproxy._proc.send_signal(signal.SIGUSR1)  # It exits when its open requests have ended.
            if self._is_closing:
                return not await self.has_requests()
            return bool(await super().is_drained())

        async def check_health(self) -> bool:
            return self._is_closing or bool(await super().check_health())

        async def _reload_haproxy(self) -> None:
            if not self._is_closing:
                await super()._reload_haproxy()

    module.HAProxyManager = ray.remote(num_cpus=0)(HAProxyManager)


async def _is_due_to_close(node: str, draining_since: float | None) -> bool:
    # Until then the proxy fails its health check but serves, which lets a load balancer turn away with no error.
    if draining_since is None or time.time() - draining_since < constants.PROXY_MIN_DRAINING_PERIOD_S:
        return False
    # Serve also drains the proxy of a node that merely has no replica, and may take that back.
    with suppress(TimeoutError):
        return node in await asyncio.to_thread(draining_nodes)
    return False


def tie_subprocesses() -> None:
    """Make each program that asyncio starts in this process end with its event loop's thread."""
    usual = asyncio.create_subprocess_exec

    async def start(*command: str, **options: Any) -> asyncio.subprocess.Process:
        return await usual(*tied_to_this_thread(command), **options)

    asyncio.create_subprocess_exec = start  # type: ignore[assignment]


def adapt_haproxy_config() -> None:
    module: Any = haproxy
    module.HAPROXY_CONFIG_TEMPLATE = adapted(module.HAPROXY_CONFIG_TEMPLATE)
