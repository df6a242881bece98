"""A `Relaying` is an attempt on an upstream. It feeds the upstream's bytes to the stream adapter."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.catalog.upstream_http import BrokenCall, Receiver
from deployments.ingress.pipeline.attempt import StreamedAttempt, demand_of
from deployments.ingress.pipeline.reply import Headers
from deployments.ingress.pipeline.upstream_ids import IdWatcher, OwnIds
from deployments.ingress.streams.buffer import StreamBuffer
from deployments.link.messages import Fault, Open, StreamStats
from deployments.util.log import logger
from gateway.access.rate_limits import TokenDemand
from gateway.access.token_estimate import estimate_tokens
from gateway.captures.drafts import RelayedDraft
from gateway.conversation import RawPrompts, Task
from gateway.errors import Blame, GatewayError, internal
from gateway.events import Usage
from gateway.protocols import operation_named, read_conversation
from gateway.protocols.upstream.plan import RelayPlan
from gateway.relay.counting import lacks_route
from gateway.relay.endpoint import Outgoing, Refused
from gateway.relay.output_estimate import output_tokens_in
from gateway.relay.refusals import Refusal
from gateway.routing.pool import Backend
from gateway.routing.prefix_hashes import NO_PREFIX, PrefixHashes
from gateway.usage.accounts import AMPLE_OUTPUT
from gateway.usage.claims import GENERATED_IMAGE

_MAX_REFUSALS = 4
_FASTEST_TOKENS_PER_S = 2000
_USUAL_REPLY = 1024


@dataclass(slots=True, kw_only=True)
class Relaying(StreamedAttempt):
    upstream: Upstream
    outgoing: Outgoing
    relay: RelayPlan
    write_without: Callable[[Refused], Awaitable[Outgoing]]
    tried_before: frozenset[Backend]  # by the request's earlier attempts
    prefix: PrefixHashes = NO_PREFIX
    own_ids: OwnIds | None = None  # where the ids that the reply hands out are recorded

    _has_broken: bool = field(default=False, init=False)  # after the upstream had got the request
    _refusals: list[Refusal] = field(default_factory=list, init=False)
    _received_headers: Headers = field(default_factory=list, init=False)
    _opened_at: float | None = field(default=None, init=False)
    # These are set when it is opened.
    _backend: Backend = field(init=False)
    _called_at: float = field(init=False)  # in Unix seconds
    _buffer: StreamBuffer = field(init=False)
    _received: Sequence[bytes] = field(init=False)

    @property
    def headers(self) -> Headers:
        return self.outgoing.changes.headers + self.relay.redactor.headers(self._received_headers)

    @property
    def tried_backends(self) -> frozenset[Backend]:
        if self._opened_at is None:
            return self.tried_before
        return self.tried_before | {self._backend}

    @property
    def spare_backends(self) -> int:
        return len(set(self.upstream.pool.backends) - self.tried_backends)

    def demand(self) -> TokenDemand | None:
        incoming = self.routed.incoming
        if incoming.operation.task != "generate":
            return None
        prompt_tokens = estimate_tokens(self.outgoing.body)
        try:
            asked = read_conversation(incoming.operation, dict(incoming.fields), refuses=False)
        except GatewayError:  # an upstream may take what raygate's own reader does not
            return TokenDemand(prompt_tokens, 1, 0, None)
        choices = asked.n
        if isinstance(asked.input, RawPrompts):
            choices *= len(asked.input.prompts)
        return demand_of(prompt_tokens, choices, asked.sampling, self.upstream.config.max_output_tokens)

    # The call

    def _open(self, command: Open, buffer: StreamBuffer) -> None:
        command.model = self.upstream.name
        command.relay = self.relay
        self._buffer = buffer
        self._received = self.link.open(command, buffer, self.routed.config, self._take_stats).inputs
        if isinstance(self.draft, RelayedDraft):
            self.draft.received = self._received
        self._backend = self.upstream.pool.take(self.prefix, self.tried_before)
        self._called_at = time.time()
        self._opened_at = time.monotonic()
        self.result.backend = self._backend.address

    async def _call(self, stream: int) -> None:
        fault = None
        try:
            await self._call_and_watch(partial(self.link.feed, stream))
        except GatewayError as error:
            self._has_broken = isinstance(error, BrokenCall)
            fault = Fault.of(error)  # the stream adapter redacts it
        except Exception as error:
            # Only the kind is logged: the client library's messages quote the URL, which may hold a key.
            logger.error("A call to upstream '%s' raised %s.", self.upstream.name, type(error).__name__)
            fault = Fault.of(internal())
        self.link.call_ended(stream, fault)

    async def _call_and_watch(self, feed: Callable[[bytes], Awaitable[None]]) -> None:
        reach = self.outgoing.reach
        if not (self.own_ids and reach.makes_ids):
            await self._call_until_accepted(feed)
            return
        watcher = IdWatcher(self.own_ids, reach.names_reply, self.relay.max_bytes, feed)
        await self._call_until_accepted(watcher.take_bytes)
        await watcher.finish()

    async def _call_until_accepted(self, take_bytes: Callable[[bytes], Awaitable[None]]) -> None:
        """Call the upstream. Each 400 that names something optional earns one more try without it."""
        receiver = Receiver(self._take_headers, take_bytes)
        while True:
            try:
                await self.upstream.call(self._backend, self.outgoing, self.routed.trace_context, receiver)
                return
            except GatewayError as error:
                if not await self._rewrite_after(error):
                    raise

    async def _rewrite_after(self, error: GatewayError) -> bool:
        """Leave out or lower what the error names, and tell whether that has changed the request."""
        refusal = self.outgoing.refusal_in(error)
        if not refusal or len(self._refusals) == _MAX_REFUSALS:
            return False
        self._refusals.append(refusal)
        rewritten = await self.write_without({refusal.path: refusal.limit for refusal in self._refusals})
        if rewritten.body == self.outgoing.body:
            return False
        self.outgoing = rewritten
        return True

    def _take_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        # The upstream has taken the request, which shows that the refusals were rightly understood.
        for refusal in self._refusals:
            self.upstream.endpoint.refusals.remember(refusal)
        self._received_headers.extend(headers)
        self.result.accept(self._received_headers)

    def _ended(self, error: GatewayError | None) -> None:
        self.upstream.pool.release(self._backend)
        if error and self.relay.counts_tokens and lacks_route(error):
            return  # it may generate all the same
        if error and error.blame is Blame.MODEL:
            self.upstream.failed(self._backend, error)
        elif self._buffer.is_committed or (self._buffer.has_ended and not (error and error.blame is Blame.GATEWAY)):
            self.upstream.pool.succeeded(self._backend, self._called_at)

    # Its usage

    def _take_stats(self, stats: StreamStats) -> None:
        if self._needs_estimate(stats):
            said = stats.usage or Usage(0, 0, 0)
            prompt = said.prompt_tokens or estimate_tokens(self.outgoing.body)
            output = max(said.output_tokens, stats.events, self._uncounted_output())
            stats.usage = replace(said, prompt_tokens=prompt, output_tokens=output)
            stats.is_estimate = True
        self._note_stats(stats)
        self.routed.request.release()

    def _needs_estimate(self, stats: StreamStats) -> bool:
        """Tell whether the upstream has used tokens that it has not reported, which must count against the key."""
        if self.relay.counts_tokens or not self._has_run(stats):
            return False
        if operation_named(
            self.relay.operation
        ).makes_images:  # some upstreams bill images apart from tokens, which only a budget must not miss
            return not stats.usage and self.routed.key.has_budget
        return self._is_cut or not stats.usage

    def _has_run(self, stats: StreamStats) -> bool:
        """Tell whether the upstream's model has worked on the request, and has not only refused it."""
        error = self._buffer.error
        if error is None or error.blame is Blame.OUTPUT or self._has_broken or stats.first_token_at:
            return True
        return output_tokens_in(b"".join(self._received)) > 0  # of an unstreamed reply that has failed midway

    @property
    def _task(self) -> Task | None:
        return operation_named(self.relay.operation).task

    @property
    def _is_cut(self) -> bool:
        return not self._buffer.has_ended or self._buffer.error is not None

    def _uncounted_output(self) -> int:
        if operation_named(self.relay.operation).makes_images:
            return self.outgoing.output.choices * GENERATED_IMAGE
        if self._task != "generate" or not self._is_cut:
            return 0
        is_abandoned = self._has_broken or not self._buffer.has_ended
        if is_abandoned and not self.plan.delivery.stream:
            return self._output_of_abandoned_call()
        return output_tokens_in(b"".join(self._received))

    def _output_of_abandoned_call(self) -> int:
        """Count the output limit, since an upstream may finish and bill an unstreamed reply that nobody waits for.

        A limit far above what can have been written by now counts only in part.
        """
        assert self._opened_at is not None
        possible = int(_FASTEST_TOKENS_PER_S * (time.monotonic() - self._opened_at))
        believed = _USUAL_REPLY
        if self.routed.key.has_budget:
            believed = AMPLE_OUTPUT
        output = self.outgoing.output
        tokens = believed
        if output.limit is not None:
            tokens = min(output.limit, max(believed, possible))
        error = self._buffer.error
        if error and error.code == "upstream_cut_off":  # the upstream's side has ended it, mostly by dying
            tokens = min(tokens, possible)
        return output.prompts * output.choices * tokens
