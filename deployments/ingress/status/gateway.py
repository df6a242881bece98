"""The status of the whole gateway joins the controller's view with the reports of all ingress replicas."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from deployments.cluster.replica_status import Replicas, ReplicaStatus, replicas_on, without_replicas
from deployments.cluster.survey import Survey, Surveyor
from deployments.ingress.status.problems import problems_of
from deployments.ingress.status.report import IngressReport, UpstreamReport
from deployments.swapping.messages import SwapState
from gateway.config.models import INGRESS, PREFILL
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.results import LastFailure
from gateway.routing.pool import state_of_backend, state_of_pool

Value = TypeVar("Value")


async def gateway_status(
    replicas: ReplicaStatus, surveyor: Surveyor, asking: Awaitable[list[IngressReport]], sources: Mapping[str, str]
) -> Json:
    """Return what `raygate status` shows. `sources` has the config's models, for when no ingress is up to name them."""
    await _is_controller_silent(replicas)  # The survey needs to know the deployments.
    # These run side by side, since each waits some seconds for a silent host.
    reports, survey = await asyncio.gather(asking, surveyor.survey())
    is_controller_silent = await _is_controller_silent(replicas)
    counts = _reachable(replicas.last, survey, reports)

    all_sources: dict[str, str] = {}
    for report in reports:
        all_sources |= {name: model["source"] for name, model in report["models"].items()}
    all_sources |= sources

    models = []
    for name, source in all_sources.items():
        model = _model(name, source, counts[name], reports, survey.failures.get(name))
        prefill_pool = counts.get(name + PREFILL)
        if prefill_pool and prefill_pool.app:
            _add_prefill(model, prefill_pool)
        models.append(model)
    return {
        "models": models,
        "upstreams": _upstreams(reports),
        "ingress": _ingress(counts[INGRESS], reports),
        "config_error": _first(report["config_error"] for report in reports),
        "problems": problems_of(counts, is_controller_silent, survey, reports, time.time()),
    }


async def _is_controller_silent(replicas: ReplicaStatus) -> bool:
    try:
        await replicas.read()
    except GatewayError:
        return True
    return False


def _reachable(counts: dict[str, Replicas], survey: Survey, reports: list[IngressReport]) -> dict[str, Replicas]:
    """Leave out the replicas whose node is silent, and those that no ingress can reach."""
    silent = replicas_on(survey.silent_nodes, counts)
    if reports:
        silent |= set.intersection(*(set(report["unreachable"]) for report in reports))
    return without_replicas(counts, silent)


def _ingress(replicas: Replicas, reports: list[IngressReport]) -> Json:
    state = _state(replicas, is_changing=False, problem=replicas.problem)
    if any(report["is_draining"] for report in reports):
        state = "draining"
    return {
        "state": state,
        "replicas": replicas.ready,
        "target_replicas": replicas.target,
        "replica_states": replicas.states,
        "answering": len(reports),
        "requests": sum(report["requests"] for report in reports),
        "detail": replicas.problem or _progress(replicas),
    }


def _model(
    name: str, source: str, replicas: Replicas, ingresses: list[IngressReport], failure: LastFailure | None
) -> Json:
    reports = [ingress["models"][name] for ingress in ingresses if name in ingress["models"]]
    problem = _first(report["problem"] for report in reports) or replicas.problem or None
    if replicas.is_building:  # the controller then lists none of the replicas that still serve
        seen = [report["replicas"] for report in reports]
        replicas = replace(replicas, ready=max([replicas.ready, *seen]))
    is_new_to_some = len(reports) < len(ingresses)
    is_changing = is_new_to_some or any(report["is_changing"] for report in reports)
    slots = _first(report["slots"] for report in reports)
    if slots:
        slots *= replicas.ready
    return {
        "name": name,
        "state": _state(replicas, is_changing, problem),
        "replicas": replicas.ready,
        "target_replicas": replicas.target,
        "replica_states": replicas.states,
        "requests": sum(report["requests"] for report in reports),
        "slots": slots,
        "source": source,
        "task": _first(report["task"] for report in reports),
        "detail": problem or _progress(replicas),
        "swap": _swap(replicas),
        "last_failure": _latest([failure, *(report["last_failure"] for report in reports)]),
    }


def _swap(replicas: Replicas) -> Json | None:
    swap = replicas.swap
    if swap is None:
        return None
    return {"waits_for": swap.waits_for, "waited_s": swap.waited_s, "loads": swap.swaps, "last_s": swap.last_swap_s}


def _add_prefill(model: Json, pool: Replicas) -> None:
    state = _state(pool, is_changing=False, problem=pool.problem)
    detail = pool.problem or _progress(pool)
    model["prefill"] = {"state": state, "replicas": pool.ready, "target_replicas": pool.target, "detail": detail}
    prefill_states = [replica | {"role": "prefill"} for replica in pool.states]
    model["replica_states"] = [*model["replica_states"], *prefill_states]
    if state == "failed":
        model["state"] = "failed"
        model["detail"] = model["detail"] or detail
    elif model["state"] == "ready" and state in ("starting", "updating"):
        model["state"] = "updating"
        model["detail"] = model["detail"] or f"prefill: {detail or state}"


def _state(replicas: Replicas, is_changing: bool, problem: str | None) -> str:
    if problem:
        return "failed"
    if not replicas.ready:
        if replicas.unreachable:
            return "unreachable"
        if replicas.swap and replicas.swap.is_waiting:
            return "waiting"
        if replicas.wanted or is_changing:
            return "starting"
        return "idle"
    if replicas.is_changing or is_changing:
        return "updating"
    return "ready"


def _progress(replicas: Replicas) -> str | None:
    if replicas.swap and replicas.swap.is_waiting:
        return _reason_to_wait(replicas.swap)
    if replicas.progress:
        return replicas.progress[-1]
    if replicas.unreachable:
        nodes = sorted({replica["node"] for replica in replicas.unreachable})
        return f"waiting for its replicas on {', '.join(nodes)}, which are out of reach"
    if replicas.stopping:
        return "waiting for the requests of replicas that are stopping"
    return None


def _reason_to_wait(swap: SwapState) -> str:
    if swap.lacks_room:
        return "no node has room for it, even if all models with `min: 0` give way"
    if swap.waits_for:
        return f"waiting for {', '.join(swap.waits_for)} to give way"
    return "waiting for room"


def _upstreams(ingresses: list[IngressReport]) -> list[Json]:
    reports_by_name: dict[str, list[UpstreamReport]] = {}
    for ingress in ingresses:
        for name, report in ingress["upstreams"].items():
            reports_by_name.setdefault(name, []).append(report)
    return [_upstream(name, reports) for name, reports in reports_by_name.items()]


def _upstream(name: str, reports: list[UpstreamReport]) -> Json:
    # During a change, the ingresses may have different numbers of backends.
    by_backend = list(zip(*(report["backends"] for report in reports), strict=False))
    states = [state_of_backend(experiences) for experiences in by_backend]
    upstream: Json = {
        "name": name,
        "state": state_of_pool(states),
        "requests": sum(report["requests"] for report in reports),
        "last_failure": _latest(report["last_failure"] for report in reports),
    }
    if len(states) > 1:
        addresses = [experiences[0].address for experiences in by_backend]
        upstream["backends"] = [
            {"address": address, "state": state} for address, state in zip(addresses, states, strict=True)
        ]
    return upstream


def _first(values: Iterable[Value | None]) -> Value | None:
    """Return the first value that is set."""
    return next(filter(None, values), None)


def _latest(failures: Iterable[LastFailure | None]) -> LastFailure | None:
    return max(filter(None, failures), key=lambda failure: failure["time"], default=None)
