"""`raygate usage` shows who used what."""

import sys
import time
from argparse import Namespace

import orjson

from deployments.cli.changes.running import Running
from deployments.cli.gateway_calls import answering_gateway
from deployments.cli.launch.cluster import running_cluster
from deployments.cli.signals import StopSignals
from deployments.methods.clients import Client
from gateway.usage.formats import as_csv, as_table
from gateway.usage.query import Query


def run(arguments: Namespace, signals: StopSignals) -> None:
    query = {"by": arguments.by, "since": arguments.since, "until": arguments.until, "team": arguments.team}
    Query.read(query, time.time())  # finding a mistake needs no cluster
    with running_cluster(signals):
        gateway = answering_gateway(Running.find())
        report = Client(gateway).usage(**query)

    if report["incomplete"]:
        print("Warning: the store takes no writes now, so the latest requests are missing.", file=sys.stderr)
    if arguments.json:
        print(orjson.dumps(report, option=orjson.OPT_INDENT_2).decode())
    elif arguments.csv:
        print(as_csv(report), end="")
    else:
        print(as_table(report), end="")
