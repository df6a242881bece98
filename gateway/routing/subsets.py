"""The replicas that one ingress prefers, in a large fleet.

A replica sends a frame to each stream adapter that has one of its streams. If every ingress used every replica, a large
fleet's frames would hold a token or two each.
"""

import math
from collections.abc import Collection

FEW_INGRESSES = 12  # about what 64 GPUs need
_INGRESSES_OF_REPLICA, _LEAST_REPLICAS = 4, 8


def subset_of(replicas: Collection[str], place: int, ingresses: int) -> list[str]:
    """The ingresses take overlapping parts of a ring, so that every replica is in about as many."""
    ring = sorted(replicas)
    if ingresses <= FEW_INGRESSES:
        return ring
    size = min(max(math.ceil(_INGRESSES_OF_REPLICA * len(ring) / ingresses), _LEAST_REPLICAS), len(ring))
    start = place * len(ring) // ingresses
    return [ring[(start + each) % len(ring)] for each in range(size)]
