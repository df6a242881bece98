"""Garbage collection for the processes on the token path."""

import gc

_YOUNG_OBJECTS = 50_000


def tune_garbage_collector() -> None:
    """Call once all is loaded.

    A step allocates a few objects for every stream. At Python's default of 700 they are scanned several times
    before reference counting frees them, and a full collection of the loaded modules stalls every stream.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
