"""`make bench`: raygate beside its peers, in turns, within one run."""

import argparse
import importlib
import os
import tempfile

PARTS = ["generation", "parsing", "relay", "routing", "embeddings", "sharing"]


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pace-ms", type=float, default=10, help="between two tokens of a synthetic stream")
    options = parser.parse_args()
    print(f"{options.streams} streams of {options.tokens} tokens, on {len(os.sched_getaffinity(0))} cores")
    for name in options.only:
        part = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{part.__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            part.run(options, folder)


if __name__ == "__main__":
    main()
