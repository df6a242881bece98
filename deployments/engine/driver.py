"""This module tells whether NVIDIA's driver can run vLLM's wheels.

`make install` runs this before anything is installed, so it imports only the standard library.
"""

import ctypes
import os
import sys
from importlib import metadata

NEEDED_CUDA = (13, 0)
FIRST_DRIVER = 580  # This is the first driver that has that CUDA.


def cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver runs, or None if there is no driver. This opens no card.

    It asks libcuda, as torch will, so NVIDIA's forward-compatibility libraries count.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    if failed or not version.value:
        return None

    major, rest = divmod(version.value, 1000)
    return major, rest // 10


def old_driver_message() -> str | None:
    """Return what to do about a driver that is too old. Having none is fine, as on a head or in an image's build."""
    # With this, vLLM gives its engine a newer libcuda than the one that this process finds.
    if os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true"):
        return None

    # vLLM 0.32 also has a build for CUDA 12, which someone may have installed for the sake of their driver.
    if any("+cu12" in found.version for found in metadata.distributions(name="vllm")):
        return None

    version = cuda_version()
    if version is None or version >= NEEDED_CUDA:
        return None
    return (
        f"The NVIDIA driver runs CUDA up to {version[0]}.{version[1]}, and vLLM's wheels need {NEEDED_CUDA[0]}. "
        f"Install driver {FIRST_DRIVER} or newer. On a data-centre card you can instead install NVIDIA's "
        f"cuda-compat-{NEEDED_CUDA[0]}-{NEEDED_CUDA[1]} and put its folder on LD_LIBRARY_PATH."
    )


if __name__ == "__main__":
    message = old_driver_message()
    if message:
        sys.exit(f"error: {message}\nTo leave the GPUs unused, add DEVICE=cpu and set `device: cpu` on each model.")
