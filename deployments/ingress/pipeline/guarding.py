"""Every attempt, and every count of tokens, takes the request from here. So no model gets what its guards have not."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from deployments.ingress.catalog.guards import Guards
from deployments.ingress.catalog.local import LocalModel
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.documents import Audience, Documents, local_audience
from deployments.ingress.pipeline.history import WholeFields
from deployments.ingress.pipeline.route import RoutedRequest
from gateway.access.caller import Caller
from gateway.conversation import Json
from gateway.relay.endpoint import Incoming
from gateway.sse.payloads import object_at


class Guarded(NamedTuple):
    incoming: Incoming
    is_small: bool  # a small request may have named a large file


class Guarding:
    def __init__(self, guards: Guards, documents: Documents) -> None:
        self._guards = guards
        self._documents = documents

    async def request_for(
        self, routed: RoutedRequest, name: str, model: LocalModel | Upstream, whole: WholeFields | None = None
    ) -> Guarded:
        """Return the request as this model may have it, with its files. `whole` has its stored history, if any."""
        incoming = routed.incoming
        is_small = routed.is_small
        if whole:
            incoming = replace(incoming, fields=whole.fields)
            is_small = whole.is_small

        files = await self._documents.find(incoming, is_small)
        if not files:
            return Guarded(await self._checked(routed, name, incoming, is_small), is_small)

        audience = await self._audience(routed, name, model)
        attached = await self._documents.attach(incoming, files, routed.caller, audience)
        checked = await self._checked(routed, name, attached.for_guards, is_small=False)
        return Guarded(await asyncio.to_thread(attached.for_model, checked), is_small=False)

    async def _checked(self, routed: RoutedRequest, name: str, incoming: Incoming, is_small: bool) -> Incoming:
        replay = routed.caller.replay
        if replay and replay.scored_tokens:  # this model has had that prompt, through its guards
            return incoming
        with routed.request.guards_wait:
            return await self._guards.checked(incoming, name, _as_guarded(routed.caller), routed.request.user, is_small)

    async def _audience(self, routed: RoutedRequest, name: str, model: LocalModel | Upstream) -> Audience:
        if isinstance(model, LocalModel):
            return await local_audience(model, routed.caller)
        return Audience(
            takes_pdfs=model.endpoint.takes_pdfs(routed.operation),
            is_guarded=bool(self._guards.of(name, _as_guarded(routed.caller))),
            is_upstream=True,
            has_ids_like_ours=model.config.provider_name == "azure",
        )


def returned_as_sent(routed: RoutedRequest) -> Json:
    """Return the fields that a response gives back as they came, whatever a guard has made of them for the model.

    A client keeps its own records in `metadata`, and reads them from the stored response.
    """
    if not routed.config.guards or not routed.operation.is_stored:
        return {}
    metadata = object_at(routed.incoming.fields, "metadata")
    if not metadata:
        return {}
    return {"metadata": metadata}


def _as_guarded(caller: Caller) -> Caller:
    if caller.replay:
        return replace(caller, key=caller.replay.guarded_as)
    return caller
