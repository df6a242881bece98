"""Servers take turns on the same cores."""

import contextlib
import time

import psutil

_CATCH_UP_S = 0.3  # for the timers of a server that has just been stopped


@contextlib.contextmanager
def alone(server, among):
    """Stops the others' processes, since an idle Ray takes CPU."""
    others = [process for each in set(among) - {server} for process in each.tree()]
    try:
        _each(others, psutil.Process.suspend)
        time.sleep(_CATCH_UP_S)
        yield
    finally:
        _each(others, psutil.Process.resume)


def _each(processes, act):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            act(process)
