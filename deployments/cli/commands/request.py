"""`raygate request` explains one request, lists many, or ranks their cache misses."""

import time
from argparse import Namespace

import orjson

from deployments.cli.gateway_calls import gateway_calls
from deployments.cli.signals import StopSignals
from gateway.errors import ConfigError
from gateway.explain.query import Filter
from gateway.explain.texts import list_text, request_text, waste_text


def run(arguments: Namespace, signals: StopSignals) -> None:
    query = {name: value for name, value in vars(arguments).items() if name in Filter.model_fields}
    Filter.of(query, time.time())  # finding a mistake needs no cluster
    if arguments.id is not None and arguments.cache_misses:
        raise ConfigError("--cache-misses covers many requests, so it takes no id")

    with gateway_calls(signals) as gateway:
        if arguments.id is not None:
            result = gateway.ask("requests", "details", arguments.id.strip(), query)
            text = request_text(result)
        elif arguments.cache_misses:
            result = gateway.ask("requests", "cache_misses", query)
            text = waste_text(result["data"])
        else:
            result = gateway.ask("requests", "listed", query)
            text = list_text(result["data"])

    if arguments.json:
        print(orjson.dumps(result, option=orjson.OPT_INDENT_2).decode())
    else:
        print(text, end="")
