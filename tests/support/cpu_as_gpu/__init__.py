"""vLLM's CPU build with what it keeps for GPUs: the Ray executor, asynchronous scheduling and expert parallelism.

The workers then hold logical GPUs and compute on the processor. vLLM finds this as a platform plugin.
"""

import os
from pathlib import Path


def plugin_environment(folder):
    """Variables under which vLLM, in any process, picks the platform."""
    (info := Path(folder, "cpu_as_gpu-0.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-as-gpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ncpu_as_gpu = {__name__}:platform\n")
    paths = [str(folder), str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]  # which may hold a newer vLLM
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def platform():
    return "tests.support.cpu_as_gpu.cpu_platform.Platform"
