"""The `HttpApp` checks for web pages and for the API key before any route runs, so a new route needs no listing."""

import re
import uuid

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.http.console import console_response
from deployments.ingress.http.routes import HEALTH_PATHS
from deployments.ingress.http.transport import OPEN_REQUEST, error_response, json_response, offered_keys
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.status.health import HealthChecks
from deployments.store.current import CurrentStore
from gateway.access.browsers import host_refusal, is_from_browser, page_refusal
from gateway.access.keys import UNKNOWN_KEY, Key
from gateway.errors import GatewayError, shutting_down

_MAX_ID_CHARACTERS = 128
_UNVERSIONED = re.compile(
    r"/(batches|chat|completions|conversations|embeddings|files|images|messages|models|responses)(/|$)"
)
_READABLE_HEADERS = ["x-request-id", "request-id", "retry-after", "x-should-retry"]


class HttpApp:
    def __init__(
        self, router: ASGIApp, pipeline: Pipeline, catalog: Catalog, health: HealthChecks, store: CurrentStore
    ) -> None:
        self._router = router
        self._pipeline = pipeline
        self._catalog = catalog
        self._health = health
        self._store = store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._router(scope, receive, send)
            return
        headers = Headers(scope=scope)
        refusal = await self._browser_refusal(scope, headers)
        if refusal:
            connection = HTTPConnection(scope)
            with self._begin(connection, UNKNOWN_KEY):
                await error_response(refusal, connection)(scope, receive, send)
        elif "origin" in headers:  # only then, since the middleware runs for every token
            await self._with_cors(headers["origin"])(scope, receive, send)
        else:
            await self._enter(scope, receive, send)

    async def _browser_refusal(self, scope: Scope, headers: Headers) -> GatewayError | None:
        config = self._catalog.config
        access = self._catalog.access
        if access.is_closed:  # no page has one, unless its user gives it
            return None
        refusal = host_refusal(headers, config.allowed_hosts)
        # On a network, programs reach the gateway under names that it cannot know.
        if refusal and (is_from_browser(headers) or await access.is_on_loopback()):
            return refusal
        if _opens_console(scope, headers):
            return None
        return page_refusal(headers, config.cors)

    def _with_cors(self, origin: str) -> ASGIApp:
        cors = self._catalog.config.cors
        origins = []
        if cors.lists(origin):
            origins = [origin, *cors.origins]
        return CORSMiddleware(self._enter, origins, ["*"], ["*"], expose_headers=_READABLE_HEADERS)

    async def _enter(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        path = scope["path"].removeprefix(root)
        if _UNVERSIONED.match(path):
            scope["path"] = f"{root}/v1{path}"

        connection = HTTPConnection(scope)
        key, refusal = await self._catalog.access.admit(offered_keys(connection))

        reader = UNKNOWN_KEY if refusal else key
        response = await self._keyless_response(scope.get("method"), path, reader)
        if response:
            await response(scope, receive, send)
            return

        is_for_admins = path.startswith("/admin/")
        with self._begin(connection, key) as request:
            if refusal:
                if is_for_admins:
                    request.note_route("/admin/")
                await error_response(refusal, connection)(scope, receive, send)
            elif self._pipeline.is_draining and not is_for_admins:
                await error_response(shutting_down(), connection)(scope, receive, send)
            else:
                if key.inherits:
                    await self._store.claim_inheritance(key)
                await self._router(scope, receive, send)

    async def _keyless_response(self, method: str | None, path: str, reader: Key) -> Response | None:
        """Answer a request that needs no key and is not logged: one for a file of the console, or a health check."""
        is_reading = method in ("GET", "HEAD")
        if is_reading and path.startswith("/ui"):
            return console_response(path)
        is_sagemakers_ping = method == "POST" and path == "/ping"
        if path not in HEALTH_PATHS or not (is_reading or is_sagemakers_ping):
            return None
        if path == "/health/ingress":
            report = self._health.of_ingress()
        else:
            report = await self._health.of_gateway(reader)
        return json_response(report, 200 if report["status"] == "ok" else 503)

    def _begin(self, connection: HTTPConnection, key: Key) -> OpenRequest:
        headers = connection.headers
        # Serve sets this header if the client has not, and puts it in the reply.
        request_id = (headers.get("x-request-id") or uuid.uuid4().hex)[:_MAX_ID_CHARACTERS]
        traceparent = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        request = self._pipeline.begin(request_id, key, user=self._user_in(headers), traceparent=traceparent)
        connection.scope[OPEN_REQUEST] = request
        return request

    def _user_in(self, headers: Headers) -> str:
        name = self._catalog.config.usage.user_header
        if not name:
            return ""
        sent = headers.get(name, "").encode("latin-1")  # Starlette has read the bytes as Latin-1
        return sent.decode(errors="replace").strip()


def _opens_console(scope: Scope, headers: Headers) -> bool:
    """Tell whether it follows a link to the console. Any page may have one, since the console cannot be framed."""
    if scope.get("method") != "GET" or "origin" in headers:
        return False
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return console_response(path) is not None
