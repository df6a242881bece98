"""The routes of stored responses, and the parts of that API which are refused."""

from functools import partial

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from deployments.ingress.http.transport import error_response, route, state_of
from deployments.ingress.pipeline.stored_responses import StoredResponses
from gateway.conversation import Json
from gateway.errors import GatewayError, unsupported
from gateway.protocols.responses.items import no_compaction
from gateway.protocols.responses.protocol import CREATE_RESPONSE

_FORMAT = CREATE_RESPONSE.reply
# Codex tries a WebSocket first. Only this status sends it straight on to POST.
_NO_WEBSOCKET = GatewayError("Responses are not served over WebSocket. POST to this path.", 426, "upgrade_required")
_NO_CANCEL = unsupported("background", "To stop a response, close its connection.")


def store_routes(stored: StoredResponses) -> list[Route]:
    async def retrieve(http: Request) -> Json:
        if http.query_params.get("stream", "").lower() == "true":
            raise unsupported("stream", "A stored response is returned whole.")
        return await stored.response(http.path_params["id"], state_of(http).key)

    async def delete(http: Request) -> Json:
        return await stored.delete(http.path_params["id"], state_of(http).key)

    async def input_items(http: Request) -> Json:
        return await stored.input_items(http.path_params["id"], dict(http.query_params), state_of(http).key)

    async def refuse(error: GatewayError, http: Request) -> Response:
        return error_response(error, http, _FORMAT)

    return [
        route("GET", "/v1/responses", partial(refuse, _NO_WEBSOCKET)),
        route("POST", "/v1/responses/compact", partial(refuse, no_compaction("compact"))),
        route("POST", "/v1/responses/{id}/cancel", partial(refuse, _NO_CANCEL)),
        route("GET", "/v1/responses/{id}", retrieve, _FORMAT),
        route("DELETE", "/v1/responses/{id}", delete, _FORMAT),
        route("GET", "/v1/responses/{id}/input_items", input_items, _FORMAT),
    ]


class NoWebSocket:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await error_response(_NO_WEBSOCKET, HTTPConnection(scope), _FORMAT)(scope, receive, send)
