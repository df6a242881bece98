"""An attempt on an upstream."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from deployments.ingress.attempt import Attempt
from deployments.ingress.inbox import Inbox
from deployments.ingress.upstream import Upstream
from deployments.link.messages import Fault, Tally
from deployments.log import logger
from gateway.access.guess import guess_tokens
from gateway.config import LiveConfig
from gateway.errors import GatewayError, internal
from gateway.events import Usage
from gateway.relay.outgoing import Outgoing
from gateway.relay.plan import RelayPlan
from gateway.routes import TASKS


@dataclass(slots=True)
class Relaying(Attempt):
    upstream: Upstream
    outgoing: Outgoing
    relay: RelayPlan
    _received_headers: list[tuple[str, str]] = field(default_factory=list)
    _inbox: Inbox | None = None

    @property
    def headers(self) -> list[tuple[str, str]]:
        return self.relay.disguise.headers(self._received_headers)

    def _open(self, config: LiveConfig, inbox: Inbox, **terms: Any) -> int:
        self._inbox = inbox
        return self.link.open(self.upstream.name, self.plan, config, inbox, relay=self.relay, **terms)

    def _take_tally(self, tally: Tally) -> None:
        """A stream that was cut, or whose client asked for no usage, must still count against its key."""
        has_run = tally.first_token_at or (self._inbox and not self._inbox.error)
        said = tally.usage or Usage(0, 0, 0)
        if has_run and self.relay.dialect in TASKS and (not tally.usage or self.visit.status != 200):
            prompt = said.prompt_tokens or guess_tokens(self.outgoing.body)
            tally.usage = Usage(prompt, said.cached_tokens, max(said.output_tokens, tally.events))
            self.visit.is_estimate = True
        Attempt._take_tally(self, tally)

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
