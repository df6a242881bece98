"""A replica tells the scheduler how it is used, so that the least recently used can give way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

USE = "use"  # its key in the replica's routing stats
CARDS = "cards"  # the key of the replica's GPUs in its metadata


class Use(NamedTuple):
    """These count a replica's calls. They hold no time, since Serve sends each change of them to every router."""

    all: int = 0
    live: int = 0
    open: int = 0
    open_live: int = 0


class UseCounter:
    def __init__(self) -> None:
        self._all = 0
        self._live = 0
        self._open = 0
        self._open_live = 0

    @contextmanager
    def call(self, is_live: bool) -> Iterator[None]:
        self._all += 1
        self._live += is_live
        self._open += 1
        self._open_live += is_live
        try:
            yield
        finally:
            self._open -= 1
            self._open_live -= is_live

    def report(self) -> tuple[int, ...]:
        return tuple(Use(self._all, self._live, self._open, self._open_live))
