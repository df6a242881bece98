"""These routes run a model or count its tokens. All come from the table of protocols."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from deployments.ingress.http.bodies import Bodies
from deployments.ingress.http.connection import QUICK_WRITE
from deployments.ingress.http.transport import OPEN_REQUEST, error_response, request_of, route
from deployments.ingress.http.uploads import RecordingUploads
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.reply import JsonReply, ModelReply
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.pipeline.route import RawRequest
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols import operation_named, operations
from gateway.protocols.common.protocol import Operation

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def model_routes(pipeline: Pipeline, bodies: Bodies) -> Iterator[Route]:
    async def count(operation: Operation, http: Request) -> JsonReply:
        async with bodies.received(http) as body:
            raw = RawRequest(operation, body, http.path_params, http.headers)
            return await pipeline.count_tokens(request_of(http), raw)

    uploads = RecordingUploads()
    for operation in operations():
        if operation.counting:
            for path in operation.counting.paths:
                yield route("POST", path, partial(count, operation), operation.reply)
        for path in operation.routes:
            yield Route(path, _ModelRoute(pipeline, bodies, uploads, operation, path), methods=["POST"])
    yield Route("/invocations", _ModelRoute(pipeline, bodies, uploads, None, "/invocations"), methods=["POST"])


class _ModelRoute:
    """This is one route that runs a model. If it has no operation, each request's body tells which it is."""

    def __init__(
        self, pipeline: Pipeline, bodies: Bodies, uploads: RecordingUploads, operation: Operation | None, path: str
    ) -> None:
        self._pipeline = pipeline
        self._bodies = bodies
        self._uploads = uploads
        self._operation = operation
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        request = request_of(http)
        request.note_route(self._path)
        operation = self._operation
        try:
            if operation and operation.read_dictation:
                async with self._uploads.received(http) as (body, upload):
                    reply = await self._pipeline.run(request, RawRequest(operation, body, upload=upload))
                    await _send_reply(reply, scope, receive, send)
                return
            async with self._bodies.received(http) as body:
                operation = operation or await self._pipeline.operation_of(body, request.caller.key)
                raw = RawRequest(operation, body, self._implied(operation, http), http.headers)
                reply = await self._pipeline.run(request, raw)
            await _send_reply(reply, scope, receive, send)
        except Exception as error:
            response = error_response(error, http, operation.reply if operation else None)
            await response(scope, receive, send)

    def _implied(self, operation: Operation, http: Request) -> Json:
        """Return the fields that the path and the query stand for."""
        implied = operation.routes.get(self._path, {}) | http.path_params
        for parameter, name in operation.query_fields.items():
            value = http.query_params.get(parameter)
            if value and name in implied:
                implied[name] = value
        return implied


async def _send_reply(reply: ModelReply, scope: Scope, receive: Receive, send: Send) -> None:
    if reply.plan.delivery.stream:
        await send_stream(reply, scope, send)
        return
    response = Response(await reply.whole())
    response.raw_headers += _headers(reply, scope[OPEN_REQUEST], "application/json")
    await response(scope, receive, send)


async def send_stream(reply: ModelReply, scope: Scope, send: Send) -> None:
    """Send a streamed reply. This raises only before the headers, so that an early failure gets its true status."""
    request: OpenRequest = scope[OPEN_REQUEST]
    has_begun = False
    last_bytes = b""
    try:
        async with aclosing(reply.pieces(write=scope.get(QUICK_WRITE))) as pieces:
            async for data in pieces:
                if not has_begun:
                    has_begun = True
                    await send(_start_of_stream(reply, request))
                await send({"type": "http.response.body", "body": data, "more_body": True})
    except GatewayError as error:
        if not has_begun:
            raise
        request.fail(error)
        if not reply.failure and "content-type" in dict(reply.headers):
            return  # sound has no place for an error, so the connection is broken off
        await asyncio.sleep(operation_named(reply.plan.operation).reply.failure_pause_s)
        last_bytes = reply.failure
    await send({"type": "http.response.body", "body": last_bytes})


def _start_of_stream(reply: ModelReply, request: OpenRequest) -> Message:
    content_type = "text/event-stream; charset=utf-8"
    if reply.plan.delivery.as_json_array:
        content_type = "application/json"
    headers = [*_STREAM_HEADERS, *_headers(reply, request, content_type)]
    return {"type": "http.response.start", "status": 200, "headers": headers}


def _headers(reply: ModelReply, request: OpenRequest, usual_content_type: str) -> list[tuple[bytes, bytes]]:
    headers = list(reply.headers)
    if "content-type" not in dict(headers):
        headers.append(("content-type", usual_content_type))
    # Anthropic's SDKs look for the id there. An upstream's own id is kept.
    if "request-id" not in dict(headers):
        headers.append(("request-id", request.caller.request_id))
    return [(name.encode(), value.encode("latin-1")) for name, value in headers]
