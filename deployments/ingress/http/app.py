"""CORS and the API key, which are checked before any route. So a new route needs a key without being listed."""

import re
import uuid

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.ingress.health import own_problems
from deployments.ingress.http.routes import HEALTH_PATHS, router
from deployments.ingress.http.transport import REQUEST_STATE, error_response, json_response, offered_keys
from deployments.ingress.service import Service
from gateway.access.keys import UNKNOWN_KEY, unauthorized
from gateway.conversation import Json
from gateway.errors import shutting_down

_MAX_ID_CHARACTERS = 128
_UNVERSIONED = re.compile(
    r"/(batches|chat|completions|conversations|embeddings|files|images|messages|models|responses)(/|$)"
)
_READABLE_HEADERS = ["x-request-id", "request-id", "retry-after"]


class HttpApp:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._router = router(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._router(scope, receive, send)
        elif any(name == b"origin" for name, _ in scope["headers"]):  # only then, since it runs for every token
            origins = self._service.config.cors.origins
            cors = CORSMiddleware(self._enter, origins, ["*"], ["*"], expose_headers=_READABLE_HEADERS)
            await cors(scope, receive, send)
        else:
            await self._enter(scope, receive, send)

    async def _enter(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        if _UNVERSIONED.match(path := scope["path"].removeprefix(root)):
            scope["path"] = f"{root}/v1{path}"
        connection = HTTPConnection(scope)
        headers, offered = connection.headers, offered_keys(connection)
        key = self._service.accounting.keyring.find(offered)
        if path in HEALTH_PATHS and scope.get("method") in ("GET", "HEAD", "POST" if path == "/ping" else "GET"):
            report = self._own_health() if path == "/health/ingress" else await self._service.health(key)
            await json_response(report, 200 if report["status"] == "ok" else 503)(scope, receive, send)
            return
        id = (headers.get("x-request-id") or uuid.uuid4().hex)[:_MAX_ID_CHARACTERS]  # Serve puts it in the reply
        traceparent = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        with self._service.begin_request(id, key, traceparent) as scope[REQUEST_STATE]:
            app: ASGIApp = self._router
            if key is UNKNOWN_KEY:
                app = error_response(unauthorized(bool(offered)), connection)
            elif self._service.is_draining and not path.startswith("/admin/"):
                app = error_response(shutting_down(), connection)
            await app(scope, receive, send)

    def _own_health(self) -> Json:
        problems = own_problems(self._service)
        return {"status": "unavailable" if problems else "ok", "problems": problems}
