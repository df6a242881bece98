"""This module starts vLLM's engine. Import it only once the process's environment is set."""

import os
import sysconfig
from typing import Any

import ray
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from deployments.engine.kernels import check_model_kernels, choose_kernels
from deployments.engine.toolkit import Toolkit
from deployments.engine.vllm_arguments import inspecting_in_process
from deployments.engine.vllm_metrics import EngineMetrics
from deployments.engine.vllm_scheduler import create_config
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.errors import ConfigError
from gateway.vllm_versions import check_not_too_old, may_patch, needs_patch, untested_warning

_CPU_WORKER = "deployments.engine.vllm_cpu_worker.Worker"
# With this context, vLLM sizes a step by the card, as `vllm serve` does.
_AS_VLLM_SERVE = UsageContext.OPENAI_API_SERVER


def start_llm(args: Any, device: str) -> Any:
    """Start an engine with these arguments of vLLM's, and return its `AsyncLLM`."""
    # FlashInfer runs a bare `ninja`, and nothing has activated the environment that holds it.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])

    check_not_too_old()
    _check_build(device)
    config = _cpu_config(args) if device == "cpu" else _gpu_config(args)

    if config.parallel_config.distributed_executor_backend == "ray":
        # The engine's processes are spawned, and would start a Ray of their own.
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address

    stat_loggers = []
    if not args.disable_log_stats:
        stat_loggers.append(EngineMetrics)

    if may_patch():
        return _start_patched(args, config, stat_loggers)
    return _start_unpatched(args, config, stat_loggers)


def _start_unpatched(args: Any, config: Any, stat_loggers: list[Any]) -> Any:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "ray" and parallel.data_parallel_size > 1:
        raise ConfigError(f"engine.data_parallel_size: {needs_patch('spreading ranks over nodes')}")

    logger.warning(untested_warning())
    return AsyncLLM.from_vllm_config(
        config, stat_loggers=stat_loggers, enable_log_requests=args.enable_log_requests, disable_log_stats=True
    )


def _start_patched(args: Any, config: Any, stat_loggers: list[Any]) -> Any:
    # These are imported here, since an untested release may lack them.
    from vllm.envs import enable_envs_cache
    from vllm.v1.executor import Executor

    from deployments.engine.vllm_executor import prepare_for_ray

    executor = Executor.get_class(config)
    if config.parallel_config.distributed_executor_backend == "ray":
        executor = prepare_for_ray(config.parallel_config, executor)

    # `log_stats=False` turns off only vLLM's own loggers, and leaves those that are given.
    llm = AsyncLLM(config, executor, log_stats=False, log_requests=args.enable_log_requests, stat_loggers=stat_loggers)

    # Without the cache, vLLM reads the environment for every token.
    enable_envs_cache()
    if config.model_config.runner_type == "pooling":
        _send_in_bursts(llm.engine_core)
    return llm


def _check_build(device: str) -> None:
    built_for = "cpu" if current_platform.is_cpu() else "gpu"
    if built_for != device:
        raise ConfigError(
            f"device: it is placed on a {device.upper()}, but the installed vLLM is the {built_for.upper()} build. "
            f"Set `device: {built_for}`, or install raygate with the extra `{device}` in a new environment"
        )


def _cpu_config(args: Any) -> Any:
    if args.worker_cls == "auto" and may_patch():
        args.worker_cls = _CPU_WORKER
    with inspecting_in_process():
        return create_config(args, _AS_VLLM_SERVE)


def _gpu_config(args: Any) -> Any:
    toolkit = Toolkit.find()
    choose_kernels(args, toolkit)
    config = create_config(args, _AS_VLLM_SERVE)
    check_model_kernels(config.model_config.hf_text_config, toolkit)
    return config


def _send_in_bursts(core: Any) -> None:
    """Have all of a shard's inputs checked before any is sent, or the engine would start a step with the first few."""
    send = core.add_request_async

    async def send_soon(request: Any) -> None:
        spawn(send(request), detached=True)

    core.add_request_async = send_soon
