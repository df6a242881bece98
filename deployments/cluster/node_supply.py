"""This module finds whether an autoscaler manages the cluster's nodes, and whether it is adding one."""

from contextlib import suppress
from enum import Enum, auto

import orjson

from deployments.cluster.ray_internals import autoscaler_state, older_autoscaler_status
from deployments.cluster.shared_reading import SharedReading

_FRESH_S = 2
# A cluster that was started by hand also runs an autoscaler, which only watches. It names each node's type like this.
_UNMANAGED_TYPE = "node_"
_NODE_ID_LENGTH = 56


class Supply(Enum):
    FIXED = auto()
    ELASTIC = auto()  # Its limits cannot be read, so only asking for a node shows whether it can add one.
    GROWING = auto()


def node_supply() -> Supply:
    """Ask the head. This blocks."""
    status = autoscaler_state()
    if status.autoscaling_state.autoscaler_state_version:
        is_managed = any(node.instance_id for node in status.cluster_resource_state.node_states)
        is_adding = status.autoscaling_state.pending_instance_requests or status.autoscaling_state.pending_instances
    else:
        report = orjson.loads(older_autoscaler_status() or "{}").get("autoscaler_report", {})
        is_managed = any(not _is_unmanaged(node_type) for node_type in report.get("active_nodes", ()))
        is_adding = report.get("pending_launches") or report.get("pending_nodes")

    if not is_managed:
        return Supply.FIXED
    if is_adding:
        return Supply.GROWING
    return Supply.ELASTIC


def _is_unmanaged(node_type: str) -> bool:
    return node_type.startswith(_UNMANAGED_TYPE) and len(node_type) == len(_UNMANAGED_TYPE) + _NODE_ID_LENGTH


class NodeSupply:
    """This gives the last answer at once, for a caller that must not wait."""

    def __init__(self) -> None:
        self._reading = SharedReading(node_supply)
        self._last = Supply.FIXED

    def now(self) -> Supply:
        reading = self._reading.begin(_FRESH_S)
        if reading.done():
            with suppress(TimeoutError):
                self._last = reading.result()
        return self._last
