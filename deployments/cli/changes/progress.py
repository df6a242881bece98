"""This module waits for the outcome of a config, which `serve run` itself never reports, and shows its progress."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from deployments.cli.changes.failures import reported_error
from deployments.cli.changes.running import GatewayView, current_details
from deployments.cluster.applications import App
from deployments.cluster.replica_status import cause_in
from gateway.config.models import INGRESS, PREFILL
from gateway.conversation import Json
from gateway.errors import ConfigError, GatewayError

_POLL_S = 0.5
_REMINDER_S = 30
_PASSING_S = 3  # An ingress that has just started may miss one question.
_HINDERING_KINDS = ("head", "node", "ingress")


class Stalled(ConfigError):
    """A wait has been given up. Serve still has the config, and goes on with it."""


@dataclass(frozen=True)
class Patience:
    """This says how long a wait may last: in all, and while a node or a process that it needs is away."""

    total_s: float = math.inf
    hindered_s: float = math.inf


ENDLESS = Patience()


def wait_until_up(
    gateway: App,
    apps: Collection[str],
    models: Collection[str],
    check: Callable[[], None] = lambda: None,
    patience: Patience = ENDLESS,
) -> Json:
    """Print the progress of `apps` and `models`, and return the last status. If one fails, raise the cause."""
    view = GatewayView(gateway.get("name", "default"))
    progress = _Progress()
    hindrances = _Hindrances(patience)
    while True:
        time.sleep(_POLL_S)  # first, since Serve's status lags behind a new config
        try:
            check()
            states = {name: app for name, app in current_details()["applications"].items() if name in apps}
            status = view.status(gateway)
        except GatewayError as error:  # Ray starts a controller that has died again
            hindrances.note([error.message], is_blocking=True)
            continue

        parts = [status["ingress"] | {"name": INGRESS}]
        parts += [model for model in status["models"] if model["name"] in models]
        for part in parts:
            if part["state"] == "failed":
                raise reported_error(part["detail"], gateway)
            progress.show(part, view.replicas[part["name"]].progress)
        for app in states.values():
            if app["status"] == "DEPLOY_FAILED":
                raise reported_error(_cause_of_failure(app), gateway)

        has_answered = status["ingress"]["answering"] >= status["ingress"]["replicas"]
        if has_answered and all(app["status"] == "RUNNING" for app in states.values()):
            if status["config_error"]:  # such as a key's variable that is not set where the ingress runs
                raise reported_error(status["config_error"], gateway)
            if all(is_up(part) for part in parts):
                return status
        hindrances.note(*_hindrances_in(status, parts, view))


def wait_until_in_reach(gateway: App, models: Collection[str]) -> bool:
    """Wait until each replica of these models answers or has been given up. Return whether there was a wait."""
    view = GatewayView(gateway["name"])
    has_waited = False
    while True:
        nodes = set()
        for model in view.status(gateway)["models"]:
            if model["name"] in models:
                nodes |= {replica["node"] for replica in model["replica_states"] if replica["state"] == "unreachable"}
        if not nodes:
            return has_waited
        if not has_waited:
            has_waited = True
            print(
                f"  Waiting. Replicas on {', '.join(sorted(nodes))} are out of reach, and this change might stop those "
                "that still serve. It begins when they answer, or when Ray gives them up."
            )
        time.sleep(_POLL_S)


def _hindrances_in(status: Json, parts: list[Json], view: GatewayView) -> tuple[list[str], bool]:
    """Return what may hold the parts up, and whether any of it surely does. A dead node, say, may have a stand-in."""
    messages = [problem["message"] for problem in status["problems"] if problem["kind"] in _HINDERING_KINDS]
    is_blocking = any(problem["kind"] in ("head", "ingress") for problem in status["problems"])
    for part in parts:
        name = part["name"]
        if any(replica["state"] == "unreachable" for replica in part["replica_states"]):
            messages.append(f"A replica of {name} is out of reach.")
            is_blocking = True
        if view.replicas[name].lacks_node or view.replicas[name + PREFILL].lacks_node:
            messages.append(f"No node has room for a replica of {name}.")
            is_blocking = True
    return messages, is_blocking


def is_up(part: Json) -> bool:
    # Under traffic, some of the models that take turns are always waiting or being loaded.
    swap = part.get("swap")
    is_taking_its_turn = swap and swap["waited_s"] is not None and part["state"] in ("waiting", "starting")
    return part["state"] in ("ready", "idle") or bool(is_taking_its_turn)


def _cause_of_failure(app: Json) -> str:
    for deployment in app["deployments"].values():
        if deployment["status"] == "DEPLOY_FAILED":
            return cause_in(deployment["message"])
    return cause_in(app["message"])


class _Hindrances:
    """This prints each thing that holds a wait up, and ends the wait when its patience has run out."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._began_at = time.monotonic()
        self._unblocked_at = self._began_at
        self._seen_at: dict[str, float] = {}
        self._shown: set[str] = set()

    def note(self, messages: list[str], is_blocking: bool) -> None:
        now = time.monotonic()
        self._seen_at = {message: self._seen_at.get(message, now) for message in messages}
        for message, seen_at in self._seen_at.items():
            if now - seen_at > _PASSING_S and message not in self._shown:
                self._shown.add(message)
                print(f"  Waiting. {message}")

        if not is_blocking:
            self._unblocked_at = now
        if now - self._unblocked_at > self._patience.hindered_s:
            raise Stalled(" ".join(messages))
        if now - self._began_at > self._patience.total_s:
            raise Stalled(f"It has taken over {self._patience.total_s:.0f} s.")


class _Progress:
    """This prints each stage of a model or the ingress once, and a reminder if one lasts long."""

    def __init__(self) -> None:
        self._began_at = time.monotonic()
        self._shown: defaultdict[str, list[str]] = defaultdict(list)
        self._spoke_at: dict[str, float] = {}  # of each part that is not up

    def show(self, part: Json, stages: list[str]) -> None:
        name = part["name"]
        elapsed = f"{time.monotonic() - self._began_at:.0f} s"
        if is_up(part):
            if name in self._spoke_at:
                del self._spoke_at[name]
                print(_last_line(part, elapsed))
            return

        if name not in self._spoke_at:
            self._say(name, _first_line(part))
        for stage in stages:
            if stage not in self._shown[name]:
                self._shown[name].append(stage)
                self._say(name, f"  {name}: {stage} ({elapsed})")
        if time.monotonic() - self._spoke_at[name] > _REMINDER_S:
            self._say(name, f"  {name}: still {part['detail'] or 'starting'} ({elapsed})")

    def _say(self, name: str, line: str) -> None:
        self._spoke_at[name] = time.monotonic()
        print(line)


def _first_line(part: Json) -> str:
    subject = part["name"]
    source = part.get("source", subject)  # the ingress has none
    if source != subject:
        subject += f" ({source})"
    if part["replicas"]:
        return f"Updating {subject}"
    return f"Starting {subject}"


def _last_line(part: Json, elapsed: str) -> str:
    if part["replicas"]:
        return f"  {part['name']} is up after {elapsed}"
    return f"  {part['name']} is idle, with no replica, after {elapsed}"
