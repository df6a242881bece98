"""This module starts the Ray actors that an ingress needs."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Actors:
    """An ingress reaches Ray's actors only through this, so that a test can run them in its own process."""

    def start_on_this_node(self, actor_class: type, *arguments: object) -> Any:
        """Start an actor that ends with this process."""
        return _options(actor_class).remote(*arguments)

    def find_or_start(self, actor_class: type, name: str) -> Any:
        """Return the actor of that name, and start it on this node if there is none. It outlives its starter.

        This blocks.
        """
        shared = _options(actor_class, name=name, get_if_exists=True, lifetime="detached")
        return shared.remote()

    def kill(self, actor: Any) -> None:
        """Have Ray's node manager end the actor's process, even if that is frozen."""
        ray.kill(actor)

    def node_id(self) -> str:
        node: str = ray.get_runtime_context().get_node_id()
        return node

    def node_address(self) -> str:
        address: str = ray.util.get_node_ip_address()
        return address


def _options(actor_class: type, **more: object) -> Any:
    # Ray ignores a soft affinity for an actor that asks for no CPU.
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote_class: Any = ray.remote(actor_class)
    # Ray would keep events for every call, and a busy ingress makes them faster than Ray sends them on.
    return remote_class.options(num_cpus=0, scheduling_strategy=this_node, enable_task_events=False, **more)
