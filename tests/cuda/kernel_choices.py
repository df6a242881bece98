"""Runs on a stand-in machine: builds models without their weights, as a worker does, and lists the kernels in them."""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch.overrides import TorchFunctionMode

from gateway.errors import ConfigError
from tests.cuda.card import described_card

_KERNEL = re.compile(r"Kernel$|Experts|(Attention|Infer|Attn|MLA|Prefill)Backend$")


class _NoMemory(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "meta"} if kwargs.get("device") is not None else {}))


def _kernels_in(model):
    holders = [each for layer in model.modules() for each in (layer, getattr(layer, "quant_method", None) or layer)]
    parts = [part for holder in holders for part in vars(holder).values()]
    names = {(part if isinstance(part, type) else type(part)).__name__ for part in parts}
    linear = {f"{each.gdn_prefill_backend} GDN" for each in holders if hasattr(each, "gdn_prefill_backend")}
    return {name for name in names if _KERNEL.search(name)} | linear


def _sampler_and_all_reduce(config):
    from vllm import envs
    from vllm.distributed.device_communicators.flashinfer_all_reduce import fi_ar_available
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    used = {
        "FlashInfer sampler": flashinfer_sampler_supported(),
        "FlashInfer all-reduce": fi_ar_available and envs.VLLM_ALLREDUCE_USE_FLASHINFER,
        "FlashInfer fused all-reduce": config.compilation_config.pass_config.fuse_allreduce_rms,
    }
    return {name for name, is_used in used.items() if is_used}


def _build(config):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.distributed.parallel_state import destroy_model_parallel
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, "tcp://127.0.0.1:0", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), _NoMemory():
            model = initialize_model(config)
        destroy_model_parallel()
    return model


def _in_worker(configs):
    """As in vLLM, the configs have been unpickled, with all that they import, before the worker's class is."""
    from vllm.utils.import_utils import resolve_obj_by_qualname

    kernels = {}
    with described_card():
        for name, config in configs.items():
            resolve_obj_by_qualname(config.parallel_config.worker_cls)
            is_alone = config.parallel_config.world_size == 1
            kernels[name] = sorted(_kernels_in(_build(config)) if is_alone else _sampler_and_all_reduce(config))
    return kernels


def answer(models):
    """For each model its kernels, or why it was refused."""
    from tests.cuda.engine_configs import our_config

    configs, refusals = {}, {}
    for name, model in models.items():
        try:
            configs[name] = our_config(model)
        except ConfigError as error:
            refusals[name] = str(error)
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as worker:
        return worker.submit(_in_worker, configs).result() | refusals
