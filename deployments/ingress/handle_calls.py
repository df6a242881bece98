"""These are the calls that reach the ingress through a handle. They carry dicts, and may have an API key.

A stream gives lists of chunks: all that are ready, since each Ray message is costly.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import ExitStack, aclosing
from io import BytesIO
from tempfile import TemporaryFile
from typing import Any

from deployments.cluster.ray_internals import current_request_id
from deployments.ingress.pipeline.reply import Headers, JsonReply
from deployments.ingress.pipeline.request import OpenRequest
from deployments.ingress.pipeline.route import RawRequest
from deployments.ingress.service import Service
from deployments.speech.recordings import Upload
from gateway.access.keys import PYTHON, Key
from gateway.conversation import Json
from gateway.errors import GatewayError, invalid, shutting_down
from gateway.protocols import operation_named, operations
from gateway.protocols.common.dropped import DROPPED_HEADER, as_member
from gateway.protocols.common.wire import to_json
from gateway.results import UsageReport
from gateway.sse.framing import Frame, Framer
from gateway.sse.payloads import load

Fields = Mapping[str, Any]
JsonWork = Callable[[OpenRequest, bytes], Awaitable[Json | JsonReply]]

# These are arguments of an SDK's or LiteLLM's call. Some may hold the caller's key, so none reaches an upstream.
_SDK_OPTIONS = ("api_key", "api_base", "base_url", "headers", "extra_headers", "extra_query", "timeout", "max_retries")


class HandleCalls:
    """These are the calls of one key. Those with no key may do everything, since whoever can reach Ray can anyway."""

    def __init__(self, service: Service, key: Key = PYTHON) -> None:
        self.service = service
        self.key = key
        self._pipeline = service.pipeline

    async def with_secret(self, secret: str) -> "HandleCalls":
        """Return the calls of the key that has this secret, or raise what an HTTP request with it would get."""
        key, refusal = await self.service.catalog.access.admit([secret.strip()])
        if refusal:
            raise refusal
        if key.inherits:
            await self.service.store.claim_inheritance(key)
        return HandleCalls(self.service, key)

    async def usage(self, query: Fields) -> UsageReport:
        if self.key is PYTHON or self.key.admin:
            return await self.service.admin.usage(query)
        return await self.service.admin.usage_of(self.key, query)

    async def whole(self, operation: str, fields: Fields) -> Json:
        with self._begin(operation) as request:
            reply = await self._pipeline.run(request, RawRequest(operation_named(operation), _body_of(fields)))
            if reply.plan.delivery.stream:
                raise invalid("stream", "for a stream, call the method that ends in _stream")
            result: Json = load(await reply.whole())
        return result | _headers_member(reply.headers, fields)

    async def chunks(self, operation: str, fields: Fields) -> AsyncGenerator[list[Json], None]:
        with self._begin(operation) as request:
            streamed = operation_named(operation)
            reply = await self._pipeline.run(request, RawRequest(streamed, _body_of(fields), streamed.stream_fields))
            framer = Framer(max_bytes=sys.maxsize)
            told: Json = {}
            async with aclosing(reply.pieces(heartbeats=False)) as pieces:
                async for data in pieces:
                    chunks = _chunks_in(framer.push(data))
                    if not chunks:
                        continue
                    member = _headers_member(reply.headers, fields)
                    if member != told:  # at first, and after a fallback that leaves out other things
                        told = member
                        chunks[0] |= member
                    yield chunks

    async def transcribe(self, fields: Fields) -> Json:
        if not isinstance(fields, Mapping) or not isinstance(fields.get("file"), bytes | bytearray):
            raise invalid("file", "it should be the recording's bytes")
        others = dict(fields)
        content = others.pop("file")
        name = str(others.pop("filename", ""))
        with self._begin("transcriptions") as request, ExitStack() as held:
            upload = Upload(held.enter_context(TemporaryFile()), name, "", held)
            await asyncio.to_thread(upload.file.write, content)
            upload.put_on_disk()
            raw = RawRequest(operation_named("transcriptions"), _body_of(others), upload=upload)
            reply = await self._pipeline.run(request, raw)
            if reply.plan.delivery.stream:
                raise invalid("stream", "a transcript is streamed only over HTTP")
            body = await reply.whole()
        result: Json = {"text": body.decode(errors="replace")}
        if "json" in dict(reply.headers)["content-type"] and body.lstrip().startswith(b"{"):
            result = load(body)
        return result | _headers_member(reply.headers, fields)

    async def count_tokens(self, protocol: str, fields: Fields) -> Json:
        counted = [operation.name for operation in operations() if operation.counting]
        if protocol not in counted:
            raise invalid("protocol", f"it should be one of {', '.join(counted)}")
        with self._begin("count_tokens") as request:
            raw = RawRequest(operation_named(protocol), _body_of(fields))
            reply = await self._pipeline.count_tokens(request, raw)
        return reply.body | _headers_member(reply.headers, fields)

    async def with_body(self, route: str, work: JsonWork, fields: Fields) -> Json:
        """Call the work of an HTTP route, with the fields as its body."""
        with self._begin(route) as request:
            reply = await work(request, _body_of(fields))
        if not isinstance(reply, JsonReply):
            reply = JsonReply(reply, [])
        return reply.body | _headers_member(reply.headers, fields)

    async def response_events(self, fields: Fields) -> AsyncGenerator[list[Json], None]:
        reply = await self.service.responses.stream(fields["id"], self.key, fields.get("starting_after"))
        async with aclosing(reply.events) as events:
            async for event in events:
                if event:
                    yield [event]

    async def create_file(self, content: bytes, fields: Fields) -> Json:
        with self._begin("create_file") as request:
            return await self.service.files.create(request.caller, dict(fields), BytesIO(content))

    async def file_content(self, id: str) -> bytes:
        return b"".join([data async for data in self.service.files.content(id, self.key)])

    async def create_message_batch(self, fields: Fields) -> Json:
        with self._begin("create_message_batch") as request:
            return await self.service.message_batches.create(request.caller, BytesIO(_body_of(fields)), "")

    async def message_batch_results(self, fields: Fields) -> AsyncGenerator[list[Json], None]:
        async for data in await self.service.message_batches.results(fields["id"], self.key):
            yield [load(line) for line in data.splitlines()]

    def _begin(self, route: str) -> OpenRequest:
        if self._pipeline.is_draining:
            raise shutting_down()
        return self._pipeline.begin(current_request_id(), self.key, route)


def _body_of(fields: Fields) -> bytes:
    if not isinstance(fields, Mapping):
        raise GatewayError("The request should be a dict of its fields, such as `model`.", code="invalid_json")
    body = dict(fields)
    if isinstance(body.get("extra_body"), Mapping):  # the SDKs' way to send a field that they do not know
        body |= body.pop("extra_body")
    return to_json({name: value for name, value in body.items() if name not in _SDK_OPTIONS})


def _headers_member(headers: Headers, fields: Fields) -> Json:
    """Return the result's `headers` member, which also names the options that were left out of the body."""
    told = dict(headers)
    dropped = [name for name in _SDK_OPTIONS if fields.get(name)]
    if told.get(DROPPED_HEADER):
        dropped.insert(0, told[DROPPED_HEADER])
    if dropped:
        told[DROPPED_HEADER] = ", ".join(dropped)
    return as_member(told.items())


def _chunks_in(frames: list[Frame]) -> list[Json]:
    return [load(frame.data) for frame in frames if frame.data and frame.data.strip() != b"[DONE]"]
