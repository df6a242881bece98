"""A `Stopwatch` adds up the time that its `with` blocks take."""

import time


class Stopwatch:
    __slots__ = ("_started_at", "seconds")

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._started_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.monotonic() - self._started_at
