"""Other programs on the cluster hold resources too. This module finds how much, from what Ray says is free."""

import math
from collections import deque
from collections.abc import Iterable

from deployments.cluster.swap_patches import ServeNode
from gateway.swapping.room import GPU, Part, Resources

# Ray's figures lag behind a replica's start and its end. What it shows for less than this is put down to that.
_LASTING_S = 8
_SAMPLE_PERIOD_S = 0.5


class OthersUse:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, dict[str, Resources]]] = deque()

    def note(self, nodes: dict[str, ServeNode], ours: Iterable[Part], now: float) -> None:
        """Take a sample. `ours` is all that raygate's replicas may be holding."""
        if self._samples and now - self._samples[-1][0] < _SAMPLE_PERIOD_S:
            return
        used = {id: _used_on(node) for id, node in nodes.items()}
        for part in ours:
            on_node = used.get(part.node, {})
            for name in part.resources.keys() & on_node.keys():
                on_node[name] -= part.resources[name]

        self._samples.append((now, dict(used)))
        while now - self._samples[0][0] > _LASTING_S:
            self._samples.popleft()

    def left_of(self, id: str, node: ServeNode) -> dict[str, float]:
        """Return what the others leave of a node."""
        left = {}
        for name, total in node.total.items():
            held = min(sample.get(id, {}).get(name, 0) for _, sample in self._samples)
            held = max(round(held, 4), 0)
            if name == GPU:
                held = math.ceil(held)  # Nobody says which card a share is of.
            left[name] = total - held
        return left


def _used_on(node: ServeNode) -> dict[str, float]:
    if node.available is None:
        return {}
    return {name: total - node.available.get(name, 0) for name, total in node.total.items()}
