"""A pool chooses which of an upstream's backends takes a request."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from yarl import URL

from gateway.routing.affinity import Affinity
from gateway.routing.prefix_hashes import PrefixHashes

_MAX_REST_S = 300

State = Literal["untried", "ok", "resting", "failing"]


class Experience(NamedTuple):
    """This is what one ingress has seen of a backend. Its times are in Unix seconds, or 0."""

    address: str
    is_resting: bool
    failed_at: float
    answered_at: float


def state_of_backend(experiences: Collection[Experience]) -> State:
    """Go by the latest call of any ingress. A backend is never probed, so only a success ends its failing."""
    failed_at = max(experience.failed_at for experience in experiences)
    answered_at = max(experience.answered_at for experience in experiences)
    if answered_at > failed_at:
        return "ok"
    if any(experience.is_resting for experience in experiences):
        return "resting"
    if failed_at:
        return "failing"
    return "untried"


def state_of_pool(backends: Iterable[State]) -> State:
    states = set(backends)
    if "ok" in states:
        return "ok"
    if len(states) == 1:
        return states.pop()
    return "failing"


@dataclass(slots=True, eq=False)
class Backend:
    """A backend is one of an upstream's URLs."""

    url: URL
    rests_until: float = 0  # above 0 from a failure until the next success
    failed_at: float = 0
    answered_at: float = 0  # when the latest call that succeeded began

    @property
    def address(self) -> str:
        """Return the host and port, without the path and the query, which may hold a key."""
        return self.url.host_port_subcomponent or ""


class Pool:
    """Backends are chosen as replicas are. One that has failed rests for `rest_s`, or for as long as it asks."""

    def __init__(self, urls: list[URL], rest_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.backends = [Backend(url) for url in urls]
        self._rest_s = rest_s
        self._clock = clock
        self._affinity = Affinity()
        self._affinity.hear({str(url): {} for url in urls})

    def is_resting(self, backend: Backend) -> bool:
        return self._clock() < backend.rests_until

    def experiences(self) -> list[Experience]:
        return [
            Experience(backend.address, self.is_resting(backend), backend.failed_at, backend.answered_at)
            for backend in self.backends
        ]

    def take(self, prefix: PrefixHashes, tried: Collection[Backend]) -> Backend:
        """Choose a backend, and call `release` when the request has ended.

        One that has been `tried`, or that is resting, is used only if no other is left.
        """
        candidates = [backend for backend in self.backends if backend not in tried] or self.backends
        candidates = [backend for backend in candidates if not self.is_resting(backend)] or candidates
        by_url = {str(backend.url): backend for backend in candidates}
        url = self._affinity.choose(prefix, by_url)
        self._affinity.began(prefix, url)

        backend = by_url[url]
        if backend.rests_until:  # one request finds out whether it has recovered, while the others stay away
            backend.rests_until = max(backend.rests_until, self._clock() + self._rest_s)
        return backend

    def release(self, backend: Backend) -> None:
        self._affinity.ended(str(backend.url))

    def failed(self, backend: Backend, retry_after_s: float | None) -> None:
        asked_rest_s = min(retry_after_s or 0, _MAX_REST_S)
        backend.rests_until = self._clock() + max(self._rest_s, asked_rest_s)
        backend.failed_at = time.time()

    def succeeded(self, backend: Backend, called_at: float) -> None:
        """A call that began before the last failure shows no recovery. `called_at` is in Unix seconds."""
        backend.answered_at = max(backend.answered_at, called_at)
        if called_at > backend.failed_at:
            backend.rests_until = 0
