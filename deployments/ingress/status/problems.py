"""This module says what is wrong with the gateway as a whole, and why. Each problem is one or two sentences."""

from collections.abc import Iterator, Mapping

from deployments.cluster.change_note import NotedChange
from deployments.cluster.node_status import lost_among
from deployments.cluster.replica_status import Replicas
from deployments.cluster.survey import Survey
from deployments.ingress.status.report import IngressReport
from gateway.config.models import INGRESS
from gateway.conversation import Json

_RECENT_S = 3600
_MOST_KILLS = 3


def problems_of(
    counts: Mapping[str, Replicas], is_controller_silent: bool, survey: Survey, reports: list[IngressReport], now: float
) -> list[Json]:
    """Return each problem's `kind` and `message`. One that tells of a past event also has its `time`."""
    problems = [
        *_of_head(survey, is_controller_silent),
        *_of_nodes(survey, now),
        *_of_ingresses(counts[INGRESS], reports, is_controller_silent),
        *_of_links(counts, reports),
        *_of_shared_parts(reports),
        *_of_memory(survey, now),
        *_of_vllm(reports),
    ]
    if survey.change:
        problems += _of_change(survey.change, any(replicas.is_deploying for replicas in counts.values()))
    return problems


def _problem(kind: str, message: str, time: float | None = None) -> Json:
    return {"kind": kind, "message": message, "time": time}


def _of_vllm(reports: list[IngressReport]) -> Iterator[Json]:
    warnings = {model.get("vllm_warning") for report in reports for model in report["models"].values()}
    for warning in sorted(filter(None, warnings)):
        yield _problem("vllm", warning)


def _of_head(survey: Survey, is_controller_silent: bool) -> Iterator[Json]:
    effect = "Requests are served, but no replica starts or stops, and this status may be out of date."
    if survey.is_head_silent:
        yield _problem("head", f"Ray's head does not answer. {effect}")
    elif is_controller_silent:
        yield _problem("head", f"Serve's controller does not answer. {effect}")


def _of_nodes(survey: Survey, now: float) -> Iterator[Json]:
    for node in survey.nodes:
        if node.id in survey.silent_nodes:
            yield _problem("node", f"Node {node.address} is silent: Ray has not given it up, but it does not answer.")
        elif node.id in survey.draining_nodes:
            yield _problem("node", f"Node {node.address} is being drained, and takes no new work.")
    for node in lost_among(survey.nodes):
        if node.ended_at and now - node.ended_at < _RECENT_S:
            yield _problem("node", f"Node {node.address} is dead: {node.cause_of_death}.", node.ended_at)


def _of_ingresses(ingresses: Replicas, reports: list[IngressReport], is_controller_silent: bool) -> Iterator[Json]:
    if ingresses.is_building:  # the replicas are then those of an earlier reading
        return
    answered = {report["replica"] for report in reports}
    for replica in ingresses.states:
        if replica["id"] in answered:
            continue
        subject = f"Ingress {replica['id']} on {replica['node']} does not answer"
        if replica["state"] == "unreachable":
            yield _problem("ingress", f"{subject}, since its node is out of reach.")
        elif replica["state"] in ("running", "updating") and not is_controller_silent:
            # Without the controller, the question may never have been sent.
            yield _problem("ingress", f"{subject}, though its node does. It is frozen or overloaded.")


def _of_links(counts: Mapping[str, Replicas], reports: list[IngressReport]) -> Iterator[Json]:
    """Name the nodes that only some ingresses are cut off from, since their replicas still count as ready."""
    addresses = {}
    for replicas in counts.values():
        for replica in replicas.states:
            if replica["state"] != "unreachable":
                addresses[replica["id"]] = replica["node"]
    for report in reports:
        for address in sorted({addresses[id] for id in report["unreachable"] if id in addresses}):
            yield _problem("node", f"Ingress {report['replica']} cannot reach node {address}.")


def _of_shared_parts(reports: list[IngressReport]) -> Iterator[Json]:
    """Tell of each part that the ingresses share once, in the words of the first ingress that has trouble."""
    for kind in ("store", "limiter", "guards", "issuer", "captures"):
        messages = [report["troubles"][kind] for report in reports if kind in report["troubles"]]
        if len(messages) == len(reports) > 0:
            yield _problem(kind, messages[0])
        elif messages:
            yield _problem(kind, f"For {len(messages)} of {len(reports)} ingresses: {messages[0]}")


def _of_memory(survey: Survey, now: float) -> Iterator[Json]:
    recent = [kill for kill in survey.kills if now - kill.time < _RECENT_S]
    for kill in recent[-_MOST_KILLS:]:
        message = f"Ray's memory monitor killed {kill.process}, since node {kill.address} was short of memory"
        if kill.memory:
            message += f", with {kill.memory} in use"
        yield _problem("memory", f"{message}.", kill.time)


def _of_change(change: NotedChange, is_deploying: bool) -> Iterator[Json]:
    note = change.note
    if change.is_command_running:
        if note.undone_since:
            yield _problem("change", f"A change is being undone. It failed since: {note.undone_since}")
        else:
            yield _problem("change", f"A change is under way, at step {max(note.sent, 1)} of {note.steps}.")
        return

    if note.sent == note.steps and not is_deploying:
        return  # Serve has finished it alone
    if note.undone_since:
        cause = f"its undo has not finished. It failed since: {note.undone_since}"
    elif note.sent == note.steps:
        cause = "its command has ended before Serve finished it. `raygate rollback` goes back."
    else:
        cause = (
            f"its command ended after step {note.sent} of {note.steps}. Apply the file again, or `raygate rollback`."
        )
    yield _problem("change", f"A change is half applied: {cause}")
