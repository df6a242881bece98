"""New conversations, which many ingresses give to many simulated replicas."""

import random

from gateway.routing.affinity import Affinity
from gateway.routing.prefix_hashes import PrefixHashes
from gateway.routing.subsets import subset_of

_REPORTS = 16  # while the fleet fills


def adapters_of_streams(replicas, ingresses, streams, has_subsets=True, seed=0):
    """For each replica, the ingress of each of its streams, once the replicas have `streams` as a mean."""
    chance, held = random.Random(seed), {f"replica-{index}": [] for index in range(replicas)}
    routers = [Affinity() for _ in range(ingresses)]
    subsets = [subset_of(held, place, ingresses) if has_subsets else () for place in range(ingresses)]
    for _ in range(_REPORTS):
        reports = {name: {"running": len(each), "turns": [], "preambles": []} for name, each in held.items()}
        for router in routers:
            router.hear(reports)
        for _ in range(replicas * streams // _REPORTS):
            place, prefix = chance.randrange(ingresses), PrefixHashes(None, [chance.randbytes(8)])
            routers[place].began(prefix, replica := routers[place].choose(prefix, held, subsets[place]))
            held[replica].append(place)
    return [*held.values()]
