"""raygate beside other front ends to vLLM, on one tiny model."""

import statistics
import tempfile
from functools import partial

from benchmarks.alone import alone
from benchmarks.front_end import costs
from benchmarks.load import run_load
from benchmarks.peers.on_ray import OnRay
from benchmarks.report import compare, spread
from tests.support.server import Server, serve_config
from tests.support.tiny_model import write_tiny_model
from tests.support.vllm_serve import VllmServe

_REPLICA = "  replica, µs"
_RAY_LLM = partial(OnRay, "benchmarks.peers.ray_llm")


def tiny_model(options, folder):
    # On a GPU two engines share the card.
    engine = {"max_num_seqs": options.streams, "max_model_len": 2048, "gpu_memory_utilization": 0.4}
    return {"name": "tiny", "source": write_tiny_model(f"{folder}/tiny"), "engine": engine}


def raygate(model, folder, **environment):
    return Server(serve_config(args={"models": [model]}, deployments=[]), tempfile.mkdtemp(dir=folder), **environment)


_PEERS = {
    "vllm serve": VllmServe,
    "raygate behind HAProxy": partial(raygate, RAYGATE_PROXY="1"),
    "handles": partial(OnRay, "benchmarks.peers.hops"),
    "Ray Serve LLM": _RAY_LLM,
    "Ray Serve LLM, direct": partial(_RAY_LLM, RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING="1"),
}


def warmed(server, options):
    run_load(server.wait_until_ready().url, options.streams, tokens=16)
    return server


def in_turns(sides, options):
    """Each side is a server and a protocol. They take turns, since a machine's speed drifts."""
    rounds, servers = {name: [] for name in sides}, [server for server, _ in sides.values()]
    for _ in range(options.rounds):
        waits = {name: [] for name in sides}
        for name, (server, protocol) in [*sides.items()] * 8:
            with alone(server, servers):
                lone, _ = run_load(server.url, streams=1, tokens=4, repeats=15, name=protocol)
            waits[name] += [reply.first_text_s for reply in lone]
        for name, (server, protocol) in sides.items():
            with alone(server, servers):
                rows = costs(server, partial(run_load, server.url, options.streams, options.tokens, name=protocol))
            rounds[name].append(rows | {"first token at 1 stream, ms": 1e3 * statistics.median(waits[name])})
    return rounds


def run(options, folder):
    model, pairs = tiny_model(options, folder), []
    with raygate(model, folder) as ours:
        warmed(ours, options)
        for name, start in options.chosen(_PEERS).items():
            with start(model, folder) as peer:
                pair = compare(in_turns({"raygate": (ours, "Chat"), name: (warmed(peer, options), "Chat")}, options))
            ratios = [a[_REPLICA] / b[_REPLICA] for a, b in zip(*pair.values(), strict=True)]
            print(f"{'CPU of the replica alone':94}{spread(ratios)}", flush=True)
            pairs.append(pair)
    return pairs
