"""Commands reach the parts of a running ingress that have no public method through `GatewayCalls`."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from deployments.cli.changes.running import GatewayView, Running
from deployments.cli.launch.cluster import running_cluster
from deployments.cli.signals import StopSignals
from deployments.methods.callers import BlockingCaller, cancelled_on_exit
from gateway.errors import ConfigError


class GatewayCalls(BlockingCaller):
    def __init__(self, running: Running) -> None:
        super().__init__(answering_gateway(running))
        self.running = running

    def ask(self, part: str, method: str, *arguments: Any) -> Any:
        """Call a method of that part of the ingress's `Service`."""
        return self._call("_for_command", [part, method, *arguments])

    def ask_for_all(self, part: str, method: str, calls: Iterable[tuple[Any, ...]], at_once: int) -> Iterator[Any]:
        """Make several calls side by side, and yield their results in order."""
        pending: deque[Any] = deque()
        try:
            for arguments in calls:
                pending.append(self._send("_for_command", [part, method, *arguments]))
                if len(pending) == at_once:
                    yield _result_of(pending.popleft())
            while pending:
                yield _result_of(pending.popleft())
        finally:
            for response in pending:
                response.cancel()


def answering_gateway(running: Running) -> str:
    """Return the gateway's name, or raise if no ingress could take a call."""
    gateway = running.needed_gateway()
    if not GatewayView(gateway).has_ingress():
        raise ConfigError("no ingress replica is up: see `raygate status`")
    return gateway


@contextmanager
def gateway_calls(signals: StopSignals) -> Iterator[GatewayCalls]:
    with running_cluster(signals):
        yield GatewayCalls(Running.find())


def _result_of(response: Any) -> Any:
    with cancelled_on_exit(response):
        return response.result()
