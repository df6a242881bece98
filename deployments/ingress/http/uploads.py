"""A large body goes through a temporary file, within the limits on its size and its time."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from deployments.ingress.http.bodies import too_large, too_many_large_requests, too_slow
from deployments.ingress.http.connection import sender_held_back
from deployments.ingress.http.transport import request_of
from deployments.speech.recordings import Upload
from gateway.errors import invalid
from gateway.protocols.common.wire import to_json
from gateway.protocols.openai.audio import fields_in
from gateway.relay.multipart import is_form

_FORM_BYTES = 64 << 10  # besides the file
_WRITE_BYTES = 4 << 20
_MOST_FIELDS = 32
_UPLOAD_TIME_FACTOR = 10  # of `limits.body_s`
_LARGEST_AT_ONCE = 8  # of one key, in files of `limits.file_bytes`


class RecordingUploads:
    def __init__(self) -> None:
        self._held_by_key: Counter[str] = Counter()  # bytes on disk

    @asynccontextmanager
    async def received(self, http: Request) -> AsyncIterator[tuple[bytes, Upload]]:
        """Give a form's other fields as a JSON body, and its file, which lasts until the block ends."""
        with ExitStack() as held:
            form = await form_of(http, self._counted(http, held))
            for value in form.values():
                if isinstance(value, UploadFile):
                    held.enter_context(value.file)
            file = form.get("file")
            if not isinstance(file, UploadFile):
                raise invalid("file", "it is required, as a file of the form")
            fields = fields_in((name, value) for name, value in form.multi_items() if isinstance(value, str))
            upload = Upload(file.file, file.filename or "", file.content_type or "", held)
            await asyncio.to_thread(upload.put_on_disk)
            yield to_json(fields), upload

    async def _counted(self, http: Request, held: ExitStack) -> AsyncGenerator[bytes, None]:
        caller = request_of(http).caller
        own: Counter[str] = Counter()
        held.callback(self._held_by_key.subtract, own)
        async for piece in pieces_of(http):
            own[caller.key.id] += len(piece)
            self._held_by_key[caller.key.id] += len(piece)
            if self._held_by_key[caller.key.id] > _LARGEST_AT_ONCE * caller.config.limits.file_bytes:
                raise too_many_large_requests()
            yield piece


async def form_of(http: Request, pieces: AsyncGenerator[bytes, None]) -> FormData:
    if not is_form(http.headers.get("content-type", "")):
        raise invalid("file", "the body should be a multipart form")
    gathered = _gathered(http, pieces)
    try:
        parser = MultiPartParser(
            http.headers, gathered, max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FORM_BYTES
        )
        return await parser.parse()
    except (MultiPartException, ValueError):
        problem = f"the body should be a multipart form with one file, and fields of up to {_FORM_BYTES} bytes"
        raise invalid("file", problem) from None
    finally:
        await gathered.aclose()


async def _gathered(http: Request, pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Join pieces for the parser, and keep a client that is faster than the disk waiting while it writes them."""
    pending = bytearray()
    async for piece in pieces:
        pending += piece
        if len(pending) >= _WRITE_BYTES:
            with sender_held_back(http.scope):
                yield bytes(pending)
            pending.clear()
    yield bytes(pending)


async def pieces_of(http: Request) -> AsyncGenerator[bytes, None]:
    """Give an upload's bytes as they arrive, within the limits on its size and its time."""
    limits = request_of(http).caller.config.limits
    limit_s = _UPLOAD_TIME_FACTOR * limits.body_s
    deadline = asyncio.get_running_loop().time() + limit_s
    declared_size = int(http.headers.get("content-length", 0))
    size = 0
    stream = http.stream()
    while True:
        if max(size, declared_size) > limits.file_bytes + _FORM_BYTES:
            raise too_large(limits.file_bytes)
        try:
            async with asyncio.timeout_at(deadline):
                piece = await anext(stream, None)
        except TimeoutError:
            raise too_slow(limit_s) from None
        if piece is None:
            return
        size += len(piece)
        yield piece
