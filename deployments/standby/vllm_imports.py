"""This module has the imports of a standby, which are most of those that a replica and its engine would make."""

import os
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from gateway.vllm_versions import installed_version, may_patch

_OF_EVERY_REPLICA = (
    "ray.serve._private.replica",
    "deployments.engine.replica",
    "deployments.engine.vllm_engine",
    "deployments.engine.vllm_start",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.llama",  # for the layers that most models share
)
# A GPU's worker is left out, since a replica may first have to hide FlashInfer from it.
_ON_A_CPU = ("deployments.engine.vllm_cpu_worker",)


def import_ahead() -> str | None:
    """Make the imports. Return why this process must not be forked, if there is a reason."""
    if not may_patch():
        return f"raygate was not tested on vLLM {installed_version()}"

    from vllm.platforms import current_platform

    if current_platform.is_cuda():
        cards = range(current_platform.device_count())
        # vLLM's imports remember what the first card can do.
        if len({current_platform.get_device_name(card) for card in cards}) > 1:
            return "its GPUs are of several kinds"

    for name in _OF_EVERY_REPLICA:
        import_module(name)
    if current_platform.is_cpu():
        for name in _ON_A_CPU:
            import_module(name)

    if _has_begun_to_use_cuda():
        return "an import has begun to use CUDA, which a fork cannot go on with"
    if threading.active_count() > 1:
        return "an import has started a thread, which a fork would lack"
    return None


def _has_begun_to_use_cuda() -> bool:
    import torch

    files = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            files.add(os.readlink(link))
    # CUDA's driver opens this device as it starts. NVML, which only asks about the cards, does not.
    return torch.cuda.is_initialized() or "/dev/nvidia-uvm" in files
