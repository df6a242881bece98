"""Replies, streams and refusals over HTTP."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from deployments.ingress.pipeline.fallback_chain import Answer
from deployments.ingress.request import CLIENT_LEFT, RequestState
from deployments.ingress.service import Service
from deployments.util.log import logger
from deployments.util.threads import compute
from gateway.config.live import Limits
from gateway.errors import GatewayError, internal, unavailable
from gateway.protocols import PROTOCOLS
from gateway.protocols.catalog import Style
from gateway.routes import protocol_of

_GEMINI_PATH = re.compile(r"/v1beta/|/v1/models/.*:\w+(Contents?|Tokens)$")
_LARGEST_BODIES_AT_ONCE = 8
_QUICK_JOIN_BYTES = 1 << 20  # from here on, joining lets other threads run
_EVENT_STREAM = b"text/event-stream; charset=utf-8"
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(body if isinstance(body, bytes) else orjson.dumps(body), status, headers, "application/json")


def state_of(request: HTTPConnection) -> RequestState:
    visit: RequestState = request.scope["visit"]
    return visit


def style_of(request: HTTPConnection) -> Style:
    """Whose client this is, on a path that does not tell."""
    path, headers = request.scope["path"], request.headers
    if "anthropic-version" in headers or "/v1/messages" in path:
        return "anthropic"
    return (
        "gemini"
        if "x-goog-api-key" in headers or "key" in request.query_params or _GEMINI_PATH.search(path)
        else "openai"
    )


def refusal(error: Exception, request: HTTPConnection, protocol: str | None = None) -> Response:
    if isinstance(error, ClientDisconnect):
        error = GatewayError("The client left.", CLIENT_LEFT)
    if not isinstance(error, GatewayError):
        logger.error("A request failed.", exc_info=error)
        error = internal()
    render = PROTOCOLS.get(protocol or style_of(request), PROTOCOLS["chat"]).error_body
    headers = {"retry-after": str(error.retry_after_s)} if error.retry_after_s is not None else {}
    if visit := request.scope.get("visit"):
        visit.fail(error)
        headers["request-id"] = visit.id
    return json_response(render(error), error.status, headers)


@asynccontextmanager
async def received(request: Request, service: Service) -> AsyncIterator[bytes]:
    """The body counts against its key's room for bodies until the block ends."""
    limits, held, key = service.config.limits, service.accounting.body_bytes, state_of(request).key.name
    pieces, size, declared = [], 0, int(request.headers.get("content-length", 0))
    try:
        try:
            async with asyncio.timeout(limits.body_s):
                async for piece in request.stream():
                    pieces.append(piece)
                    size += len(piece)
                    held[key] += len(piece)
                    _check_size(max(size, declared), held[key], limits)
        except TimeoutError:
            raise GatewayError(f"The body did not arrive within {limits.body_s:g} s.", 408, "slow_body") from None
        body = await compute(size < _QUICK_JOIN_BYTES, lambda: b"".join(pieces))
        pieces.clear()
        yield body
    finally:
        held[key] -= size


def _check_size(size: int, of_all_bodies: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        raise GatewayError(f"The body is over the limit of {limits.body_bytes} bytes.", 413, "request_too_large")
    if of_all_bodies > _LARGEST_BODIES_AT_ONCE * limits.body_bytes:
        raise unavailable("Too many large bodies of this key are being read at once.", "overloaded")


def route(method: str, path: str, work: Callable[[Request], Awaitable[Any]], protocol: str | None = None) -> Route:
    async def endpoint(request: Request) -> Response:
        state_of(request).route = path
        try:
            result = await work(request)
        except Exception as error:
            return refusal(error, request, protocol)
        return result if isinstance(result, Response) else json_response(result)

    return Route(path, endpoint, methods=[method])


def _headers(answer: Answer, visit: RequestState) -> list[tuple[bytes, bytes]]:
    """Anthropic's SDKs look for the id under a name of their own. An upstream's own id there is kept."""
    headers = answer.headers
    own = [] if "request-id" in dict(headers) else [("request-id", visit.id)]
    return [(name.encode(), value.encode("latin-1")) for name, value in [*headers, *own]]


async def _send_stream(answer: Answer, visit: RequestState, send: Send) -> None:
    """Raises only before the headers, so that an early failure gets its true status."""

    def write(data: bytes) -> Any:
        return send({"type": "http.response.body", "body": data, "more_body": True})

    has_begun, failure = False, b""
    try:
        async with aclosing(answer.pieces(write=write)) as pieces:
            async for data in pieces:
                if not has_begun:
                    has_begun = True
                    kind = b"application/json" if answer.plan.delivery.as_json_array else _EVENT_STREAM
                    headers = [(b"content-type", kind), *_STREAM_HEADERS, *_headers(answer, visit)]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await write(data)
    except GatewayError as error:
        if not has_begun:
            raise
        visit.fail(error)
        await asyncio.sleep(PROTOCOLS[answer.plan.protocol].failure_pause_s)
        failure = answer.failure
    await send({"type": "http.response.body", "body": failure})


class GenerationRoute:
    def __init__(self, service: Service, path: str, kind: str, implied: dict[str, Any]) -> None:
        self._service = service
        self._path = path
        self._kind = kind
        self._implied = implied

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        visit, implied = state_of(request), self._implied | request.path_params
        visit.route = self._path
        if "alt" in implied:
            implied["alt"] = request.query_params.get("alt") or request.query_params.get("$alt") or implied["alt"]
        try:
            async with received(request, self._service) as body:
                answer = await self._service.answer(visit, self._kind, body, implied, request.headers)
            if answer.plan.delivery.stream:
                await _send_stream(answer, visit, send)
                return
            response = json_response(await answer.whole())
            response.raw_headers += _headers(answer, visit)
        except Exception as error:
            response = refusal(error, request, protocol_of(self._kind))
        await response(scope, receive, send)
