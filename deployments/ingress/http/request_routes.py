"""These routes explain single requests, and export their captures."""

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from deployments.captures.reader import CaptureReader
from deployments.explain.requests import Requests
from deployments.ingress.http.admin_routes import for_admins
from deployments.ingress.http.transport import id_of, key_of, query_of, route
from deployments.ingress.status.admin import Admin
from gateway.access.keys import ANYONE, digest_of
from gateway.conversation import Json

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def request_routes(admin: Admin, requests: Requests, captures: CaptureReader) -> list[Route]:
    async def export(http: Request) -> Response:
        key = key_of(http)
        key_id: str | None = key.id
        if key is ANYONE or key.admin:  # callers with no key cannot be told apart, so none has captures of its own
            await admin.check(key)
            key_id = None
        lines = await captures.export(_filters(http), key_id)
        return StreamingResponse(lines, 200, _HEADERS, "application/jsonl")

    return [
        for_admins(admin, "/admin/requests", lambda http: requests.listed(_filters(http))),
        for_admins(admin, "/admin/requests/{id:path}", lambda http: requests.details(id_of(http), _filters(http))),
        for_admins(admin, "/admin/cache_misses", lambda http: requests.cache_misses(_filters(http))),
        route("GET", "/v1/captures", export),
    ]


def _filters(http: Request) -> Json:
    """Return the query's parameters. Its `key` is no filter if that is where the caller has put its API key."""
    query = query_of(http)
    if "key" in query and digest_of(query["key"].strip()) in key_of(http).sha256:
        del query["key"]
    return query
