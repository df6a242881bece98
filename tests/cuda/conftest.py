"""The real CUDA wheels on stand-ins for NVIDIA's libraries. Configs, imports and choices run. Kernels do not."""

import pytest

from tests.cuda.models import write_models
from tests.support.one_gpu import GPU_BUILD


@pytest.fixture(scope="session", autouse=True)
def cuda_wheels():
    if not GPU_BUILD:
        pytest.exit("These tests need vLLM's CUDA wheels: run `make test-cuda`.", 1)


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))
