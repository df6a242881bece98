"""The time from a request for an unloaded SmolLM2 to its first token, beside a start of `vllm serve`."""

import time

import httpx

from benchmarks.report import compare
from deployments.cluster.ray_internals import resources_of_this_machine
from tests.support.server import Server, eventually, short_config
from tests.support.standby import replica_process, standby_is_ready
from tests.support.tiny_model import SMOL
from tests.support.vllm_serve import VllmServe

_ROWS = ("with free room, s", "in place of an idle model, s", "after its replica is killed, s")
_PAST_ITS_STAY_S = 6


def _first_token_s(url, model, began_at):
    request = {"model": model, "prompt": "Hi", "max_tokens": 1}
    httpx.post(f"{url}/v1/completions", json=request, trust_env=False, timeout=600).raise_for_status()
    return time.monotonic() - began_at


def _vllm_serve(folder):
    began_at = time.monotonic()
    with VllmServe({"name": SMOL, "source": SMOL}, folder) as server:
        return dict.fromkeys(_ROWS, _first_token_s(server.wait_until_ready().url, SMOL, began_at))


def _raygate(folder):
    whole_machine = {"ray_actor_options": {"num_cpus": resources_of_this_machine()["CPU"] - 0.5}}
    models = [{"name": name, "source": SMOL, "replicas": {"min": 0}, "deployment": whole_machine} for name in "ab"]
    with Server(short_config(*models), folder) as server:
        server.wait_until_ready()
        eventually(lambda: standby_is_ready(server), timeout=120, period=0.5)
        print(f"The standby takes {_standby_bytes(server) >> 20} MiB.")

        times = [_first_token_s(server.url, "a", time.monotonic())]
        time.sleep(_PAST_ITS_STAY_S)
        times.append(_first_token_s(server.url, "b", time.monotonic()))
        replica_process(server, "b").kill()
        times.append(_first_token_s(server.url, "b", time.monotonic()))
    return dict(zip(_ROWS, times, strict=True))


def _standby_bytes(server):
    (actor,) = [process for process in server.tree() if process.cmdline()[0].startswith("ray::Standby")]
    return sum(process.memory_full_info().pss for process in [actor, *actor.children()])


def run(options, folder):
    _vllm_serve(folder)  # fills the disk's cache and vLLM's, for both
    rounds = {"raygate": [], "vllm serve": []}
    for _ in range(options.rounds):
        rounds["raygate"].append(_raygate(folder))
        rounds["vllm serve"].append(_vllm_serve(folder))
    return [compare(rounds)]
