"""Settings with which the fixtures' models share one GPU, and answer there as they do on a CPU."""

import math
from importlib import metadata

GPU_BUILD = any(metadata.distributions(name="vllm"))
# The tests compare with transformers in float32, and count on a CPU engine's number of slots.
_AS_ON_CPU = {"dtype": "float32", "enforce_eager": True, "max_num_seqs": 256, "kv_cache_memory_bytes": 1 << 30}


def with_share(model, share=0.2, gpu=GPU_BUILD):
    """The model, for the installed build of vLLM. A scripted engine needs no card under either."""
    model = {name: value for name, value in model.items() if name != "gpus"}
    if not gpu or model["name"].startswith("scripted"):
        return model | {"device": "cpu"}
    engine = _AS_ON_CPU | model.get("engine", {})
    if engine.get("enable_lora"):
        engine["dtype"] = "float16"  # LoRA's GPU kernels take no float32
    return model | {"device": "gpu", "gpus": share, "engine": engine}


def sharing_one_gpu(models, deployments, gpu=GPU_BUILD):
    replicas = {each["name"]: each.get("num_replicas", 1) for each in deployments}
    engines = sum(replicas.get(each["name"], 1) for each in models if not each["name"].startswith("scripted"))
    return [with_share(each, math.floor(100 / engines) / 100, gpu) for each in models]
