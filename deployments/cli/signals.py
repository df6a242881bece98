"""This module handles the signals that stop a command."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `timeout` and other wrappers pass on a signal that their whole process group has had already.
_SAME_SIGNAL_S = 0.1


class StopSignals:
    """This turns each signal into a KeyboardInterrupt, which is also what gets out of a blocking call to Ray."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._last_at = -_SAME_SIGNAL_S
        self._is_lost = False

    def listen(self) -> None:
        """Set the handlers. Call this again after `ray.init`, which sets one of its own."""
        sys.unraisablehook = self._repeat_if_lost
        for number in _STOP_SIGNALS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, self._handle)

    def ignore(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        """Give the caller its own handlers back at the end of the block."""
        handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        unraisable_hook = sys.unraisablehook
        try:
            yield
        finally:
            sys.unraisablehook = unraisable_hook
            for number, handler in handlers.items():
                if handler is not None:  # Python cannot restore one that native code has set
                    signal.signal(number, handler)

    def _repeat_if_lost(self, unraisable: Any) -> None:
        """Python drops an exception that is raised while a finalizer runs, so the signal must come once more."""
        if unraisable.exc_type is not KeyboardInterrupt or not self.received:
            sys.__unraisablehook__(unraisable)
            return
        self._is_lost = True
        timer = threading.Timer(_SAME_SIGNAL_S, signal.pthread_kill, (threading.get_ident(), self.received[-1]))
        timer.daemon = True
        timer.start()

    def _handle(self, number: int, frame: Any) -> None:
        if self._is_lost:
            self._is_lost = False
            raise KeyboardInterrupt
        if time.monotonic() - self._last_at >= _SAME_SIGNAL_S:
            self._last_at = time.monotonic()
            self.received.append(number)
            raise KeyboardInterrupt
