"""An attempt on an upstream."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from deployments.ingress.attempt import Attempt
from deployments.ingress.inbox import Inbox
from deployments.ingress.upstream import Upstream
from deployments.link.messages import Fault
from deployments.log import logger
from gateway.config import LiveConfig
from gateway.errors import GatewayError, internal
from gateway.relay.outgoing import Outgoing
from gateway.relay.plan import RelayPlan


@dataclass(slots=True)
class Relaying(Attempt):
    upstream: Upstream
    outgoing: Outgoing
    relay: RelayPlan
    _received_headers: list[tuple[str, str]] = field(default_factory=list)

    @property
    def headers(self) -> list[tuple[str, str]]:
        return self.relay.disguise.headers(self._received_headers)

    def _open(self, config: LiveConfig, inbox: Inbox, **terms: Any) -> int:
        return self.link.open(self.upstream.name, self.plan, config, inbox, relay=self.relay, **terms)

    async def _call(self, stream: int) -> None:
        fault = None
        try:
            await self.upstream.call(self.outgoing, self._received_headers.extend, partial(self.link.feed, stream))
        except GatewayError as error:
            fault = Fault.of(error)  # the adapter disguises it
        except Exception as error:
            # Only the kind is logged: the client library's messages quote the URL, which may hold a key.
            logger.error("A call to upstream '%s' raised %s.", self.upstream.name, type(error).__name__)
            fault = Fault.of(internal())
        self.link.call_ended(stream, fault)
