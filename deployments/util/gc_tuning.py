"""The processes that tokens pass through tune Python's garbage collector with these."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000


@contextmanager
def paused_garbage_collector() -> Iterator[None]:
    """Turn the collector off during a large import, which it would slow by a sixth."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def tune_garbage_collector() -> None:
    """Make collections rare and short. Call this once everything is loaded.

    A step allocates a few objects for every stream. At Python's default of 700 they are scanned several times
    before reference counting frees them, and a full collection of the loaded modules stalls every stream.
    """
    gc.collect()
    gc.freeze()
    return_free_memory()
    gc.set_threshold(_YOUNG_OBJECTS)


def return_free_memory() -> None:
    """Give back to the system what loading has freed."""
    ctypes.CDLL(None).malloc_trim(0)
