"""Replies, streams and refusals over HTTP."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from deployments.ingress.answer import Answer
from deployments.ingress.service import Service
from deployments.log import logger
from gateway.errors import GatewayError, internal
from gateway.protocols import PROTOCOLS
from gateway.protocols.catalog import Style
from gateway.routes import protocol_of

MAX_BODY_BYTES = 32 << 20
_EVENT_STREAM = b"text/event-stream; charset=utf-8"
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(body if isinstance(body, bytes) else orjson.dumps(body), status, headers, "application/json")


def style_of(request: Request) -> Style:
    """Whose client this is, on a path that does not tell."""
    path, headers = request.url.path, request.headers
    if "anthropic-version" in headers or "/v1/messages" in path:
        return "anthropic"
    return "gemini" if "x-goog-api-key" in headers or "key" in request.query_params or "/v1beta/" in path else "openai"


def refusal(error: Exception, request: Request, protocol: str | None = None) -> Response:
    if isinstance(error, ClientDisconnect):
        error = GatewayError("The client left.", 499)
    if not isinstance(error, GatewayError):
        logger.error("A request failed.", exc_info=error)
        error = internal()
    render = PROTOCOLS.get(protocol or style_of(request), PROTOCOLS["chat"]).error_body
    headers = {"retry-after": str(error.retry_after_s)} if error.retry_after_s is not None else None
    return json_response(render(error), error.status, headers)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise GatewayError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", 413, "request_too_large")
    return bytes(body)


def route(method: str, path: str, work: Callable[[Request], Awaitable[Any]], protocol: str | None = None) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            result = await work(request)
        except Exception as error:
            return refusal(error, request, protocol)
        return result if isinstance(result, Response) else json_response(result)

    return Route(path, endpoint, methods=[method])


def _encoded(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]


async def _send_stream(answer: Answer, send: Send) -> None:
    """Raises only before the headers, so that an early failure gets its true status."""
    has_begun, failure = False, b""
    try:
        async with aclosing(answer.pieces()) as pieces:
            async for data in pieces:
                if not has_begun:
                    has_begun = True
                    kind = b"application/json" if answer.plan.delivery.as_json_array else _EVENT_STREAM
                    headers = [(b"content-type", kind), *_STREAM_HEADERS, *_encoded(answer.headers)]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": data, "more_body": True})
    except GatewayError:
        if not has_begun:
            raise
        await asyncio.sleep(PROTOCOLS[answer.plan.protocol].failure_pause_s)
        failure = answer.failure
    await send({"type": "http.response.body", "body": failure})


class GenerationRoute:
    def __init__(self, service: Service, kind: str, implied: dict[str, Any]) -> None:
        self._service = service
        self._kind = kind
        self._implied = implied

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        implied = self._implied | request.path_params
        if "alt" in implied:
            implied["alt"] = request.query_params.get("alt") or request.query_params.get("$alt") or implied["alt"]
        try:
            answer = await self._service.answer(self._kind, await read_body(request), implied, request.headers)
            if answer.plan.delivery.stream:
                await _send_stream(answer, send)
                return
            response = json_response(await answer.whole())
            response.raw_headers += _encoded(answer.headers)
        except Exception as error:
            response = refusal(error, request, protocol_of(self._kind))
        await response(scope, receive, send)
