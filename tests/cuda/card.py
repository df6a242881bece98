"""Runs on a stand-in machine: answers what torch and Triton would ask the card itself."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch


@contextmanager
def described_card():
    import triton
    from triton.backends.compiler import GPUTarget
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    major, minor = current_platform.get_device_capability()
    name, memory = current_platform.get_device_name(), current_platform.get_device_total_memory()
    card = SimpleNamespace(name=name, major=major, minor=minor, total_memory=memory, multi_processor_count=132)
    driver = MagicMock(get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32))
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 227 << 10, "multiprocessor_count": 132}
    triton.runtime.driver.set_active(driver)
    with (
        patch.multiple("torch.cuda", get_device_properties=lambda *_, **__: card, current_device=lambda: 0),
        patch.multiple("torch.cuda", Stream=MagicMock, Event=MagicMock),
        patch("torch.accelerator.current_device_index", lambda: 0),
        patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),  # which would lack all of these
    ):
        yield
