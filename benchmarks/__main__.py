"""`make bench`: raygate beside its peers, within one run."""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

PARTS = [
    "agents",
    "generation",
    "protocols",
    "streams",
    "python_streams",
    "turns",
    "parsing",
    "relay",
    "routing",
    "cache_events",
    "scaling",
    "fleet",
    "prefill",
    "embeddings",
    "speech",
    "documents",
    "sharing",
    "costly",
    "batches",
    "usage",
    "keys",
    "explaining",
    "startup",
    "swapping",
    "swap_time",
]


class Options(argparse.Namespace):
    def chosen(self, peers):
        return {name: peer for name, peer in peers.items() if self.peers is None or name in self.peers}


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", help="by their names in the tables; all by default")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pace-ms", type=float, default=10, help="between two tokens of a synthetic stream")
    parser.add_argument("--seed", type=int, default=0, help="of the search for costly requests")
    parser.add_argument(
        "--steps", type=int, default=200, help="of that search, after it has tried every field; 0 skips it"
    )
    parser.add_argument("--out", type=Path, default="build/bench", help="for each part's rounds, and the plot")
    options = parser.parse_args(namespace=Options())
    options.out.mkdir(parents=True, exist_ok=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print(f"{options.streams} streams of {options.tokens} tokens, on {len(os.sched_getaffinity(0))} cores")
    for name in options.only:
        part = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{part.__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if rounds := part.run(options, folder):
                (options.out / f"{name}.json").write_text(json.dumps(rounds))
    subprocess.run([Path(sys.prefix, "peers/bin/python"), "-m", "benchmarks.plot", options.out], check=True)


if __name__ == "__main__":
    main()
