"""An attempt on an upstream."""

from dataclasses import dataclass, field
from functools import partial

from deployments.ingress.models.upstream import Upstream
from deployments.ingress.pipeline.attempt import Attempt
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.link.messages import Fault, Open, StreamStats
from deployments.util.log import logger
from gateway.access.token_estimate import estimate_tokens
from gateway.errors import GatewayError, internal
from gateway.events import Usage
from gateway.protocols import operation_named
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.endpoint import Outgoing


@dataclass(slots=True)
class Relaying(Attempt):
    upstream: Upstream
    outgoing: Outgoing
    relay: RelayPlan
    _received_headers: list[tuple[str, str]] = field(default_factory=list)
    _buffer: StreamBuffer | None = None

    @property
    def headers(self) -> list[tuple[str, str]]:
        return self.relay.redactor.headers(self._received_headers)

    def _open(self, command: Open, buffer: StreamBuffer) -> None:
        self._buffer = buffer
        command.model, command.relay = self.upstream.name, self.relay
        self.link.open(command, buffer, self.request.config, self._take_stats)

    def _take_stats(self, stats: StreamStats) -> None:
        """A stream that was cut, or whose client asked for no usage, must still count against its key."""
        has_run = stats.first_token_at or (self._buffer and not self._buffer.error)
        said = stats.usage or Usage(0, 0, 0)
        uses_tokens = not self.relay.counts_tokens and operation_named(self.relay.operation).task is not None
        if has_run and uses_tokens and (not stats.usage or self.request.status != 200):
            prompt = said.prompt_tokens or estimate_tokens(self.outgoing.body)
            stats.usage = Usage(prompt, said.cached_tokens, max(said.output_tokens, stats.events))
            self.request.is_estimate = True
        Attempt._take_stats(self, stats)

    async def _call(self, stream: int) -> None:
        fault = None
        try:
            await self.upstream.call(self.outgoing, self._received_headers.extend, partial(self.link.feed, stream))
        except GatewayError as error:
            fault = Fault.of(error)  # the stream adapter redacts it
        except Exception as error:
            # Only the kind is logged: the client library's messages quote the URL, which may hold a key.
            logger.error("A call to upstream '%s' raised %s.", self.upstream.name, type(error).__name__)
            fault = Fault.of(internal())
        self.link.call_ended(stream, fault)
