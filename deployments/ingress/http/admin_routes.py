"""These routes report on the gateway: its status, its traffic, its usage and its engines' metrics."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from deployments.ingress.http.transport import RouteWork, key_of, route
from deployments.ingress.status.admin import Admin
from gateway.conversation import Json
from gateway.errors import invalid, unsupported
from gateway.results import UsageReport
from gateway.usage.formats import as_csv, as_table

# Each format has its media type and its writer.
_FORMATS: dict[str, tuple[str, Callable[[UsageReport], str | bytes]]] = {
    "json": ("application/json", orjson.dumps),
    "csv": ("text/csv", as_csv),
    "table": ("text/plain", as_table),
}
_NO_FILTERS = ("model", "user", "day")  # `key` is not among them, since it may be the caller's API key


def admin_routes(admin: Admin) -> list[Route]:
    async def metrics(http: Request) -> Response:
        return Response(await admin.engine_metrics(key_of(http)), media_type="text/plain; version=0.0.4")

    async def own_usage(http: Request) -> Response:
        return await _usage(partial(admin.usage_of, key_of(http)), http)

    return [
        route("GET", "/metrics", metrics),
        for_admins(admin, "/admin/status", lambda _: admin.status()),
        for_admins(admin, "/admin/traffic", lambda _: admin.traffic()),
        for_admins(admin, "/admin/usage", partial(_usage, admin.usage)),
        route("GET", "/v1/usage", own_usage),
    ]


def for_admins(admin: Admin, path: str, work: RouteWork) -> Route:
    async def checked(http: Request) -> Any:
        await admin.check(key_of(http))
        return await work(http)

    return route("GET", path, checked)


async def _usage(make_report: Callable[[Json], Awaitable[UsageReport]], http: Request) -> Response:
    query = http.query_params
    media_type, write = _FORMATS[_format_asked_for(http)]
    for name in _NO_FILTERS:
        if name in query:
            raise unsupported(name, f"A report's only filter is `team`. Group it with by={name}.")
    report = await make_report({**query, "by": query.getlist("by") or None})
    body = await asyncio.to_thread(write, report)
    return Response(body, 200, {"cache-control": "no-store", "x-content-type-options": "nosniff"}, media_type)


def _format_asked_for(http: Request) -> str:
    name = http.query_params.get("format", "").strip().lower()
    if name in _FORMATS:
        return name
    if name:
        raise invalid("format", "it should be json, csv or table")
    if "text/csv" in http.headers.get("accept", ""):
        return "csv"
    return "json"
