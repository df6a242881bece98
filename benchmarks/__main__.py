"""`make bench`: raygate beside `vllm serve`, in turns, within one run."""

import argparse
import contextlib
import os
import statistics
import tempfile

from benchmarks.cpu import front_end_seconds
from benchmarks.load import run_load
from benchmarks.parsing import report_parsing
from benchmarks.protocols import PROTOCOLS
from benchmarks.servers import VllmServe, start_raygate
from tests.support.tiny_model import write_tiny_model

CPU = "front-end CPU, µs a token"
FIRST = "first token at 1 stream, ms"


def measure(server, streams, tokens, protocol="Chat"):
    lone, _ = run_load(server.url, streams=1, tokens=16, repeats=50, name=protocol)
    before = front_end_seconds(server.tree())
    replies, elapsed = run_load(server.url, streams, tokens, name=protocol)
    spent = front_end_seconds(server.tree()) - before
    made = sum(reply.tokens for reply in replies)
    return {
        CPU: 1e6 * spent.total() / made,
        **{f"  {role}": 1e6 * seconds / made for role, seconds in sorted(spent.items())},
        FIRST: 1e3 * statistics.median(reply.first_text_s for reply in lone),
        "tokens a second": made / elapsed,
        "tokens an event": made / sum(reply.events for reply in replies),
    }


def spread(values, digits):
    if not values:
        return ""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(ours, theirs):
    print(f"\n{'median (range)':30}{'raygate':28}{'vllm serve':28}ratio")
    parts = sorted({row for each in ours + theirs for row in each if row.startswith(" ")})
    for row in [CPU, *parts, *(row for row in ours[0] if row != CPU and row not in parts)]:
        columns = [[each[row] for each in rounds if row in each] for rounds in (ours, theirs)]
        ratios = [] if row in parts else [a / b for a, b in zip(*columns, strict=True)]
        print(f"{row:30}{spread(columns[0], 1):28}{spread(columns[1], 1):28}{spread(ratios, 2)}")


def report_protocols(by_protocol, theirs):
    print(f"\n{'against vllm serve, Chat':30}{'CPU, µs a token':28}{'CPU ratio':28}first token ratio")
    for name, rounds in by_protocol.items():
        cpu, first = ([a[row] / b[row] for a, b in zip(rounds, theirs, strict=True)] for row in (CPU, FIRST))
        print(f"{name:30}{spread([each[CPU] for each in rounds], 1):28}{spread(cpu, 2):28}{spread(first, 2)}")


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        engine = {"max_num_seqs": options.streams, "max_model_len": 2048}
        model = {"name": "tiny", "source": write_tiny_model(f"{folder}/tiny"), "engine": engine}
        # On a GPU the two engines share the card.
        engine["gpu_memory_utilization"] = 0.4
        print("Starting raygate and vllm serve", flush=True)
        servers = []
        for start in (start_raygate, VllmServe):
            servers.append(start(model, folder))
            running.callback(servers[-1].interrupt)
            servers[-1].wait_until_ready()
            run_load(servers[-1].url, options.streams, tokens=32)
        ours, theirs = {name: [] for name in PROTOCOLS}, []
        for round_number in range(options.rounds):
            print(f"Round {round_number + 1} of {options.rounds}", flush=True)
            theirs.append(measure(servers[1], options.streams, options.tokens))
            for name, rounds in ours.items():
                rounds.append(measure(servers[0], options.streams, options.tokens, name))
    print(f"\n{options.streams} streams of {options.tokens} tokens, on {len(os.sched_getaffinity(0))} cores")
    report(ours["Chat"], theirs)
    report_protocols(ours, theirs)
    report_parsing()


if __name__ == "__main__":
    main()
