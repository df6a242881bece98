"""raygate beside other front ends to vLLM, on one tiny model."""

import contextlib
import statistics
from functools import partial

from benchmarks.front_end import costs
from benchmarks.load import run_load
from benchmarks.peers.on_ray import OnRay
from benchmarks.report import compare, spread
from tests.support.server import Server, serve_config
from tests.support.tiny_model import write_tiny_model
from tests.support.vllm_serve import VllmServe

_REPLICA = "  replica, µs"
_RAY_LLM = partial(OnRay, "benchmarks.peers.ray_llm")
_RAY_PEERS = {
    "handles": partial(OnRay, "benchmarks.peers.hops"),
    "Ray Serve LLM": _RAY_LLM,
    "Ray Serve LLM, direct": partial(_RAY_LLM, RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING="1"),
}


def tiny_model(options, folder):
    # On a GPU two engines share the card.
    engine = {"max_num_seqs": options.streams, "max_model_len": 2048, "gpu_memory_utilization": 0.4}
    return {"name": "tiny", "source": write_tiny_model(f"{folder}/tiny"), "engine": engine}


def raygate(model, folder):
    return Server(serve_config(args={"models": [model]}, deployments=[]), folder)


def warmed(server, options):
    run_load(server.wait_until_ready().url, options.streams, tokens=16)
    return server


def measure(server, options, protocol="Chat"):
    lone, _ = run_load(server.url, streams=1, tokens=4, repeats=100, name=protocol)
    rows = costs(server, partial(run_load, server.url, options.streams, options.tokens, name=protocol))
    return rows | {"first token at 1 stream, ms": 1e3 * statistics.median(reply.first_text_s for reply in lone)}


def _in_turns(starts, model, options, folder):
    with contextlib.ExitStack() as running:
        servers = {name: running.enter_context(start(model, folder)) for name, start in starts.items()}
        rounds = {name: [] for name, server in servers.items() if warmed(server, options)}
        for name, server in [*servers.items()] * options.rounds:
            rounds[name].append(measure(server, options))
    return rounds


def run(options, folder):
    model = tiny_model(options, folder)
    rounds = compare(
        _in_turns({"raygate": raygate} | options.chosen({"vllm serve": VllmServe}), model, options, folder)
    )
    if theirs := rounds.get("vllm serve"):
        ratios = [a[_REPLICA] / b[_REPLICA] for a, b in zip(rounds["raygate"], theirs, strict=True)]
        print(f"{'CPU of the replica alone':94}{spread(ratios)}")
    # One at a time, since an idle Ray would take CPU from the others.
    for name, start in options.chosen(_RAY_PEERS).items():
        rounds |= _in_turns({name: start}, model, options, folder)
        compare({each: rounds[each] for each in ("raygate", name)})
    return rounds
