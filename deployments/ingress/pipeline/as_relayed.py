"""This module turns a client's request into what its key may send to one upstream."""

from contextlib import suppress
from dataclasses import replace

from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.history import is_stored_here
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.pipeline.upstream_ids import OwnIds
from gateway.errors import GatewayError
from gateway.protocols.responses.conversations import own_conversation
from gateway.protocols.upstream.draft import Changes, Draft
from gateway.relay.endpoint import Incoming
from gateway.relay.references import hints_in
from gateway.relay.signers import maker_of
from gateway.routing.aliases import ModelNames

_MODEL_LISTS = ("models", "fallbacks")  # with these fields, OpenRouter and LiteLLM let a request pick other models


async def as_relayed(routed: RoutedRequest, upstream: Upstream, whole: Incoming, own_ids: OwnIds | None) -> Incoming:
    """Return the request for this upstream. `whole` has its stored history, and has passed its guards."""
    fields = whole.fields
    draft = Draft(fields, Changes(), is_translated=False, patch={})
    keeps_no_copy = False
    if is_stored_here(routed, upstream) and upstream.endpoint.passes_through(routed.operation):
        draft.put("previous_response_id", None)
        conversation = fields.get("conversation")
        is_in_upstreams_conversation = bool(conversation) and not own_conversation(conversation)
        keeps_no_copy = routed.config.store is not None and not is_in_upstreams_conversation
    if not routed.key.has_all_models:
        for name in _MODEL_LISTS:
            draft.drop(name)
    if own_ids:
        await _drop_foreign_hints(draft, own_ids)

    has_history = fields.get("input") is not routed.incoming.fields.get("input")
    return replace(
        whole,
        fields=draft.body,
        is_large=whole.is_large or has_history,
        dropped=whole.dropped | draft.changes.dropped,
        key=routed.key,
        keeps_no_copy=keeps_no_copy,
        is_for_other_maker=_stands_in_for_other_maker(routed, upstream),
    )


async def _drop_foreign_hints(draft: Draft, own_ids: OwnIds) -> None:
    foreign = hints_in(draft.body)
    with suppress(GatewayError):  # a store that is down must not fail a request over a hint
        foreign = await own_ids.foreign_among(foreign)
    for hint in foreign:
        draft.drop(hint.member)
        holder = hint.member.partition(".")[0]
        draft.put(holder, draft.get(holder) or {})  # so that the next turn can be compared with this one


def _stands_in_for_other_maker(routed: RoutedRequest, upstream: Upstream) -> bool:
    """Tell whether the upstream is the fallback of a local model, or of another provider's."""
    if upstream is routed.first_model:
        return False
    config = routed.config
    try:
        asked_names = ModelNames(config.fallbacks, config.aliases).weights(routed.asked, routed.key)
    except GatewayError:
        return True
    own_maker = maker_of(upstream.config)
    for name in asked_names:
        if name not in config.upstreams or maker_of(config.upstreams[name]) != own_maker:
            return True
    return False
