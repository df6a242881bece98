"""raygate beside `vllm serve`, on one tiny model."""

import contextlib
import statistics

from benchmarks.cpu import costs
from benchmarks.load import run_load
from benchmarks.protocols import PROTOCOLS
from benchmarks.report import compare, spread
from tests.support.server import Server, serve_config
from tests.support.tiny_model import write_tiny_model
from tests.support.vllm_serve import VllmServe

CPU = "front-end CPU, µs a token"
FIRST = "first token at 1 stream, ms"


def _measure(server, options, protocol="Chat"):
    lone, _ = run_load(server.url, streams=1, tokens=16, repeats=50, name=protocol)
    rows = costs(server, CPU, lambda: run_load(server.url, options.streams, options.tokens, name=protocol))
    return rows | {FIRST: 1e3 * statistics.median(reply.first_text_s for reply in lone)}


def _start_raygate(model, folder):
    return Server(serve_config(args={"models": [model]}, deployments=[]), folder)


def run(options, folder):
    # On a GPU the two engines share the card.
    engine = {"max_num_seqs": options.streams, "max_model_len": 2048, "gpu_memory_utilization": 0.4}
    model = {"name": "tiny", "source": write_tiny_model(f"{folder}/tiny"), "engine": engine}
    with contextlib.ExitStack() as running:
        raygate, vllm = (
            running.enter_context(start(model, folder)).wait_until_ready() for start in (_start_raygate, VllmServe)
        )
        for server in (raygate, vllm):
            run_load(server.url, options.streams, tokens=32)
        ours, theirs = {name: [] for name in PROTOCOLS}, []
        for _ in range(options.rounds):
            theirs.append(_measure(vllm, options))
            for name, rounds in ours.items():
                rounds.append(_measure(raygate, options, name))
    compare(ours["Chat"], theirs, "vllm serve")
    print(f"\n{'against vllm serve, Chat':30}{'CPU, µs a token':28}{'CPU ratio':28}first token ratio")
    for name, rounds in ours.items():
        cpu, first = ([a[row] / b[row] for a, b in zip(rounds, theirs, strict=True)] for row in (CPU, FIRST))
        print(f"{name:30}{spread([each[CPU] for each in rounds], 1):28}{spread(cpu, 2):28}{spread(first, 2)}")
