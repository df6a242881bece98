"""Some parts of the gateway handle a response as events: they store them, add to them, or send them as frames."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson

from deployments.ingress.pipeline.reply import Headers, ModelReply
from deployments.ingress.streams.buffer import BeforeEnd, Write
from gateway.conversation import Delivery, Json, ReplyPlan
from gateway.errors import GatewayError
from gateway.protocols.responses.protocol import CREATE_RESPONSE
from gateway.protocols.responses.stream import failure_events
from gateway.sse.payloads import dump, load, object_at, objects_at, text_at

OPENINGS = ("response.created", "response.queued", "response.in_progress")
ENDINGS = ("response.completed", "response.incomplete")
Events = AsyncGenerator[Json | None, None]  # None is a silence that needs a heartbeat

DEFAULT_HEARTBEAT_S = 10  # for these events, where the config has turned heartbeats off

_HEARTBEAT = b": ping\n\n"


class EventReply:
    """This is a `ModelReply` whose events the ingress makes itself, or reads from the store."""

    def __init__(
        self, events: Events, streams: bool, before_end: BeforeEnd | None = None, headers: Headers | None = None
    ) -> None:
        self.plan = ReplyPlan(CREATE_RESPONSE.name, "", 0, "", [0], delivery=Delivery(streams))
        self.headers = headers or []
        self.events = events
        self.failure = b""
        self._before_end = before_end

    async def whole(self) -> bytes:
        response: Json = {}
        async with aclosing(self.events):
            async for event in self.events:
                response = object_at(event, "response") or response
        return await self._saved(dump(response))

    async def pieces(self, heartbeats: bool = True, write: Write | None = None) -> AsyncGenerator[bytes, None]:
        response: Json = {}
        next_number = 0
        try:
            async with aclosing(self.events):
                async for event in self.events:
                    if event is None:
                        yield _HEARTBEAT if heartbeats else b""
                        continue
                    response = object_at(event, "response") or response
                    next_number = event["sequence_number"] + 1
                    data = _as_sse(event)
                    if event["type"] in ENDINGS:
                        data = await self._saved(data)
                    yield data
        except GatewayError as error:
            self.failure = self.failure or failure_events(error, response, next_number)
            raise

    async def _saved(self, data: bytes) -> bytes:
        if self._before_end is None:
            return data
        ending = await self._before_end(data)
        self.failure = ending.failure
        if ending.error:
            raise ending.error
        return ending.output


def _as_sse(event: Json) -> bytes:
    # An upstream chose the type, so it is escaped as in JSON, and can then break no line.
    name = orjson.dumps(event["type"])[1:-1]
    return b"event: %b\ndata: %b\n\n" % (name, dump(event))


async def events_in_lines(reply: ModelReply, heartbeats: bool = False) -> AsyncGenerator[Json, None]:
    """Give the events of a reply that is `read_here`. If it fails, this raises in place of the failure's events."""
    unfinished_line = b""
    async with aclosing(reply.pieces(heartbeats)) as pieces:
        async for data in pieces:
            *lines, unfinished_line = (unfinished_line + data).split(b"\n")
            for event in _events_in(lines):
                yield event


def output_before_failure(reply: ModelReply) -> list[Json]:
    """Return the items that a reply had when `events_in_lines` raised."""
    for event in _events_in(reply.failure.split(b"\n")):
        if event["type"] == "response.failed":
            return objects_at(object_at(event, "response"), "output")
    return []


def _events_in(lines: list[bytes]) -> list[Json]:
    # Any other line is a heartbeat that the ingress has put in, while the stream adapter was silent.
    values = [load(line) for line in lines if line.lstrip().startswith(b"{")]
    return [value for value in values if text_at(value, "type")]
