"""The engine settings and environment that are chosen for the user."""

import os
from dataclasses import dataclass
from typing import Any, Literal

import psutil

from deployments.engine.scheduler import SCHEDULER
from gateway.models import ModelSpec

_DEFAULTS = {"max_num_seqs": 256, "scheduling_policy": "priority"}
_GENERATION_DEFAULTS = {
    "scheduler_cls": SCHEDULER,
    # With free whitespace a model can pad JSON until the output limit.
    "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
}
_CPU_DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 30,
    "max_model_len": "auto",  # the model's own, or as much of it as the cache holds
}
LOADED_LORAS = 16
_LORAS_IN_A_STEP = 4
_CPU_STEP_TOKENS = 256
_GPU_MEMORY_SHARE = 0.9


@dataclass(frozen=True)
class EnginePlan:
    model: ModelSpec
    device: Literal["cpu", "gpu"]
    cpu_workers: int = 1  # of all CPU models together, which share a node's cores
    chat_template: str | None = None  # the text, read where the config is, since other nodes may lack the file
    spans_nodes: bool = False

    @property
    def gpus(self) -> float:
        return 0 if self.device == "cpu" else self.model.gpus or self.model.workers

    @property
    def settings(self) -> dict[str, Any]:
        generates = self.model.task == "generate"
        settings: dict[str, Any] = {**_DEFAULTS, **(_GENERATION_DEFAULTS if generates else {"runner": "pooling"})}
        if self.device == "cpu":
            settings |= _CPU_DEFAULTS
            # A step cannot be interrupted, so a long one would stall other streams and outlast an abort.
            if generates and self.model.engine.get("enable_chunked_prefill") is not False:
                settings["max_num_batched_tokens"] = max(_CPU_STEP_TOKENS, self.model.engine.get("max_num_seqs", 0))
        elif self.model.gpus:
            settings["gpu_memory_utilization"] = round(_GPU_MEMORY_SHARE * self.model.gpus, 4)
        if self.model.engine.get("enable_lora"):
            batched = int(self.model.engine.get("max_loras", _LORAS_IN_A_STEP))
            settings |= {"max_loras": batched, "max_cpu_loras": max(batched, LOADED_LORAS)}
        if self.spans_nodes:
            settings["distributed_executor_backend"] = "ray"
        elif self.model.workers > 1:
            # Inside a Ray actor vLLM would pick Ray's executor, which looks for GPUs beyond those the actor holds.
            settings["distributed_executor_backend"] = "mp"
        return settings | self.model.engine

    def environment(self) -> dict[str, str]:
        """Defaults for the replica's own node."""
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            # A fork of a Ray worker inherits its threads' locks.
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            # vLLM hands out a step in slices of this many requests, and each slice would be a frame.
            "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE": str(self.settings["max_num_seqs"]),
        }
        if self.device == "cpu":
            cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
            environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
            # Keeps a lone worker inside the engine's process. Apart, the two spin on each other and take two cores.
            environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            # glibc would hand each step's large tensors back to the kernel, and fault them in again.
            environment["MALLOC_MMAP_MAX_"] = "0"
            environment["MALLOC_TRIM_THRESHOLD_"] = str(1 << 30)
            environment["OMP_NUM_THREADS"] = str(max(1, cores // self.cpu_workers))
            if self.settings["enforce_eager"] is True:
                # The sampler would still compile on first use: a stall of 20 s, or a crash with no C++ compiler.
                environment["TORCH_COMPILE_DISABLE"] = "1"
        return environment
