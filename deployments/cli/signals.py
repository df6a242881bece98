"""The signals that stop a command."""

import signal
import time
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `timeout` and other wrappers pass on a signal that their whole process group has had already.
_SAME_SIGNAL_S = 0.1


class StopSignals:
    """Each raises KeyboardInterrupt, which is also what gets out of a blocking call to Ray."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._last_at = -_SAME_SIGNAL_S

    def listen(self) -> None:
        """Again after `ray.init`, which sets a handler of its own."""
        for each in _STOP_SIGNALS:
            if not (each == signal.SIGHUP and signal.getsignal(each) == signal.SIG_IGN):  # as under nohup
                signal.signal(each, self._handle)

    def ignore(self) -> None:
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)

    def _handle(self, number: int, frame: Any) -> None:
        if time.monotonic() - self._last_at >= _SAME_SIGNAL_S:
            self._last_at = time.monotonic()
            self.received.append(number)
            raise KeyboardInterrupt
