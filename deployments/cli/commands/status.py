"""`raygate status` shows the state of each model and upstream."""

import time
from argparse import Namespace

import orjson

from deployments.cli.changes.running import GatewayView, Running
from deployments.cli.launch.cluster import running_cluster
from deployments.cli.signals import StopSignals
from gateway.conversation import Json

Row = tuple[str, ...]
_HEADINGS = ("NAME", "KIND", "STATE", "REPLICAS", "REQUESTS")
_SWAP_HEADINGS = ("TAKES TURNS", "LOADS", "LAST SWAP", "WAITED", "WAITS FOR")


def run(arguments: Namespace, signals: StopSignals) -> None:
    with running_cluster(signals):
        running = Running.find()
        status = GatewayView(running.needed_gateway()).status(running.gateway_app)
    if arguments.json:
        print(orjson.dumps(status, option=orjson.OPT_INDENT_2).decode())
    else:
        print(as_text(status, time.time()))


def as_text(status: Json, now: float) -> str:
    """Return the table, and below it a line for each thing that needs attention."""
    lines = _aligned([_HEADINGS, *_rows(status)])
    swap_rows = [_swap_row(model) for model in status["models"] if model.get("swap")]
    if swap_rows:
        lines += ["", *_aligned([_SWAP_HEADINGS, *swap_rows])]
    notes = _notes(status, now)
    if notes:
        lines += ["", *notes]
    return "\n".join(lines)


def _rows(status: Json) -> list[Row]:
    rows: list[Row] = []
    for model in status["models"]:
        requests = str(model["requests"])
        if model["slots"]:
            requests += f"/{model['slots']}"
        rows.append((model["name"], "model", model["state"], _replicas(model), requests))
        if "prefill" in model:
            rows.append((model["name"], "prefill", model["prefill"]["state"], _replicas(model["prefill"]), "-"))
    for upstream in status["upstreams"]:
        rows.append((upstream["name"], "upstream", upstream["state"], _backends(upstream), str(upstream["requests"])))
    ingress = status["ingress"]
    rows.append(("ingress", "gateway", ingress["state"], _replicas(ingress), str(ingress["requests"])))
    return rows


def _swap_row(model: Json) -> Row:
    swap = model["swap"]
    waits_for = ", ".join(swap["waits_for"]) or "-"
    return (model["name"], str(swap["loads"]), _or_dash(swap["last_s"]), _or_dash(swap["waited_s"]), waits_for)


def _or_dash(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return _duration(seconds)


def _replicas(pool: Json) -> str:
    return f"{pool['replicas']}/{pool['target_replicas']}"


def _backends(upstream: Json) -> str:
    if "backends" not in upstream:  # only a pool lists them
        return "-"
    in_use = [backend for backend in upstream["backends"] if backend["state"] == "ok"]
    return f"{len(in_use)}/{len(upstream['backends'])}"


def _aligned(rows: list[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _notes(status: Json, now: float) -> list[str]:
    notes = []
    for model in status["models"]:
        if model["detail"]:
            notes.append(f"{model['name']}: {model['detail']}")
        if model["last_failure"]:
            notes.append(_last_failure(model, now))
    for upstream in status["upstreams"]:
        for backend in upstream.get("backends", ()):
            if backend["state"] != "ok":
                notes.append(f"{upstream['name']}: {backend['address']} is {backend['state']}")
        if upstream["last_failure"]:
            notes.append(_last_failure(upstream, now))
    if status["ingress"]["detail"]:
        notes.append(f"ingress: {status['ingress']['detail']}")
    for problem in status["problems"]:
        notes.append(_problem(problem, now))
    if status["config_error"]:
        notes.append(f"The last config was refused, so the one before it is in use: {status['config_error']}")
    return notes


def _problem(problem: Json, now: float) -> str:
    if problem["time"] is None:
        return str(problem["message"])
    return f"{_duration(now - problem['time'])} ago: {problem['message']}"


def _last_failure(part: Json, now: float) -> str:
    failure = part["last_failure"]
    text = f"{part['name']} last failed {_duration(now - failure['time'])} ago: {failure['cause']}"
    if "backend" in failure:
        return f"{text} ({failure['backend']})"
    return text


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"
