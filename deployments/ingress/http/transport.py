"""This module has what all routes share: finding the request and its key, and writing JSON and errors."""

from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route

from deployments.ingress.pipeline.reply import JsonReply
from deployments.ingress.pipeline.request import OpenRequest
from deployments.util.failures import expected_or_internal
from gateway.access.keys import Key
from gateway.conversation import Json
from gateway.errors import CLIENT_LEFT, NO_QUOTA, GatewayError
from gateway.protocols import PROTOCOLS, protocol_of_client
from gateway.protocols.common.protocol import ClientHints, Protocol
from gateway.protocols.common.reply_format import ReplyFormat

OPEN_REQUEST = "raygate.request"  # its key in an ASGI scope

# It returns a `Response`, a `JsonReply`, or a body as a value or as bytes.
RouteWork = Callable[[Request], Awaitable[Any]]


def request_of(http: HTTPConnection) -> OpenRequest:
    request: OpenRequest = http.scope[OPEN_REQUEST]
    return request


def key_of(http: HTTPConnection) -> Key:
    return request_of(http).caller.key


def id_of(http: HTTPConnection) -> str:
    return str(http.path_params["id"])


def query_of(http: HTTPConnection) -> Json:
    return dict(http.query_params)


def offered_keys(connection: HTTPConnection) -> list[str]:
    """List the secrets in all the places where some protocol's clients send one."""
    offered = []
    scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offered.append(bearer)
    for protocol in PROTOCOLS:
        if protocol.key_header:
            offered.append(connection.headers.get(protocol.key_header, ""))
    if connection.scope["query_string"]:
        for protocol in PROTOCOLS:
            if protocol.key_parameter:
                offered.append(connection.query_params.get(protocol.key_parameter, ""))
    return [secret.strip() for secret in offered if secret.strip()]


def protocol_of(http: HTTPConnection) -> Protocol:
    """Guess the client's protocol, on a path that several protocols share."""
    return protocol_of_client(ClientHints(http.scope["path"], http.headers, http.query_params))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    if not isinstance(body, bytes):
        body = orjson.dumps(body)
    return Response(body, status, headers, "application/json")


def retry_headers(error: GatewayError) -> dict[str, str]:
    headers = {}
    if error.retry_after_s is not None:
        headers["retry-after"] = str(error.retry_after_s)
    if error.code == NO_QUOTA:
        headers["x-should-retry"] = "false"
    return headers


def as_gateway_error(error: Exception) -> GatewayError:
    if isinstance(error, ClientDisconnect):
        return GatewayError("The client left.", CLIENT_LEFT)
    return expected_or_internal(error, "A request")


def error_response(cause: Exception, http: HTTPConnection, format: ReplyFormat | None = None) -> Response:
    """Note the error as the request's outcome, and write it in the client's protocol."""
    error = as_gateway_error(cause)
    format = format or protocol_of(http).operations[0].reply
    headers = retry_headers(error)
    if OPEN_REQUEST in http.scope:
        request = request_of(http)
        request.fail(error)
        headers["request-id"] = request.caller.request_id
    return json_response(format.error_body(error), error.status, headers)


def route(method: str, path: str, work: RouteWork, format: ReplyFormat | None = None) -> Route:
    """Make a route from its work. Its errors are written in `format`, or else in the client's protocol."""

    async def endpoint(http: Request) -> Response:
        request_of(http).note_route(path)
        try:
            result = await work(http)
        except Exception as error:
            return error_response(error, http, format)
        if isinstance(result, Response):
            return result
        if isinstance(result, JsonReply):
            return json_response(result.body, headers=dict(result.headers))
        return json_response(result)

    return Route(path, endpoint, methods=[method])
