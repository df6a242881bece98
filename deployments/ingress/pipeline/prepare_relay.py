"""This module makes a request ready for an upstream, in the upstream's protocol."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline import budgeting
from deployments.ingress.pipeline.as_relayed import as_relayed
from deployments.ingress.pipeline.attempt_result import AttemptResult
from deployments.ingress.pipeline.budgeting import Written
from deployments.ingress.pipeline.guarding import Guarding, returned_as_sent
from deployments.ingress.pipeline.history import ResponseHistory, is_stored_here
from deployments.ingress.pipeline.relay import Relaying
from deployments.ingress.pipeline.reply import JsonReply
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.pipeline.upstream_ids import UpstreamIds
from deployments.ingress.streams.adapter_supervisor import AdapterSupervisor
from deployments.ingress.streams.buffer import BeforeEnd
from deployments.util.threads import compute
from gateway.captures.drafts import RelayedDraft
from gateway.conversation import Json, Opened
from gateway.errors import Blame, GatewayError
from gateway.protocols import read_conversation
from gateway.protocols.common.dropped import dropped_headers
from gateway.protocols.responses.body import also_repeating
from gateway.protocols.responses.stored import StoreFields
from gateway.relay.counting import count_in, lacks_route
from gateway.relay.endpoint import Incoming, Outgoing, Refused
from gateway.routing.pool import Backend
from gateway.routing.prefix_hashes import NO_PREFIX, PrefixHashes, relayed_prefix_hashes
from gateway.sse.payloads import load


@dataclass(frozen=True, slots=True)
class _Writing:
    """This writes one request for one upstream, and writes it again when something in it must change."""

    write: Callable[..., Written]
    is_small: bool

    async def as_asked(self) -> Written:
        return await compute(self.is_small, self.write)

    async def without(self, refused: Refused) -> Outgoing:
        outgoing, _ = await compute(self.is_small, partial(self.write, refused))
        return outgoing

    def limited_to(self, limit: int) -> "_Writing":
        return replace(self, write=partial(self.write, limit=limit))


class RelayPreparer:
    def __init__(
        self, adapter: AdapterSupervisor, history: ResponseHistory, upstream_ids: UpstreamIds, guarding: Guarding
    ) -> None:
        self._adapter = adapter
        self._history = history
        self._upstream_ids = upstream_ids
        self._guarding = guarding

    async def relaying(
        self, routed: RoutedRequest, upstream: Upstream, opened: Opened | None, tried: frozenset[Backend]
    ) -> Relaying:
        whole = await self._history.whole_fields(routed, upstream)
        fields = whole.fields
        save = await self._saving(routed, upstream, fields)
        own_ids = self._upstream_ids.of(routed.key, upstream.config)
        checked, is_small = await self._guarding.request_for(routed, upstream.name, upstream, whole)
        incoming = await as_relayed(routed, upstream, checked, own_ids)

        may_go_elsewhere = routed.has_fallbacks or routed.is_split
        write = partial(upstream.endpoint.prepare, incoming, routed.bare_plan(opened), may_go_elsewhere)
        writing = _Writing(write, is_small)
        written = await writing.as_asked()
        outgoing, relay = written
        if own_ids:
            await own_ids.check(outgoing.reach.references)

        if routed.key.has_budget:
            limit = await budgeting.relayed(
                routed, upstream.name, written, lambda limit: writing.limited_to(limit).as_asked()
            )
            if limit is not None:
                writing = writing.limited_to(limit)
                outgoing, relay = await writing.as_asked()

        prefix = NO_PREFIX
        if len(upstream.pool.backends) > 1:
            prefix = await compute(is_small, partial(_prefix_of, incoming))
        if is_stored_here(routed, upstream):
            relay = relay.following(StoreFields.read(fields).lineage)
        as_sent = returned_as_sent(routed)
        reply = routed.framed(also_repeating(relay.reply, as_sent))
        relay = structs.replace(relay, reply=reply, lineage=relay.lineage | as_sent)
        draft = None
        if routed.is_drafted:
            draft = RelayedDraft(checked, relay, len(outgoing.body))
        return Relaying(
            routed=routed,
            plan=relay.reply,
            result=AttemptResult(upstream.name, is_relayed=True),
            link=await self._adapter.link(),
            before_end=save,
            draft=draft,
            upstream=upstream,
            outgoing=outgoing,
            relay=relay,
            write_without=writing.without,
            tried_before=tried,
            prefix=prefix,
            own_ids=own_ids,
        )

    async def count_tokens(self, routed: RoutedRequest, upstream: Upstream) -> JsonReply:
        """Return the upstream's own count, or an estimate if it has no such route."""
        counting = routed.operation.counting
        assert counting, "only an operation that has a counting route is counted"
        whole = await self._history.whole_fields(routed, upstream)
        own_ids = self._upstream_ids.of(routed.key, upstream.config)
        checked, is_small = await self._guarding.request_for(routed, upstream.name, upstream, whole)
        incoming = await as_relayed(routed, upstream, checked, own_ids)
        writing = _Writing(partial(upstream.endpoint.prepare_count, incoming, routed.bare_plan()), is_small)
        written = await writing.as_asked()
        outgoing, relay = written
        headers = dropped_headers(outgoing.changes.dropped)

        counted = None
        if relay.counts_tokens:
            if own_ids:
                await own_ids.check(outgoing.reach.references)
            counted = await self._ask_for_count(routed, upstream, writing, written)
        if counted is None:
            return JsonReply(counting.body(relay.prompt_estimate or 0), headers)
        if upstream.endpoint.passes_through(routed.operation):
            return JsonReply(counted, headers)
        return JsonReply(counting.body(count_in(counted)), headers)

    async def _ask_for_count(
        self, routed: RoutedRequest, upstream: Upstream, writing: _Writing, written: Written
    ) -> Json | None:
        """Return the reply of the first backend that answers, or None if the upstream has no such route."""
        outgoing, relay = written
        tried: frozenset[Backend] = frozenset()
        while True:
            attempt = Relaying(
                routed=routed,
                plan=relay.reply,
                result=AttemptResult(upstream.name, is_relayed=True),
                link=await self._adapter.link(),
                before_end=None,
                upstream=upstream,
                outgoing=outgoing,
                relay=relay,
                write_without=writing.without,
                tried_before=tried,
            )
            routed.request.add_attempt(attempt.result)
            async with attempt.running(heartbeats=False, quiet_s=0, has_fallback=False) as buffer:
                data = await buffer.take()
            if buffer.error is None:
                reply: Json = load(data)
                return reply
            if lacks_route(buffer.error):
                return None
            if buffer.error.blame is not Blame.MODEL or not attempt.spare_backends:
                raise buffer.error
            tried = attempt.tried_backends

    async def _saving(self, routed: RoutedRequest, upstream: Upstream, fields: Json) -> BeforeEnd | None:
        if not is_stored_here(routed, upstream):
            return None
        if upstream.endpoint.passes_through(routed.operation):
            # `saving` sets `store` in the fields, and a request that passes through still needs what the client said.
            fields = dict(fields)
        return await self._history.saving(routed, fields)


def _prefix_of(incoming: Incoming) -> PrefixHashes:
    if not incoming.operation.read:
        return NO_PREFIX
    with suppress(GatewayError):  # an upstream may take what raygate's own reader does not
        conversation = read_conversation(incoming.operation, dict(incoming.fields), refuses=False)
        salt = incoming.key.salted(conversation.cache_salt)
        return relayed_prefix_hashes(structs.replace(conversation, cache_salt=salt))
    return NO_PREFIX
