"""A command stops for a signal, whatever it was doing when that came."""

import signal
import time

import pytest

from deployments.cli.signals import StopSignals


class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_that_comes_during_a_finalizer_is_not_lost_and_counts_once():
    signals = StopSignals()
    with signals.restored_afterwards():
        signals.listen()
        with pytest.raises(KeyboardInterrupt):
            Interrupted()
            time.sleep(30)
    assert signals.received == [signal.SIGTERM]
