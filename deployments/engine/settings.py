"""The engine settings and environment that are chosen for the user."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import orjson
import psutil

from deployments.engine.kernels import kernel_environment
from deployments.engine.toolkit import Toolkit
from deployments.engine.vllm_scheduler import SCHEDULER
from gateway.config.models import ModelSpec, Prefiller

# vLLM's default `max_num_seqs` on the cards that are known to be small, and on the largest.
_SMALL_CARDS = frozenset({"T4", "V100", "A10G", "L4", "L40S", "A100", "A100-40G", "A100-80G"})
_FEW_SEQUENCES, _MANY_SEQUENCES = 256, 1024
# A replica takes this many requests for each slot. The surplus waits in the engine, to fill a free slot at once.
PLACES_PER_SLOT = 2
_CPU_DEFAULTS = {
    "max_num_seqs": _FEW_SEQUENCES,
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 30,
    "max_model_len": "auto",  # the model's own, or as much of it as the cache holds
}
_NIXL = {"kv_connector": "NixlConnector", "kv_load_failure_policy": "recompute"}
LOADED_LORAS = 16
_LORAS_IN_A_STEP = 4
_CPU_STEP_TOKENS = 256
_GPU_MEMORY_SHARE = 0.92  # vLLM's default


@dataclass(frozen=True)
class EnginePlan:
    model: ModelSpec
    device: Literal["cpu", "gpu"]
    cpu_workers: int = 1  # of all CPU replicas on the node, which share its cores
    chat_template: str | None = None  # the text, read where the config is, since other nodes may lack the file
    spans_nodes: bool = False

    @property
    def gpus(self) -> float:
        return 0 if self.device == "cpu" else self.model.gpus or self.model.workers

    @property
    def transfers_cache(self) -> bool:
        return bool(self.model.prefill) or isinstance(self.model, Prefiller)

    @property
    def slots(self) -> int:
        """The most sequences that a replica can run at once, on any card that it may get."""
        if (given := self.settings.get("max_num_seqs")) is not None:
            return int(given) * self.model.ranks
        usual = _FEW_SEQUENCES if self.model.accelerator_type in _SMALL_CARDS else _MANY_SEQUENCES
        return usual * (2 if self.model.engine.get("performance_mode") == "throughput" else 1) * self.model.ranks

    @property
    def settings(self) -> dict[str, Any]:
        generates = self.model.task == "generate"
        settings: dict[str, Any] = {"scheduling_policy": "priority"}
        settings |= {"scheduler_cls": SCHEDULER} if generates else {"runner": "pooling"}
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
        if self.transfers_cache:
            role = "kv_producer" if isinstance(self.model, Prefiller) else "kv_consumer"
            settings["kv_transfer_config"] = _NIXL | {"kv_role": role}
        settings |= self.model.engine
        settings.pop("hf_token", None)  # vLLM gets it as a variable, which all of its downloads read
        if folder := self.model.hub_options["cache_dir"]:
            settings["download_dir"] = folder
        if generates:
            settings["structured_outputs_config"] = _grammar_settings(settings.get("structured_outputs_config", {}))
        return settings

    def environment(self) -> dict[str, str]:
        """Defaults for the replica's own node."""
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            # vLLM would give up after 600 s, in the middle of a large download. Its timer takes no longer time.
            "VLLM_ENGINE_READY_TIMEOUT_S": str(24 * 86400),
            # A fork of a Ray worker inherits its threads' locks.
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            # vLLM hands out a step in slices of this many requests, and each slice would be a frame.
            "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE": str(self.slots),
        }
        if self.device == "gpu":
            environment |= kernel_environment(Toolkit.find())
        else:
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


def _grammar_settings(given: Any) -> Any:
    """The user's keys over ours. What is not a mapping is left for vLLM's parser to refuse."""
    if isinstance(given, str):
        with suppress(orjson.JSONDecodeError):
            given = orjson.loads(given)
    if not isinstance(given, dict):
        return given
    backend = given.get("backend", "xgrammar")
    # With free whitespace a model can pad JSON until the output limit. Only these two can forbid it.
    return {"backend": backend, "disable_any_whitespace": backend in ("xgrammar", "guidance")} | given
