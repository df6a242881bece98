"""This module serves Responses over WebSocket. Each frame from the client is a request, and each event is a frame."""

import asyncio
import time
import uuid
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial

from pydantic import Field
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from deployments.ingress.catalog.catalog import Catalog
from deployments.ingress.http.transport import (
    as_gateway_error,
    error_response,
    offered_keys,
    request_of,
    retry_headers,
)
from deployments.ingress.http.websocket_events import events_of, failed_event
from deployments.ingress.http.websocket_memory import BODIES_OF_KEY, ConnectionMemory
from deployments.ingress.pipeline.pipeline import Pipeline
from deployments.ingress.pipeline.reply import ModelReply
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.pipeline.route import Continuation, RawRequest, name_in
from deployments.ingress.responses.events import ENDINGS
from deployments.store.current import CurrentStore
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.browsers import page_refusal
from gateway.access.caller import Caller
from gateway.access.keys import Key, unauthorized
from gateway.conversation import Json
from gateway.errors import GatewayError, invalid, shutting_down, unavailable, unsupported
from gateway.events import Usage
from gateway.protocols.common.dropped import as_member
from gateway.protocols.common.json_slices import dump_in_slices
from gateway.protocols.common.wire import WireModel, parse_body
from gateway.protocols.responses.body import as_completed, response_to
from gateway.protocols.responses.protocol import CREATE_RESPONSE
from gateway.protocols.responses.stored import Record, StoreFields
from gateway.sse.payloads import dump, text_at

_MAX_OPEN_REQUESTS = 32  # of one connection
_CHECK_S = 1
_IDLE_S = 3600
_GOING_AWAY = 1001
_RESTART = 1012
_FRAMES_OWN = ("type", "stream_id", "generate", "stream_options")
_PREVIOUS_NOT_FOUND = "previous_response_not_found"

# A lane is a frame's `stream_id`. The requests of one lane run in order.
Lane = str | None


class _Frame(WireModel):
    type: str = ""
    stream_id: str | None = Field(None, max_length=256)


class _Create(WireModel):
    generate: bool = True
    background: bool = False


class ResponsesSocket:
    """This is the route. It holds what all of its connections share."""

    def __init__(self, pipeline: Pipeline, catalog: Catalog, store: CurrentStore) -> None:
        self.pipeline = pipeline
        self.catalog = catalog
        self.store = store
        self.waiting_bytes: Counter[str] = Counter()  # of open requests, by key
        self.history_bytes: Counter[str] = Counter()  # of remembered responses, by key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        socket = WebSocket(scope, receive, send)
        request_of(socket).note_route("/v1/responses (WebSocket)")
        # A browser applies no CORS to a WebSocket, so the gateway does, also where it has keys.
        refusal = page_refusal(socket.headers, self.catalog.config.cors)
        if refusal:
            await error_response(refusal, socket)(scope, receive, send)
            return
        await socket.accept()
        await _Connection(self, socket).serve()


class _Connection:
    def __init__(self, route: ResponsesSocket, socket: WebSocket) -> None:
        self._pipeline = route.pipeline
        self._catalog = route.catalog
        self._store = route.store
        self._waiting_bytes = route.waiting_bytes
        self._socket = socket
        self._opener = request_of(socket).caller
        self._memory = ConnectionMemory(self._opener.key.id, route.history_bytes)
        self._requests: set[asyncio.Task[None]] = set()
        self._last_in_lane: dict[Lane, asyncio.Task[None]] = {}

    # Frames from the client

    async def serve(self) -> None:
        receiving = asyncio.create_task(self._socket.receive())
        used_at = time.monotonic()
        try:
            while True:
                await asyncio.wait([receiving], timeout=_CHECK_S)
                if receiving.done():
                    message = receiving.result()
                    if message["type"] != "websocket.receive":
                        return
                    await self._take(_data_of(message))
                    receiving = asyncio.create_task(self._socket.receive())
                    used_at = time.monotonic()
                elif self._requests:
                    used_at = time.monotonic()
                elif self._pipeline.is_draining:
                    await self._socket.close(_RESTART)
                    return
                elif time.monotonic() - used_at > _IDLE_S:
                    await self._socket.close(_GOING_AWAY)
                    return
        finally:
            for task in (receiving, *self._requests):
                task.cancel()
            self._memory.forget_all()

    async def _take(self, data: bytes) -> None:
        limit = self._catalog.config.limits.body_bytes
        key_id = self._opener.key.id
        lane = None
        try:
            if len(data) > limit:
                raise GatewayError(f"The frame is over the limit of {limit} bytes.", 413, "request_too_large")
            fields = await compute(len(data) <= INLINE_BODY_BYTES, lambda: parse_body(data))
            frame = _Frame.read(fields)
            lane = frame.stream_id
            if frame.type != "response.create":
                raise invalid("type", "it should be 'response.create'")
            if len(self._requests) == _MAX_OPEN_REQUESTS or self._waiting_bytes[key_id] > BODIES_OF_KEY * limit:
                raise unavailable("This connection or its API key has too many open requests.", "overloaded")
        except GatewayError as error:
            await self._send_error(error, lane)
            return

        task = asyncio.create_task(self._serve_in_turn(fields, lane, self._last_in_lane.get(lane)))
        self._last_in_lane[lane] = task
        self._requests.add(task)
        self._waiting_bytes[key_id] += len(data)
        task.add_done_callback(partial(self._ended, lane, len(data)))

    def _ended(self, lane: Lane, size: int, task: asyncio.Task[None]) -> None:
        self._requests.remove(task)
        self._waiting_bytes[self._opener.key.id] -= size
        if self._last_in_lane.get(lane) is task:
            del self._last_in_lane[lane]

    # One request

    async def _serve_in_turn(self, frame: Json, lane: Lane, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await asyncio.wait([previous])
        # It may have been revoked since, or have expired.
        key, refusal = await self._catalog.access.admit(offered_keys(self._socket))
        opener = self._opener
        with self._pipeline.begin(uuid.uuid4().hex, key, "/v1/responses", opener.user, opener.traceparent) as request:
            try:
                self._check_may_ask(key, refusal)
                await self._respond(request, frame, lane)
            except Exception as cause:
                error = as_gateway_error(cause)
                request.fail(error)
                await self._send_error(error, lane)
            if not request.is_ok:  # the client must start over, with the whole history
                self._memory.forget_if_latest(lane, frame.get("previous_response_id"))

    def _check_may_ask(self, key: Key, refusal: GatewayError | None) -> None:
        if refusal:
            raise refusal
        # Under another id it is another key, and the connection remembers the first one's responses.
        if key.id != self._opener.key.id:
            raise unauthorized(True)
        if self._pipeline.is_draining:
            raise shutting_down()

    async def _respond(self, request: OpenRequest, frame: Json, lane: Lane) -> None:
        create = _Create.read(frame)
        if create.background:
            raise unsupported("background", "Use POST for a background response.")
        fields = {name: value for name, value in frame.items() if name not in _FRAMES_OWN}
        fields["stream"] = True
        known = self._known_responses(fields)
        items = await self._whole_input(request.caller, fields, known)
        if not create.generate:
            await self._only_remember(request.caller.key, fields, items, lane)
            return

        body = await asyncio.to_thread(dump_in_slices, fields)
        raw = RawRequest(CREATE_RESPONSE, body, continuation=Continuation(known_responses=known))
        reply = await self._pipeline.run(request, raw)
        await self._send_events(request, reply, items, lane)

    def _known_responses(self, fields: Json) -> dict[str, Record]:
        """Return the request's previous response by its id, if this connection remembers it."""
        previous_id = StoreFields.read(fields).previous_response_id
        if not previous_id:
            return {}
        record = self._memory.find(previous_id)
        if record:
            return {previous_id: record}
        if self._store.get() is None:
            message = f"Previous response with id '{previous_id}' not found."
            raise GatewayError(message, 400, _PREVIOUS_NOT_FOUND, "previous_response_id")
        return {}

    async def _whole_input(self, caller: Caller, fields: Json, known: dict[str, Record]) -> list[Json]:
        whole = await self._pipeline.history.filled_in(caller, fields, known)
        items = StoreFields.read(whole).items
        asked = StoreFields.read(fields)
        if asked.previous_response_id:
            _check_results_have_calls(asked.items, items)
        return items

    async def _only_remember(self, key: Key, fields: Json, items: list[Json], lane: Lane) -> None:
        """Answer `generate: false` with an empty response, from which the next request can go on."""
        if fields.get("conversation"):
            raise unsupported("generate", "To add to a conversation, POST to its items.")
        model = name_in(fields)
        self._catalog.registry.named(model, key)  # for the 404 of one that does not exist
        opening = response_to(fields | {"store": False}, uuid.uuid4().hex, model)
        response = as_completed(opening, [], Usage(0, 0, 0))
        await self._remember(lane, response, items)
        await self._send({"type": "response.created", "sequence_number": 0, "response": opening}, lane)
        await self._send({"type": "response.completed", "sequence_number": 1, "response": response}, lane)

    async def _remember(self, lane: Lane, response: Json, items: list[Json]) -> None:
        await self._memory.remember(lane, response, items, self._catalog.config.limits.body_bytes)

    # Frames to the client

    async def _send_events(self, request: OpenRequest, reply: ModelReply, items: list[Json], lane: Lane) -> None:
        has_begun = False
        try:
            async with aclosing(events_of(reply)) as events:
                async for event in events:
                    if event["type"] in ENDINGS:
                        await self._remember(lane, event["response"], items)
                    has_begun = True
                    if "response" in event:
                        event |= as_member(reply.headers)
                    await self._send(event, lane)
        except GatewayError as error:
            failed = failed_event(reply)
            if not has_begun or not failed:
                raise
            request.fail(error)
            # It takes the number of the `error` event, which goes ahead of it only in SSE.
            number = failed.get("sequence_number", 1) - 1
            await self._send(failed | {"sequence_number": number}, lane)

    async def _send_error(self, error: GatewayError, lane: Lane) -> None:
        body = CREATE_RESPONSE.reply.error_body(error)["error"] | {"code": error.code or "error"}
        event = {"type": "error", "status": error.status, "error": body}
        if error.code == _PREVIOUS_NOT_FOUND:
            event["status"] = 400  # on which Codex starts over
        if error.retry_after_s:
            event["headers"] = retry_headers(error)
        await self._send(event, lane)

    async def _send(self, event: Json, lane: Lane) -> None:
        if lane is not None:
            event = event | {"stream_id": lane}
        with suppress(WebSocketDisconnect, RuntimeError):  # the client has left, which `serve` hears of
            await self._socket.send_text(dump(event).decode())


def _data_of(message: Message) -> bytes:
    data: bytes = message.get("bytes") or (message.get("text") or "").encode()
    return data


def _check_results_have_calls(new_items: list[Json], all_items: list[Json]) -> None:
    call_ids = {text_at(item, "call_id") for item in all_items if text_at(item, "type").endswith("_call")}
    for index, item in enumerate(new_items):
        if text_at(item, "type") == "function_call_output" and text_at(item, "call_id") not in call_ids:
            raise invalid(f"input[{index}].call_id", "the previous response has no call with that id")
