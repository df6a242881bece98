"""`raygate serve` stops for a signal, whatever it was doing when that came."""

import signal
from unittest.mock import patch

import pytest

from deployments.cli.launch import stopping
from deployments.cli.signals import StopSignals


class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_that_comes_during_a_collection_of_garbage_is_not_lost():
    signals = StopSignals()
    with (
        signals.restored_afterwards(),
        patch.object(stopping, "tune_garbage_collector", Interrupted),
        patch.object(stopping.time, "sleep", side_effect=AssertionError("it goes on waiting")),
    ):
        signals.listen()
        with pytest.raises(KeyboardInterrupt):
            stopping.wait_while_cluster_lives(signals)
