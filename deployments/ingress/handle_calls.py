"""Calls that reach the ingress through a handle. They carry dicts, and need no API key.

A stream gives lists of chunks: all that are ready, since each Ray message is costly.
"""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from io import BytesIO
from typing import Any

from deployments.cluster.ray_internals import current_request_id
from deployments.ingress.pipeline.read import RawRequest
from deployments.ingress.request import RequestState
from deployments.ingress.service import Service
from deployments.ingress.work.events import events_of
from gateway.access.keys import PYTHON
from gateway.conversation import Json
from gateway.errors import invalid, shutting_down
from gateway.protocols import operation_named, operations
from gateway.protocols.common.dropped import as_member
from gateway.protocols.common.wire import to_json
from gateway.sse.framing import Framer
from gateway.sse.payloads import load

Fields = Mapping[str, Any]


class HandleCalls:
    def __init__(self, service: Service) -> None:
        self.service = service

    async def whole(self, operation: str, fields: Fields) -> Json:
        with self._begin(operation) as request:
            reply = await self.service.run_model(request, RawRequest(operation_named(operation), to_json(fields)))
            if reply.plan.delivery.stream:
                raise invalid("stream", "for a stream, call the method that ends in _stream")
            result: Json = load(await reply.whole())
        return result | as_member(reply.headers)

    async def chunks(self, operation: str, fields: Fields) -> AsyncGenerator[list[Json], None]:
        with self._begin(operation) as request:
            streamed = operation_named(operation)
            reply = await self.service.run_model(request, RawRequest(streamed, to_json(fields), streamed.stream_fields))
            framer = Framer(max_bytes=sys.maxsize)
            told: Json = {}
            async with aclosing(reply.pieces(heartbeats=False)) as pieces:
                async for data in pieces:
                    events = filter(None, (frame.data for frame in framer.push(data)))
                    if chunks := [load(each) for each in events if each.strip() != b"[DONE]"]:
                        if (news := as_member(reply.headers)) != told:  # a fallback may leave out other things
                            told = news
                            chunks[0] |= news
                        yield chunks

    async def count_tokens(self, protocol: str, fields: Fields) -> Json:
        counted = [each.name for each in operations() if each.counting]
        if protocol not in counted:
            raise invalid("protocol", f"it should be one of {', '.join(counted)}")
        with self._begin("count_tokens") as request:
            count = await self.service.count_tokens(request, RawRequest(operation_named(protocol), to_json(fields)))
        return count | as_member(request.reply_headers)

    async def with_body(
        self, route: str, work: Callable[[RequestState, bytes], Awaitable[Json]], fields: Fields
    ) -> Json:
        with self._begin(route) as request:
            result = await work(request, to_json(fields))
        return result | as_member(request.reply_headers)

    async def response_events(self, fields: Fields) -> AsyncGenerator[list[Json], None]:
        reply = await self.service.background.stream(fields["id"], PYTHON, fields.get("starting_after"))
        async with aclosing(events_of(reply)) as events:
            async for event in events:
                yield [event]

    async def create_file(self, content: bytes, fields: Fields) -> Json:
        with self._begin("create_file") as request:
            return await self.service.files.create(request, dict(fields), BytesIO(content))

    async def file_content(self, id: str) -> bytes:
        return b"".join([data async for data in self.service.files.content(id, PYTHON)])

    async def create_message_batch(self, fields: Fields) -> Json:
        with self._begin("create_message_batch") as request:
            return await self.service.message_batches.create(request, BytesIO(to_json(fields)), "")

    async def message_batch_results(self, fields: Fields) -> AsyncGenerator[list[Json], None]:
        async for data in await self.service.message_batches.results(fields["id"], PYTHON):
            yield [*map(load, data.splitlines())]

    def _begin(self, route: str) -> RequestState:
        if self.service.is_draining:
            raise shutting_down()
        request = self.service.begin_request(current_request_id(), PYTHON)
        request.route = route
        return request
