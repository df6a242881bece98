"""`make fuzz`: every target at once, each in its own process."""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.fuzz.targets import TARGETS, run


def _until(name, seed, seconds):
    deadline, faults, count = time.monotonic() + seconds, {}, 0
    for count, fault in enumerate(run(name, seed), 1):  # noqa: B007
        if fault:
            faults.setdefault(fault.partition("\n")[0], fault)
        if time.monotonic() > deadline:
            break
    return count, list(faults.values())


def main():
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    options = parser.parse_args()
    with ProcessPoolExecutor(len(options.only)) as pool:
        runs = {name: pool.submit(_until, name, options.seed, 60 * options.minutes) for name in options.only}
    for name, result in runs.items():
        count, faults = result.result()
        print(f"{name}: {count} inputs, {len(faults)} faults, seed {options.seed}", *faults, sep="\n")
    sys.exit(any(result.result()[1] for result in runs.values()))


if __name__ == "__main__":
    main()
