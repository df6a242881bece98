"""This module runs vLLM's Ray executor inside the placement group that Serve made for the replica.

vLLM's own way to spread data-parallel ranks makes placement groups that Serve does not know of. Here each rank's
scheduler is a process on the replica's node, and its workers are in its part of the replica's bundles.
"""

import os
import signal
import sysconfig
from typing import Any

import ray
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2
from vllm.v1.executor.ray_utils import get_bundles_sorted_by_node


def prepare_for_ray(parallel_config: Any, usual_executor: type) -> type:
    """Ready a config for workers on Ray, and return the executor to use."""
    if parallel_config.data_parallel_size > 1:
        parallel_config.data_parallel_master_ip = ray.util.get_node_ip_address()
        # Otherwise vLLM looks for every rank's GPUs on this node. Ray gives each worker its true one later.
        parallel_config.assigned_physical_gpu_ids = list(range(parallel_config.world_size_across_dp))

    if usual_executor is RayExecutorV2 and parallel_config.placement_group:
        return BundleExecutor
    return usual_executor


class BundleExecutor(RayExecutorV2):  # type: ignore[misc]
    """This runs in each rank's engine process, and starts that rank's workers in its own part of the bundles."""

    def _init_executor(self) -> None:
        parallel = self.parallel_config
        # Ray's own handler would end this process without the engine's shutdown, which stops the workers.
        on_terminate = signal.getsignal(signal.SIGTERM)
        ray.init(runtime_env=parallel.ray_runtime_env, log_to_driver=False)
        signal.signal(signal.SIGTERM, on_terminate)

        # This node's bundles come first, so the very first worker is at the address where the others look for it.
        bundles = [str(index) for index, *_ in get_bundles_sorted_by_node(parallel.placement_group)]
        first = parallel.data_parallel_index * parallel.world_size
        own_bundles = bundles[first : first + parallel.world_size]
        os.environ.setdefault("VLLM_RAY_BUNDLE_INDICES", ",".join(own_bundles))
        super()._init_executor()

    def _build_runtime_env(self) -> dict[str, Any]:
        """Add the variables that a worker needs from its start.

        vLLM copies the replica's other variables only after the worker's imports, and only those that it lacks.
        """
        runtime_env: dict[str, Any] = super()._build_runtime_env()
        runtime_env["env_vars"].setdefault("PATH", sysconfig.get_path("scripts") + ":${PATH}")
        if self.load_config.download_dir:
            runtime_env["env_vars"]["HF_HUB_CACHE"] = self.load_config.download_dir
        return runtime_env
