"""An `Activity` is what one ingress has seen of a model or an upstream: its open requests and its last failure."""

import time
from dataclasses import dataclass
from typing import Self

from gateway.results import LastFailure


@dataclass(slots=True)
class Activity:
    """A request is counted for the length of a `with` block."""

    requests: int = 0
    last_failure: LastFailure | None = None

    def __enter__(self) -> Self:
        self.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.requests -= 1

    def note_failure(self, cause: str, backend: str) -> None:
        self.last_failure = LastFailure(time=time.time(), cause=cause)
        if backend:
            self.last_failure["backend"] = backend
