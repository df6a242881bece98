"""These tests are a first contact with this machine's own GPU. They download nothing, and end with a report.

With REHEARSE_ON_CPU=1 the same cases run on vLLM's CPU build, which checks the tests themselves.
"""

import os
import time

import pytest
from ray._private.accelerators import NvidiaGPUAcceleratorManager

from tests.end_to_end.gpu.report import Report
from tests.support.made_up import MadeUpModel
from tests.support.one_gpu import GPU_BUILD

_REPORT = Report()
_BEGAN_AT = time.monotonic()


def pytest_runtest_logreport(report):
    _REPORT.results.append(report)


def pytest_unconfigure():
    """Print the report after all of pytest's own output."""
    if _REPORT.results:
        print(f"\nPaste the rest into an issue.\n\n{_REPORT.text(time.monotonic() - _BEGAN_AT)}")


@pytest.fixture(scope="session")
def report():
    return _REPORT


@pytest.fixture(scope="session", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def cards():
    """Return the ids of the cards that may be used. A rehearsal has none."""
    if os.environ.get("REHEARSE_ON_CPU") == "1" and not GPU_BUILD:
        return []

    ids = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    count = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    if ids is None:
        ids = [str(number) for number in range(count)]
    if not count or not ids:
        pytest.exit("No NVIDIA GPU was found, so nothing was tested. `make test-cuda` needs none.", 1)
    if not GPU_BUILD:
        pytest.exit("vLLM's CPU build is installed, so nothing was tested. Run `make install DEVICE=gpu`.", 1)
    return ids


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return MadeUpModel(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    return MadeUpModel(tmp_path_factory.mktemp("other"), seed=1, kind="mistral", sliding_window=128)
