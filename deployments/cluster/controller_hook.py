"""This hook runs in Serve's controller as it starts, and changes how that judges replicas and runs its proxies."""

import os
import time

from deployments.cluster import controller_patches, placement_patches, proxy_patches, shared_port
from deployments.cluster.controller_patches import ControlStep
from deployments.cluster.draining import LEAVES_AT_ONCE
from deployments.cluster.host_watch import Endpoint, HostWatch
from deployments.cluster.ray_internals import remote_node_endpoints
from deployments.cluster.step_down import RestartableHead
from deployments.standby import launcher


class ProxyGate:
    """This keeps Serve from starting a proxy while a lone ingress can take the gateway's connections itself."""

    def __init__(self) -> None:
        self._is_port_lent = True

    def needs_proxies(self, step: ControlStep) -> bool:
        if not self._is_port_lent:
            return True

        proxy_states = step.proxy_states
        if "HEALTHY" in proxy_states:
            shared_port.give_up()
            self._is_port_lent = False
        # A proxy that has begun to start is kept, whatever becomes of the reason for it.
        if proxy_states:
            return True

        gateway = os.environ[shared_port.APP_VARIABLE]
        return any(app != gateway or replicas != 1 for app, replicas in step.routes.items())


class NodeContact:
    """This tells a frozen replica, which must be killed, from one that the controller merely cannot reach.

    The second may well be serving, as when it is the head that is cut off. Ray gives its node up if the silence lasts.
    """

    def __init__(self) -> None:
        self._endpoints: dict[str, Endpoint] = {}  # by node
        self._hosts = HostWatch(self._look)
        self._head = RestartableHead.of_this_node()

    def read_nodes(self) -> None:
        self._endpoints = remote_node_endpoints()
        if self._endpoints:
            self._hosts.start()

    def is_in_doubt(self, node: str | None) -> bool:
        endpoint = self._endpoints.get(node or "")
        if endpoint is None:
            return False
        return not self._hosts.contact(endpoint.address).is_settled(time.monotonic())

    def is_any_in_doubt(self) -> bool:
        return any(self.is_in_doubt(node) for node in self._endpoints)

    def _look(self) -> dict[str, int]:
        """Return the hosts to watch, and let a head that is alone step down."""
        hosts = dict(self._endpoints.values())
        if self._head and hosts:
            hosts[self._head.redis.address] = self._head.redis.port
            self._head.step_down_if_alone([self._hosts.contact(address) for address in hosts])
        return hosts


def install() -> None:
    """Patch the controller. Proxies are held back only where `raygate serve` has lent the port."""
    nodes = NodeContact()
    controller_patches.on_nodes_changed(nodes.read_nodes)
    controller_patches.excuse_silence(nodes.is_in_doubt)
    controller_patches.excuse_slow_recovery(nodes.is_any_in_doubt)
    controller_patches.stop_at_once_on_drained_nodes(LEAVES_AT_ONCE)
    placement_patches.keep_lone_ingress_with_its_store()
    proxy_patches.use_own_haproxy()
    if launcher.HEAD_START in os.environ:
        from deployments.cluster.swap_patches import start_engines_with
        from deployments.standby.first_replicas import python_for

        start_engines_with(python_for)
    if shared_port.SOCKET_VARIABLE in os.environ:
        controller_patches.on_control_step(ProxyGate().needs_proxies)
