"""This module keeps vLLM to the GPU kernels that this machine can build. vLLM would find out only when one fails.

These kernels change when there is no CUDA toolkit and none of FlashInfer's are prebuilt. vLLM prefers the first
column, so the second is probably slower, but the difference has not been measured.

    Work                                                       With a toolkit   Without
    Top-p and top-k sampling                                   FlashInfer       vLLM's own
    Attention on a B200                                        FlashInfer       FlashAttention (CUTLASS for DeepSeek's)
    Attention with an FP8 cache on an L40S                     FlashInfer       Triton
    Linear attention, as in Qwen3-Next, on an H100 or a B200   FlashInfer       Triton
    Block-quantized FP8 weights on an H100 or a B200           DeepGEMM         CUTLASS
    Experts on a B200                                          FlashInfer       Triton
    All-reduce between cards                                   FlashInfer       vLLM's own, or NCCL
"""

import os
import sys
from typing import Any

from deployments.engine.toolkit import CUDA_MAJOR, Toolkit
from deployments.util.log import logger
from gateway.errors import ConfigError
from gateway.vllm_versions import may_patch

WORKER_WITHOUT_FLASHINFER = "deployments.engine.vllm_worker.Worker"
# The second of these is for FlashInfer's own copy of DeepGEMM.
_DEEP_GEMM_SWITCHES = ("VLLM_USE_DEEP_GEMM", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER")
_FLASHINFER_SWITCHES = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER")
_GET_TOOLKIT = f"install the CUDA {CUDA_MAJOR} toolkit, and set CUDA_HOME if it is not in /usr/local/cuda"


def kernel_environment(toolkit: Toolkit) -> dict[str, str]:
    """Return the variables that choose vLLM's kernels. The user's own variables override them."""
    if toolkit.cuda_home:
        # FlashInfer would go by the first nvcc on PATH, which may be a link, a wrapper or another version.
        return {"CUDA_HOME": str(toolkit.cuda_home)}

    switches = list(_DEEP_GEMM_SWITCHES)
    if not _has_flashinfer_kernels(toolkit):
        switches.extend(_FLASHINFER_SWITCHES)
    return dict.fromkeys(switches, "0")


def choose_kernels(args: Any, toolkit: Toolkit) -> None:
    """Change vLLM's engine arguments, for the kernels that no variable turns off."""
    if toolkit.c_problem:
        raise ConfigError(
            f"{toolkit.c_problem}, so Triton cannot build the kernels that every GPU model needs. "
            "On Debian or Ubuntu, run `apt-get install g++ python3-dev`"
        )
    if toolkit.cuda_home:
        return

    if _has_flashinfer_kernels(toolkit) or not may_patch() or _asks_for_flashinfer(args):
        logger.warning(
            "Nothing can be compiled with nvcc, because %s. DeepGEMM is off unless you set VLLM_USE_DEEP_GEMM, "
            "which may slow FP8 models, and FlashInfer has only the kernels that are already built. To get all, %s.",
            toolkit.cuda_problem,
            _GET_TOOLKIT,
        )
        return

    hide_flashinfer()
    if args.worker_cls == "auto":
        args.worker_cls = WORKER_WITHOUT_FLASHINFER
    # vLLM chooses this backend without looking whether FlashInfer can be imported.
    if not args.gdn_prefill_backend:
        args.gdn_prefill_backend = "triton"
    logger.warning(
        "FlashInfer's and DeepGEMM's kernels are off, because %s. vLLM's own take their place. They may be slower "
        "for top-p and top-k sampling, for FP8, FP4 and MoE models, between GPUs, and for attention on Blackwell. "
        "To get all kernels, %s. `vllm download-kernels` gets FlashInfer's without it.",
        toolkit.cuda_problem,
        _GET_TOOLKIT,
    )


def check_model_kernels(hf_config: Any, toolkit: Toolkit) -> None:
    """Refuse a model whose kernels cannot be built. Call it ahead of the weights, which take a long time to load."""
    has_sparse_attention = hasattr(hf_config, "index_topk")
    has_deep_gemm = toolkit.cuda_home or os.environ.get("VLLM_USE_DEEP_GEMM") == "1"
    if has_sparse_attention and not has_deep_gemm:
        raise ConfigError(f"its sparse attention runs only on DeepGEMM, but {toolkit.cuda_problem}: {_GET_TOOLKIT}")


def hide_flashinfer() -> None:
    """Make FlashInfer fail to import, since vLLM passes over an attention backend only for that reason."""
    sys.modules["flashinfer"] = None  # type: ignore[assignment]

    # If this module of vLLM's is already imported, it remembers having found FlashInfer.
    wrappers = sys.modules.get("vllm.utils.flashinfer")
    if wrappers:
        wrappers.has_flashinfer.cache_clear()


def _has_flashinfer_kernels(toolkit: Toolkit) -> bool:
    return toolkit.has_prebuilt_kernels or os.environ.get("VLLM_HAS_FLASHINFER_CUBIN") == "1"


def _asks_for_flashinfer(args: Any) -> bool:
    backends = [value for name, value in vars(args).items() if name.endswith("_backend")]
    backends += [args.attention_config.backend, args.kernel_config.moe_backend, args.mamba_config.backend]
    if any("flashinfer" in str(backend).lower() for backend in backends):
        return True

    switches = [value for name, value in os.environ.items() if name.startswith("VLLM_") and "USE_FLASHINFER" in name]
    return "1" in switches
