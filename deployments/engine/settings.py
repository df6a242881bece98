"""This module chooses the engine's settings and environment, where the user has not."""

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

_SMALL_CARDS = frozenset({"T4", "V100", "A10G", "L4", "L40S", "A100", "A100-40G", "A100-80G"})
# These are vLLM's defaults for `max_num_seqs` on the small cards, and on the largest.
_FEW_SEQUENCES = 256
_MANY_SEQUENCES = 1024
# A replica takes this many requests for each slot. The surplus waits in the engine, to fill a free slot at once.
PLACES_PER_SLOT = 2
_CPU_DEFAULTS = {
    "max_num_seqs": _FEW_SEQUENCES,
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 30,
    "max_model_len": "auto",  # the model's own, or as much of it as the cache holds
}
_NIXL = {
    "kv_connector": "NixlConnector",
    "kv_connector_module_path": "deployments.engine.vllm_connector",
    "kv_load_failure_policy": "recompute",
}
_SPEECH_LOGPROBS = 128  # one for each of Whisper's languages
LOADED_LORAS = 16
_LORAS_IN_A_STEP = 4
_CPU_STEP_TOKENS = 256
_GPU_MEMORY_SHARE = 0.92  # of a card, for all of the models that share it


@dataclass(frozen=True)
class EnginePlan:
    """A plan says where a model's replicas run. Each replica works out its engine's settings from it."""

    model: ModelSpec
    device: Literal["cpu", "gpu"]
    cpu_workers: int = 1  # of all CPU replicas on the node, which share its cores
    chat_template: str | None = None  # the text, read where the config is, since other nodes may lack the file
    spans_nodes: bool = False

    @property
    def gpus(self) -> float:
        if self.device == "cpu":
            return 0
        return self.model.gpus or self.model.workers

    @property
    def transfers_cache(self) -> bool:
        return bool(self.model.prefill) or isinstance(self.model, Prefiller)

    @property
    def slots(self) -> int:
        """Return the most sequences that a replica can run at once, on any card that it may get."""
        return self._slots_of_a_rank() * self.model.ranks

    def _slots_of_a_rank(self) -> int:
        given = self.settings.get("max_num_seqs")
        if given is not None:
            return int(given)

        slots = _MANY_SEQUENCES
        if self.model.accelerator_type in _SMALL_CARDS:
            slots = _FEW_SEQUENCES
        if self.model.engine.get("performance_mode") == "throughput":
            slots *= 2
        return slots

    @property
    def settings(self) -> dict[str, Any]:
        """Return a new dict of the engine's settings, with the user's laid over ours."""
        settings = self._default_settings() | self.model.engine

        # vLLM gets the token as a variable instead, which all of its downloads read.
        settings.pop("hf_token", None)
        cache_folder = self.model.hub_options["cache_dir"]
        if cache_folder:
            settings["download_dir"] = cache_folder

        if self.model.task == "generate":
            settings["structured_outputs_config"] = _grammar_settings(settings.get("structured_outputs_config", {}))
        return settings

    def _default_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"scheduling_policy": "priority"}
        if self.model.task == "generate":
            settings["scheduler_cls"] = SCHEDULER
        elif self.model.task == "transcribe":
            settings["max_logprobs"] = _SPEECH_LOGPROBS
        else:
            settings["runner"] = "pooling"

        if self.device == "cpu":
            settings |= self._cpu_settings()
        elif self.model.gpus and self.model.gpus < 1:
            settings["gpu_memory_utilization"] = round(_GPU_MEMORY_SHARE * self.model.gpus, 4)

        if self.model.engine.get("enable_lora"):
            loras_in_a_step = int(self.model.engine.get("max_loras", _LORAS_IN_A_STEP))
            settings["max_loras"] = loras_in_a_step
            settings["max_cpu_loras"] = max(loras_in_a_step, LOADED_LORAS)

        if self.spans_nodes:
            settings["distributed_executor_backend"] = "ray"
        elif self.model.workers > 1:
            # Inside a Ray actor vLLM would pick Ray's executor, which looks for GPUs beyond those the actor holds.
            settings["distributed_executor_backend"] = "mp"

        if isinstance(self.model, Prefiller):
            settings["kv_transfer_config"] = _NIXL | {"kv_role": "kv_producer"}
        elif self.model.prefill:
            settings["kv_transfer_config"] = _NIXL | {"kv_role": "kv_consumer"}
        return settings

    def _cpu_settings(self) -> dict[str, Any]:
        settings = dict(_CPU_DEFAULTS)
        # A step cannot be interrupted, so a long one would stall other streams and outlast an abort.
        can_split_prompts = self.model.engine.get("enable_chunked_prefill") is not False
        if self.model.task == "generate" and can_split_prompts:
            settings["max_num_batched_tokens"] = max(_CPU_STEP_TOKENS, self.model.engine.get("max_num_seqs", 0))
        return settings

    def environment(self) -> dict[str, str]:
        """Return the default variables for an engine on this node."""
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            # vLLM would give up after 600 s, in the middle of a large download. This is as long as its timer allows.
            "VLLM_ENGINE_READY_TIMEOUT_S": str(24 * 86400),
            # A fork of a Ray worker inherits its threads' locks.
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            # vLLM hands out a step in slices of this many requests, and each slice would be a frame.
            "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE": str(self.slots),
        }
        if self.transfers_cache:
            # NIXL can copy a hybrid model's state only in this layout, which vLLM chooses by itself only on a CPU.
            environment["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"
        if self.device == "gpu":
            environment["TRITON_CACHE_DIR"] = _triton_cache()
            return environment | kernel_environment(Toolkit.find())
        return environment | self._cpu_environment()

    def _cpu_environment(self) -> dict[str, str]:
        physical_cores = psutil.cpu_count(logical=False) or 1
        cores = min(len(os.sched_getaffinity(0)), physical_cores)
        environment = {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # This keeps a lone worker inside the engine's process. Apart, the two spin and take two cores.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            # glibc would hand each step's large tensors back to the kernel, and fault them in again.
            "MALLOC_MMAP_MAX_": "0",
            "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
            "OMP_NUM_THREADS": str(max(1, cores // self.cpu_workers)),
        }
        if self.settings["enforce_eager"] is True:
            # The sampler would still compile on first use, which stalls for 20 s, or crashes with no C++ compiler.
            environment["TORCH_COMPILE_DISABLE"] = "1"
            # With only that variable, torch raises in a function that asks for a whole graph, as logprobs' do.
            environment["TORCHDYNAMO_DISABLE"] = "1"
        return environment


def _triton_cache() -> str:
    """Return one folder for Triton's kernels, beside all else that vLLM compiles.

    With none named, vLLM and torch each pick one in the middle of a start, and a later start looks in another.
    """
    if "TRITON_HOME" in os.environ:
        return os.path.join(os.environ["TRITON_HOME"], ".triton", "cache")
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    vllm_cache = os.environ.get("VLLM_CACHE_ROOT", os.path.join(caches, "vllm"))
    return os.path.expanduser(os.path.join(vllm_cache, "triton"))


def _grammar_settings(given: Any) -> Any:
    """Lay the user's keys over ours. A value that is not a mapping is left for vLLM's parser to refuse."""
    if isinstance(given, str):
        with suppress(orjson.JSONDecodeError):
            given = orjson.loads(given)
    if not isinstance(given, dict):
        return given

    return {"backend": "xgrammar"} | given
