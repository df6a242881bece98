"""The table of HTTP routes."""

import asyncio
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import orjson
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send

from deployments.ingress.http.transport import GenerationRoute, received, refusal, route, state_of, style_of
from deployments.ingress.service import Service
from gateway.errors import GatewayError, unsupported
from gateway.openapi import openapi
from gateway.protocols import PROTOCOLS
from gateway.protocols.responses.items import no_compaction
from gateway.routes import MODEL_ROUTES

# Codex tries a WebSocket first. This status alone sends it straight on to POST.
_NO_WEBSOCKET = GatewayError("Responses are not served over WebSocket. POST to this path.", 426, "upgrade_required")


def router(service: Service) -> Router:
    routes = [*_generation_routes(service), *_stored_routes(service), *_other_routes(service)]
    listed = [(method, each.path) for each in routes for method in sorted((each.methods or set()) - {"HEAD"})]

    @cache
    def description() -> bytes:
        return orjson.dumps(openapi([*listed, ("GET", "/health"), ("GET", "/openapi.json")]))

    async def describe(_: Request) -> bytes:
        return await asyncio.to_thread(description)

    routes.append(route("GET", "/openapi.json", describe))
    no_websocket = WebSocketRoute("/{path:path}", _NoWebSocket())
    # A bare router: each of a Starlette application's middlewares would run for every token.
    return Router([*routes, no_websocket, Route("/{path:path}", _NoRoute(routes))])


def _generation_routes(service: Service) -> Iterator[Route]:
    async def count(protocol: str, request: Request) -> Any:
        async with received(request, service) as body:
            return await service.count_tokens(state_of(request), protocol, body, request.path_params, request.headers)

    for name, protocol in PROTOCOLS.items():
        for path in protocol.count_paths:
            yield route("POST", path, partial(count, name), name)
    for path, (kind, implied) in MODEL_ROUTES.items():
        yield Route(path, GenerationRoute(service, path, kind, implied), methods=["POST"])


def _stored_routes(service: Service) -> list[Route]:
    async def retrieve(request: Request) -> Any:
        if request.query_params.get("stream", "").lower() == "true":
            raise unsupported("stream", "A stored response comes whole.")
        return await service.stored.response(request.path_params["id"], state_of(request).key)

    async def delete(request: Request) -> Any:
        return await service.stored.delete(request.path_params["id"], state_of(request).key)

    async def input_items(request: Request) -> Any:
        return await service.stored.input_items(
            request.path_params["id"], dict(request.query_params), state_of(request).key
        )

    async def refuse(error: GatewayError, request: Request) -> Response:
        return refusal(error, request, "responses")

    no_cancel = unsupported("background", "So no response can be cancelled: close its connection.")
    return [
        route("GET", "/v1/responses", partial(refuse, _NO_WEBSOCKET)),
        route("POST", "/v1/responses/compact", partial(refuse, no_compaction("compact"))),
        route("POST", "/v1/responses/{id}/cancel", partial(refuse, no_cancel)),
        route("GET", "/v1/responses/{id}", retrieve, "responses"),
        route("DELETE", "/v1/responses/{id}", delete, "responses"),
        route("GET", "/v1/responses/{id}/input_items", input_items, "responses"),
    ]


def _other_routes(service: Service) -> list[Route]:
    async def tokenize(request: Request) -> Any:
        async with received(request, service) as body:
            return await service.tokenize(state_of(request), body)

    async def detokenize(request: Request) -> Any:
        async with received(request, service) as body:
            return await service.detokenize(state_of(request), body)

    async def models(request: Request) -> Any:
        key, name, style = state_of(request).key, request.path_params.get("name"), style_of(request)
        return service.model(key, name, style) if name else service.models(key, style)

    async def props(request: Request) -> Any:
        return await service.props(state_of(request).key, request.query_params.get("model"))

    return [
        *(
            route("GET", f"/{version}/models{rest}", models)
            for version in ("v1", "v1beta")
            for rest in ("", "/{name:path}")
        ),
        route("POST", "/tokenize", tokenize),
        route("POST", "/detokenize", detokenize),
        route("GET", "/props", props),
    ]


class _NoWebSocket:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await refusal(_NO_WEBSOCKET, HTTPConnection(scope), "responses")(scope, receive, send)


class _NoRoute:
    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        near = [each for each in self._routes if each.matches(scope)[0] is Match.PARTIAL]
        allowed = ", ".join(sorted({method for each in near for method in each.methods or ()}))
        problem = f"takes {allowed}, not {scope['method']}" if near else "is not a route of this gateway"
        response = refusal(
            GatewayError(f"{scope['path']} {problem}.", 405 if near else 404, "unknown_url"), Request(scope)
        )
        if near:
            response.headers["allow"] = allowed
        await response(scope, receive, send)
