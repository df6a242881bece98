"""Runs in Serve's controller, when `raygate serve` has started Ray: no proxy until one is needed, and fewer steps."""

import os

from deployments.cluster import shared_port
from deployments.cluster.ray_patches import ControlStep, on_control_step

_BUSY_STEP_S, _SETTLED_STEP_S = 0.1, 0.5  # the first is Serve's


def install() -> None:
    has_port = shared_port.SOCKET_VARIABLE in os.environ

    def needs_proxies(step: ControlStep) -> bool:
        nonlocal has_port
        step.sleep_after(_SETTLED_STEP_S if step.is_settled else _BUSY_STEP_S)
        if has_port and "HEALTHY" in step.proxy_states:
            shared_port.give_up()
            has_port = False
        if not has_port or step.proxy_states:
            return True
        return any(app != os.environ[shared_port.APP_VARIABLE] or count != 1 for app, count in step.routes.items())

    on_control_step(needs_proxies)
