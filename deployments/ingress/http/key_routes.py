"""These routes let an admin manage the keys in the store."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from deployments.ingress.catalog.key_admin import KeyAdmin
from deployments.ingress.http.bodies import Bodies
from deployments.ingress.http.transport import json_response, key_of, query_of, route
from gateway.access.keys import ANYONE
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols.common.wire import parse_body

_LARGEST_BODY_BYTES = 256 << 10


def key_routes(keys: KeyAdmin, bodies: Bodies) -> list[Route]:
    async def fields_of(http: Request) -> Json:
        async with bodies.received(http) as body:
            if len(body) > _LARGEST_BODY_BYTES:
                raise GatewayError("The body is too large for a key's settings.", 413, "request_too_large")
            return parse_body(body or b"{}")

    async def create(http: Request) -> Json:
        return await keys.create(await fields_of(http), _author(http))

    async def rotate(http: Request) -> Json:
        return await keys.rotate(http.path_params["name"], await fields_of(http), _author(http))

    return [
        _for_admin_keys("GET", "/admin/keys", lambda http: keys.listed(query_of(http))),
        _for_admin_keys("POST", "/admin/keys", create),
        _for_admin_keys("POST", "/admin/keys/{name}/rotate", rotate),
        _for_admin_keys(
            "DELETE", "/admin/keys/{name}", lambda http: keys.revoke(http.path_params["name"], _author(http))
        ),
        _for_admin_keys("GET", "/admin/key_changes", lambda http: keys.changes(query_of(http))),
    ]


def _for_admin_keys(method: str, path: str, work: Callable[[Request], Awaitable[Json]]) -> Route:
    async def checked(http: Request) -> Response:
        key = key_of(http)
        if key is ANYONE:  # whoever came first could lock the operator out
            message = "A gateway that is open to all is not managed over HTTP. Run `raygate keys create NAME --admin`."
            raise GatewayError(message, 403, "permission_denied")
        key.check_admin()
        return json_response(await work(http), headers={"cache-control": "no-store"})

    return route(method, path, checked)


def _author(http: Request) -> str:
    return key_of(http).name
