"""The HTTP routes."""

from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from deployments.ingress.generation import Generation
from deployments.ingress.service import Service
from deployments.log import logger
from gateway.errors import GatewayError, internal
from gateway.protocols import PROTOCOLS
from gateway.protocols.openai.errors import error_body

MAX_BODY_BYTES = 32 << 20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(body if isinstance(body, bytes) else orjson.dumps(body), status, headers, "application/json")


def _refusal(error: GatewayError, render: Callable[[GatewayError], Any] = error_body) -> Response:
    headers = {"retry-after": str(error.retry_after_s)} if error.retry_after_s else None
    return _json(render(error), error.status, headers)


def _as_gateway_error(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, ClientDisconnect):
        return GatewayError("The client left.", 499)
    logger.error("A request failed.", exc_info=error)
    return internal()


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise GatewayError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", 413, "request_too_large")
    return bytes(body)


async def _send_stream(generation: Generation, send: Send) -> None:
    """Raises only before the headers, so that an early failure gets its true status."""
    async with generation.running() as inbox:
        data = await inbox.take()
        if inbox.error and not inbox.has_output:
            raise inbox.error
        more = not inbox.has_ended
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while more:
            await send({"type": "http.response.body", "body": data, "more_body": True})
            data = await inbox.take()
            more = not inbox.has_ended
        await send({"type": "http.response.body", "body": data})


class _GenerationRoute:
    def __init__(self, service: Service, protocol: str) -> None:
        self._service = service
        self._protocol = protocol

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            generation = await self._service.generation(self._protocol, await _read_body(Request(scope, receive)))
            if generation.plan.delivery.stream:
                await _send_stream(generation, send)
                return
            response = _json(await generation.whole())
        except Exception as error:
            response = _refusal(_as_gateway_error(error), PROTOCOLS[self._protocol].error_body)
        await response(scope, receive, send)


def _route(method: str, path: str, work: Callable[[Request], Awaitable[Any]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            result = await work(request)
        except Exception as error:
            return _refusal(_as_gateway_error(error))
        return result if isinstance(result, Response) else _json(result)

    return Route(path, endpoint, methods=[method])


class _NoRoute:
    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        near = [route for route in self._routes if route.matches(scope)[0] is Match.PARTIAL]
        allowed = ", ".join(sorted({method for route in near for method in route.methods or ()}))
        problem = f"takes {allowed}, not {scope['method']}" if near else "is not a route of this gateway"
        error = GatewayError(f"{scope['path']} {problem}.", 405 if near else 404, "unknown_url")
        await _json(error_body(error), error.status, {"allow": allowed} if near else None)(scope, receive, send)


def http_app(service: Service) -> Router:
    async def tokenize(request: Request) -> Any:
        return await service.tokenize(await _read_body(request))

    async def detokenize(request: Request) -> Any:
        return await service.detokenize(await _read_body(request))

    async def models(request: Request) -> Any:
        name = request.path_params.get("name")
        return service.model(name) if name else service.models()

    async def props(request: Request) -> Any:
        return await service.props(request.query_params.get("model"))

    async def health(_: Request) -> Response:
        report = await service.health()
        return _json(report, 200 if report["status"] == "ok" else 503)

    routes = [
        *(Route(each.path, _GenerationRoute(service, name), methods=["POST"]) for name, each in PROTOCOLS.items()),
        _route("GET", "/v1/models", models),
        _route("GET", "/v1/models/{name:path}", models),
        _route("POST", "/tokenize", tokenize),
        _route("POST", "/detokenize", detokenize),
        _route("GET", "/props", props),
        _route("GET", "/health", health),
    ]
    # A bare router: each of a Starlette application's middlewares would run for every token.
    return Router([*routes, Route("/{path:path}", _NoRoute(routes))])
