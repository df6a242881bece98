"""The routes that report on the gateway: its status, its traffic and its usage."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from deployments.ingress.http.transport import key_of, route
from deployments.ingress.service import Service
from gateway.conversation import Json
from gateway.errors import invalid, unsupported
from gateway.results import UsageReport
from gateway.usage.formats import as_csv, as_table

_FORMATS: dict[str, tuple[str, Callable[[UsageReport], str | bytes]]] = {
    "json": ("application/json", orjson.dumps),
    "csv": ("text/csv", as_csv),
    "table": ("text/plain", as_table),
}


def admin_routes(service: Service) -> list[Route]:
    def for_admins(name: str, work: Callable[[Request], Awaitable[Any]]) -> Route:
        async def checked(http: Request) -> Any:
            await service.admin.check(key_of(http))
            return await work(http)

        return route("GET", f"/admin/{name}", checked)

    async def own_usage(http: Request) -> Response:
        key = key_of(http)
        return await _usage(http, lambda query: service.accounting.reports.report(query, [key], only=key))

    return [
        for_admins("status", lambda _: service.admin.status()),
        for_admins("traffic", lambda _: service.admin.traffic()),
        for_admins("usage", lambda http: _usage(http, service.admin.usage)),
        route("GET", "/v1/usage", own_usage),
    ]


async def _usage(http: Request, report: Callable[[Json], Awaitable[UsageReport]]) -> Response:
    query, accepted = http.query_params, "csv" if "text/csv" in http.headers.get("accept", "") else "json"
    if (name := query.get("format", "").strip().lower() or accepted) not in _FORMATS:
        raise invalid("format", "it should be json, csv or table")
    for filter in query.keys() & {"model", "user", "day"}:  # `key` may be the caller's API key
        raise unsupported(filter, f"A report has no filters. Group it with by={filter}.")
    kind, write = _FORMATS[name]
    body = await asyncio.to_thread(write, await report({**query, "by": query.getlist("by") or None}))
    return Response(body, 200, {"cache-control": "no-store", "x-content-type-options": "nosniff"}, kind)
