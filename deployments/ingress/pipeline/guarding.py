"""Every attempt, and every count of tokens, takes the request from here. So no model gets what its guards have not."""

from dataclasses import replace

from deployments.ingress.catalog.guards import Guards
from deployments.ingress.pipeline.history import WholeFields
from deployments.ingress.pipeline.route import RoutedRequest
from gateway.relay.endpoint import Incoming


async def guarded(guards: Guards, routed: RoutedRequest, model: str, whole: WholeFields | None = None) -> Incoming:
    """Return the request as this model may have it. `whole` has its fields with their stored history, if it has any."""
    incoming = routed.incoming
    is_small = routed.is_small
    if whole:
        incoming = replace(incoming, fields=whole.fields)
        is_small = whole.is_small
    return await guards.checked(incoming, model, routed.caller, routed.request.user, is_small)
