"""This hook runs in Serve's controller as it starts, and changes how that runs its proxies."""

import os

from deployments.cluster import shared_port
from deployments.cluster.ray_patches import ControlStep, end_haproxy_with_its_actor, on_control_step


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


def install() -> None:
    """Patch the controller. Proxies are held back only where `raygate serve` has lent the port."""
    end_haproxy_with_its_actor()
    if shared_port.SOCKET_VARIABLE in os.environ:
        on_control_step(ProxyGate().needs_proxies)
