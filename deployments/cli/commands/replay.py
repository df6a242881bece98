"""`raygate replay` runs captured requests on another model, and reports how its replies compare."""

import sys
import time
from argparse import Namespace

import orjson

from deployments.cli.gateway_calls import gateway_calls
from deployments.cli.signals import StopSignals
from gateway.captures.query import CaptureFilter
from gateway.conversation import Json
from gateway.errors import ConfigError
from gateway.replay.report import report_of, report_text, shortfall_of

_AT_ONCE = 8
_MOST_REQUESTS = 100_000


def run(arguments: Namespace, signals: StopSignals) -> None:
    query = _query_of(arguments)
    comparisons = []
    with gateway_calls(signals) as gateway:
        positions = gateway.ask("replayer", "positions", arguments.model, query, arguments.limit)
        if not positions:
            raise ConfigError("no capture matches. Only the keys that have `capture: true` are captured")
        calls = [(arguments.model, position) for position in positions]
        for comparison in gateway.ask_for_all("replayer", "compare", calls, _AT_ONCE):
            comparisons.append(comparison)
            if sys.stderr.isatty():
                print(f"{len(comparisons)} of {len(positions)}", end="\r", file=sys.stderr)

    report = report_of(arguments.model, comparisons)
    if arguments.json:
        print(orjson.dumps(report, option=orjson.OPT_INDENT_2).decode())
    else:
        print(report_text(report), end="")
    if arguments.min_agreement is not None:
        shortfall = shortfall_of(report, arguments.min_agreement)
        if shortfall:
            sys.exit(shortfall)


def _query_of(arguments: Namespace) -> Json:
    """Check the options, for which no cluster is needed."""
    if arguments.min_agreement is not None and not 0 <= arguments.min_agreement <= 1:
        raise ConfigError("--min-agreement is a share from 0 to 1, such as 0.95")
    if not 1 <= arguments.limit <= _MOST_REQUESTS:
        raise ConfigError(f"--limit is a number from 1 to {_MOST_REQUESTS}")
    query = {name: getattr(arguments, name) for name in ("key", "team", "since", "until")}
    query["model"] = arguments.captured_on
    CaptureFilter.of(query, time.time())
    return query
