"""`raygate captures` prints the captured requests and replies as JSON Lines."""

import os
import sys
import time
from argparse import Namespace
from contextlib import suppress

from deployments.cli.gateway_calls import GatewayCalls, gateway_calls
from deployments.cli.signals import StopSignals
from gateway.captures.query import CaptureFilter
from gateway.conversation import Json


def run(arguments: Namespace, signals: StopSignals) -> None:
    query = {name: value for name, value in vars(arguments).items() if name in CaptureFilter.model_fields}
    CaptureFilter.of(query, time.time())  # finding a mistake needs no cluster
    with gateway_calls(signals) as gateway, suppress(BrokenPipeError):  # as after `| head`
        if not _print_all(gateway, query):
            print("No capture matches. Only the keys that have `capture: true` are captured.", file=sys.stderr)


def _print_all(gateway: GatewayCalls, query: Json) -> bool:
    """Return whether there was any line."""
    has_lines = False
    page = gateway.ask("captures", "page", query)
    # It has a buffer of its own, so that a closed pipe leaves nothing for Python to flush at its exit.
    with open(os.dup(sys.stdout.fileno()), "wb") as output:
        while page.next is not None:
            output.write(page.lines)
            has_lines = has_lines or bool(page.lines)
            page = gateway.ask("captures", "page", query, page.next)
    return has_lines
