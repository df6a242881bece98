"""The ingress's side of its socket to one adapter."""

import itertools
from dataclasses import dataclass

from deployments.ingress.inbox import Inbox
from deployments.link.channel import Channel
from deployments.link.messages import Abort, AdapterAddress, CallEnded, Fault, Open, Ready
from gateway.config import LiveConfig
from gateway.conversation import ReplyPlan
from gateway.errors import GatewayError, unavailable
from gateway.protocols import PROTOCOLS

_TOO_SLOW = GatewayError("The client read the stream too slowly, so it was cut off.", 408, "slow_client")


@dataclass(slots=True)
class _Route:
    inbox: Inbox
    plan: ReplyPlan
    backlog_limit: int | None
    last_output: bytes = b""


class AdapterLink:
    def __init__(self, channel: Channel, address: AdapterAddress) -> None:
        self._channel = channel
        self.address = address
        self._stream_ids = itertools.count()
        self._routes: dict[int, _Route] = {}

    def __len__(self) -> int:
        return len(self._routes)

    def open(self, model: str, plan: ReplyPlan, config: LiveConfig, inbox: Inbox) -> int:
        stream = next(self._stream_ids)
        self._channel.send(Open(stream, model, plan, config.heartbeat_s))
        limit = config.stream_buffer_bytes if plan.delivery.stream else None
        self._routes[stream] = _Route(inbox, plan, limit)
        return stream

    def call_ended(self, stream: int, fault: Fault | None) -> None:
        if stream in self._routes:
            self._channel.send(CallEnded(stream, fault))

    def close(self, stream: int) -> None:
        if self._routes.pop(stream, None):
            self._channel.send(Abort(stream))

    async def run(self) -> None:
        """Returns when the adapter is lost, having ended its streams."""
        try:
            async for ready in self._channel.frames(Ready):
                self._deliver(ready)
        finally:
            error = unavailable("The stream adapter was lost.", "adapter_lost")
            for route in self._routes.values():
                failure = PROTOCOLS[route.plan.protocol].failure_event(error, route.plan, route.last_output)
                route.inbox.end(failure, error)
            self._routes.clear()

    def _deliver(self, ready: Ready) -> None:
        for stream in ready.opened:
            if route := self._routes.get(stream):
                route.inbox.open()
        for stream, data in ready.output:
            if route := self._routes.get(stream):
                if route.backlog_limit and route.inbox.backlog_bytes > route.backlog_limit:
                    route.backlog_limit = None
                    self._channel.send(Abort(stream, Fault.of(_TOO_SLOW)))
                route.inbox.put(data)
                if len(data) > 1:  # else it is a heartbeat that changes no writer's state
                    route.last_output = data
        for ended in ready.ended:
            if route := self._routes.pop(ended.stream, None):
                route.inbox.end(ended.data, ended.fault.error() if ended.fault else None)
