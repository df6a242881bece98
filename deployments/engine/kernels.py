"""Keeping vLLM to the GPU kernels that this machine can build. vLLM itself finds out only when one fails to compile."""

import os
import sys
from typing import Any

from deployments.engine.toolkit import CUDA_MAJOR, Toolkit
from deployments.util.log import logger
from gateway.errors import ConfigError

WORKER_WITHOUT_FLASHINFER = "deployments.engine.vllm_worker.Worker"
_DEEP_GEMM_SWITCHES = ("VLLM_USE_DEEP_GEMM", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER")  # FlashInfer has its own copy
_FLASHINFER_SWITCHES = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER")
_GET_TOOLKIT = f"install the CUDA {CUDA_MAJOR} toolkit, and set CUDA_HOME if it is not in /usr/local/cuda"


def kernel_environment(toolkit: Toolkit) -> dict[str, str]:
    """Defaults, which the user's own variables override."""
    if toolkit.cuda_home:
        # FlashInfer would go by the first nvcc on PATH, which may be a link, a wrapper or another version.
        return {"CUDA_HOME": str(toolkit.cuda_home)}
    return dict.fromkeys(_DEEP_GEMM_SWITCHES + (() if _has_flashinfer_kernels(toolkit) else _FLASHINFER_SWITCHES), "0")


def choose_kernels(args: Any, toolkit: Toolkit) -> None:
    """Changes vLLM's engine arguments, for the kernels that no variable turns off."""
    if toolkit.c_problem:
        raise ConfigError(
            f"{toolkit.c_problem}, so Triton cannot build the kernels that every GPU model needs. "
            "On Debian or Ubuntu, run `apt-get install g++ python3-dev`"
        )
    if toolkit.cuda_home:
        return
    if _has_flashinfer_kernels(toolkit) or _asks_for_flashinfer(args):
        logger.warning(
            "Nothing can be compiled with nvcc, because %s. DeepGEMM is off unless you set VLLM_USE_DEEP_GEMM, "
            "which may slow FP8 models, and FlashInfer has only the kernels that are already built. To get all, %s.",
            toolkit.cuda_problem,
            _GET_TOOLKIT,
        )
        return
    hide_flashinfer()
    args.worker_cls = WORKER_WITHOUT_FLASHINFER if args.worker_cls == "auto" else args.worker_cls
    args.gdn_prefill_backend = args.gdn_prefill_backend or "triton"  # its choice does not look for FlashInfer
    logger.warning(
        "FlashInfer's and DeepGEMM's kernels are off, because %s. vLLM's own take their place. They may be slower "
        "for top-p and top-k sampling, for FP8, FP4 and MoE models, between GPUs, and for attention on Blackwell. "
        "To get all kernels, %s. `vllm download-kernels` gets FlashInfer's without it.",
        toolkit.cuda_problem,
        _GET_TOOLKIT,
    )


def check_model_kernels(hf_config: Any, toolkit: Toolkit) -> None:
    """Ahead of the weights, which for these models take a long time to load."""
    if hasattr(hf_config, "index_topk") and not toolkit.cuda_home and os.environ.get("VLLM_USE_DEEP_GEMM") != "1":
        raise ConfigError(f"its sparse attention runs only on DeepGEMM, but {toolkit.cuda_problem}: {_GET_TOOLKIT}")


def hide_flashinfer() -> None:
    """vLLM picks an attention backend if it can be imported, and passes over one that cannot."""
    sys.modules["flashinfer"] = None  # type: ignore[assignment]
    if wrappers := sys.modules.get("vllm.utils.flashinfer"):  # which looked for it when it was imported
        wrappers.has_flashinfer.cache_clear()


def _has_flashinfer_kernels(toolkit: Toolkit) -> bool:
    return toolkit.has_prebuilt_kernels or os.environ.get("VLLM_HAS_FLASHINFER_CUBIN") == "1"


def _asks_for_flashinfer(args: Any) -> bool:
    backends = [value for name, value in vars(args).items() if name.endswith("_backend")]
    backends += [args.attention_config.backend, args.kernel_config.moe_backend, args.mamba_config.backend]
    switches = [value for name, value in os.environ.items() if name.startswith("VLLM_") and "USE_FLASHINFER" in name]
    return "1" in switches or any("flashinfer" in str(each).lower() for each in backends)
