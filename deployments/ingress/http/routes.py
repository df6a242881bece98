"""The table of HTTP routes."""

import asyncio
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send

from deployments.ingress.http.admin_routes import admin_routes
from deployments.ingress.http.batch_routes import batch_routes
from deployments.ingress.http.model_routes import model_routes
from deployments.ingress.http.store_routes import store_routes
from deployments.ingress.http.transport import error_response, protocol_of, route, state_of, with_body
from deployments.ingress.http.websocket import NoWebSocket, ResponsesSocket
from deployments.ingress.service import Service
from gateway.errors import GatewayError
from gateway.openapi import openapi
from gateway.protocols import PROTOCOLS

_VLLM_VERSION = "0.32.0"  # whose server this one stands in for, even where vLLM is not installed
HEALTH_PATHS = ("/health", "/health/ingress", "/ping")  # they need no key, so `HttpApp` answers them itself


def router(service: Service) -> Router:
    routes = [*model_routes(service), *store_routes(service), *batch_routes(service), *_other_routes(service)]
    listed = [(method, each.path) for each in routes for method in sorted((each.methods or set()) - {"HEAD"})]

    @cache
    def description() -> bytes:
        return orjson.dumps(openapi([*listed, *(("GET", path) for path in [*HEALTH_PATHS, "/openapi.json"])]))

    async def describe(_: Request) -> bytes:
        return await asyncio.to_thread(description)

    routes.append(route("GET", "/openapi.json", describe))
    sockets = [WebSocketRoute("/v1/responses", ResponsesSocket(service)), WebSocketRoute("/{path:path}", NoWebSocket())]
    # A bare router: each of a Starlette application's middlewares would run for every token.
    return Router([*routes, *sockets, Route("/{path:path}", _NoRoute(routes))])


def _other_routes(service: Service) -> list[Route]:
    async def metrics(http: Request) -> Response:
        return Response(await service.engine_metrics(state_of(http).key), media_type="text/plain; version=0.0.4")

    async def versions(_: Request) -> Any:
        return {"version": _VLLM_VERSION, "raygate": version("raygate")}

    async def models(http: Request) -> Any:
        key, name, format = state_of(http).key, http.path_params.get("name"), protocol_of(http).model_list
        return await (service.model(key, name, format) if name else service.models(key, format))

    async def props(http: Request) -> Any:
        return await service.props(state_of(http).key, http.query_params.get("model"))

    list_paths = {path for each in PROTOCOLS if each.model_list for path in each.model_list.paths}
    return [
        *(route("GET", path + rest, models) for path in sorted(list_paths) for rest in ("", "/{name:path}")),
        route("POST", "/tokenize", partial(with_body, service=service, work=service.tokenizing.tokenize)),
        route("POST", "/detokenize", partial(with_body, service=service, work=service.tokenizing.detokenize)),
        route("POST", "/apply-template", partial(with_body, service=service, work=service.tokenizing.apply_template)),
        route(
            "GET",
            "/tokenizer_info",
            lambda http: service.tokenizing.info(state_of(http).key, http.query_params.get("model")),
        ),
        route("GET", "/metrics", metrics),
        route("GET", "/version", versions),
        route("GET", "/props", props),
        *admin_routes(service),
    ]


class _NoRoute:
    def __init__(self, routes: list[Route]) -> None:
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        near = [each for each in self._routes if each.matches(scope)[0] is Match.PARTIAL]
        allowed = ", ".join(sorted({method for each in near for method in each.methods or ()}))
        problem = f"takes {allowed}, not {scope['method']}" if near else "is not a route of this gateway"
        response = error_response(
            GatewayError(f"{scope['path']} {problem}.", 405 if near else 404, "unknown_url"), Request(scope)
        )
        if near:
            response.headers["allow"] = allowed
        await response(scope, receive, send)
