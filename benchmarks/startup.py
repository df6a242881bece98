"""The time from the command to the first reply, for `raygate serve MODEL` and for `vllm serve`."""

import os
import tempfile
import time
from unittest.mock import patch

import httpx

from benchmarks.report import compare
from tests.support.server import Server, short_config
from tests.support.tiny_model import SMOL
from tests.support.vllm_serve import VllmServe

# Each row's engine settings, and whether vLLM has started this kind of model before.
_CASES = {
    "first start on a machine, s": ({}, False),
    "a later start, s": ({"max_model_len": 2048}, True),
    "the same with a rare flag, s": ({"max_logprobs": 5}, True),
}


def _raygate(model, folder):
    config = short_config()
    flags = [f"--{name}={value}" for name, value in model["engine"].items()]
    return Server(config, folder, [model["source"], "--port", config["port"], *flags])


def _seconds(start, engine, is_cached, folder):
    cache = {"VLLM_CACHE_ROOT": f"{folder}/vllm" if is_cached else tempfile.mkdtemp(dir=folder)}
    began = time.monotonic()
    with patch.dict(os.environ, cache), start({"name": SMOL, "source": SMOL, "engine": engine}, folder) as server:
        request = {"model": SMOL, "prompt": "Hi", "max_tokens": 1}
        url = f"{server.wait_until_ready().url}/v1/completions"
        httpx.post(url, json=request, trust_env=False, timeout=600).raise_for_status()
        return time.monotonic() - began


def run(options, folder):
    starts = {"raygate": _raygate, "vllm serve": VllmServe}
    _seconds(VllmServe, {}, True, folder)  # fills the disk's cache and vLLM's, for both
    rounds = {name: [] for name in starts}
    for name, start in [*starts.items()] * options.rounds:
        rounds[name].append({row: _seconds(start, *case, folder) for row, case in _CASES.items()})
    return [compare(rounds)]
