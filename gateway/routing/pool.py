"""Which of an upstream's backends takes a request."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from yarl import URL

from gateway.routing.affinity import Affinity
from gateway.routing.prefix_hashes import PrefixHashes

_MAX_REST_S = 300


@dataclass(slots=True, eq=False)
class Backend:
    url: URL
    rests_until: float = 0  # above 0 from a failure until the next success

    @property
    def address(self) -> str:
        """Without the path and the query, which may hold a key."""
        return self.url.host_port_subcomponent or ""


class Pool:
    def __init__(self, urls: list[URL], rest_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.backends = [*map(Backend, urls)]
        self._rest_s = rest_s
        self._clock = clock
        self._affinity = Affinity()
        self._affinity.hear({str(url): {} for url in urls})

    def is_resting(self, backend: Backend) -> bool:
        return self._clock() < backend.rests_until

    def take(self, prefix: PrefixHashes, tried: Collection[Backend]) -> Backend:
        """Call `release` when the request has ended. A resting backend is used only if no other is left."""
        left = [each for each in self.backends if each not in tried] or self.backends
        usable = {str(each.url): each for each in [each for each in left if not self.is_resting(each)] or left}
        backend = usable[chosen := self._affinity.choose(prefix, usable)]
        self._affinity.began(prefix, chosen)
        if backend.rests_until:  # one request finds out whether it has recovered, while the others stay away
            backend.rests_until = max(backend.rests_until, self._clock() + self._rest_s)
        return backend

    def release(self, backend: Backend) -> None:
        self._affinity.ended(str(backend.url))

    def failed(self, backend: Backend, retry_after_s: float | None) -> None:
        backend.rests_until = self._clock() + max(self._rest_s, min(retry_after_s or 0, _MAX_REST_S))

    def succeeded(self, backend: Backend) -> None:
        backend.rests_until = 0
