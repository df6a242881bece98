"""The routes of files and batches. Their bodies go through a temporary file, since they are too large to hold."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from tempfile import TemporaryFile

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from deployments.ingress.http.transport import id_of, key_of, route, state_of, with_body
from deployments.ingress.service import Service
from gateway.conversation import Json
from gateway.errors import GatewayError, invalid, unavailable
from gateway.protocols.anthropic.batches import PATH
from gateway.relay.multipart import is_form

_UPLOADS_AT_ONCE = 8  # of one key
_FORM_BYTES = 64 << 10  # besides the file
_UPLOAD_TIME_FACTOR = 10  # of `limits.body_s`


def batch_routes(service: Service) -> list[Route]:
    files, batches, messages = service.files, service.batches, service.message_batches
    uploads: Counter[str] = Counter()

    @asynccontextmanager
    async def uploading(http: Request) -> AsyncIterator[None]:
        service.stored.needed("files")
        if uploads[name := key_of(http).name] == _UPLOADS_AT_ONCE:
            raise unavailable("This API key is sending too many large requests at once.", "overloaded")
        uploads[name] += 1
        try:
            yield
        finally:
            uploads[name] -= 1

    async def create_file(http: Request) -> Json:
        if not is_form(http.headers.get("content-type", "")):
            raise invalid("file", "the body should be a multipart form")
        async with uploading(http):
            try:
                form = await MultiPartParser(http.headers, _pieces(http), max_files=1, max_fields=8).parse()
            except (MultiPartException, ValueError):
                raise invalid("file", "the body should be a multipart form with one file") from None
            try:
                if not isinstance(file := form.get("file"), UploadFile):
                    raise invalid("file", "it is required")
                seconds = form.get("expires_after[seconds]")
                fields = {
                    "purpose": form.get("purpose"),
                    "filename": file.filename,
                    "expires_after": seconds and {"seconds": seconds},
                }
                return await files.create(state_of(http), fields, file.file)
            finally:
                await form.close()

    async def file_content(http: Request) -> Response:
        size = (await files.get(id_of(http), key_of(http)))["bytes"]
        content = files.content(id_of(http), key_of(http))
        return StreamingResponse(content, headers={"content-length": str(size)}, media_type="application/octet-stream")

    async def create_message_batch(http: Request) -> Json:
        async with uploading(http):
            with TemporaryFile() as body:
                async for piece in _pieces(http):
                    await asyncio.to_thread(body.write, piece)
                return await messages.create(state_of(http), body, _base_url(http))

    async def results(http: Request) -> Response:
        return StreamingResponse(await messages.results(id_of(http), key_of(http)), media_type="application/x-jsonl")

    return [
        route("POST", "/v1/files", create_file),
        route("GET", "/v1/files", lambda http: files.listed(dict(http.query_params), key_of(http))),
        route("GET", "/v1/files/{id}", lambda http: files.get(id_of(http), key_of(http))),
        route("DELETE", "/v1/files/{id}", lambda http: files.delete(id_of(http), key_of(http))),
        route("GET", "/v1/files/{id}/content", file_content),
        route("POST", "/v1/batches", lambda http: with_body(http, service, batches.create)),
        route("GET", "/v1/batches", lambda http: batches.listed(dict(http.query_params), key_of(http))),
        route("GET", "/v1/batches/{id}", lambda http: batches.get(id_of(http), key_of(http))),
        route("POST", "/v1/batches/{id}/cancel", lambda http: batches.cancel(id_of(http), key_of(http))),
        route("POST", PATH, create_message_batch),
        route("GET", PATH, lambda http: messages.listed(dict(http.query_params), key_of(http), _base_url(http))),
        route("GET", f"{PATH}/{{id}}", lambda http: messages.get(id_of(http), key_of(http), _base_url(http))),
        route("DELETE", f"{PATH}/{{id}}", lambda http: messages.delete(id_of(http), key_of(http))),
        route(
            "POST", f"{PATH}/{{id}}/cancel", lambda http: messages.cancel(id_of(http), key_of(http), _base_url(http))
        ),
        route("GET", f"{PATH}/{{id}}/results", results),
    ]


async def _pieces(http: Request) -> AsyncGenerator[bytes, None]:
    limits, size, stream = state_of(http).config.limits, 0, http.stream()
    deadline = asyncio.get_running_loop().time() + (limit_s := _UPLOAD_TIME_FACTOR * limits.body_s)
    while True:
        if max(size, int(http.headers.get("content-length", 0))) > limits.file_bytes + _FORM_BYTES:
            raise GatewayError(f"The body is over the limit of {limits.file_bytes} bytes.", 413, "request_too_large")
        try:
            async with asyncio.timeout_at(deadline):
                piece = await anext(stream, None)
        except TimeoutError:
            raise GatewayError(f"The body did not arrive within {limit_s:g} s.", 408, "slow_body") from None
        if piece is None:
            return
        size += len(piece)
        yield piece


def _base_url(http: Request) -> str:
    """As the client has reached the gateway, perhaps through a proxy that ends TLS."""
    scheme, host, prefix = (
        http.headers.get(f"x-forwarded-{name}", usual).partition(",")[0].strip()
        for name, usual in [
            ("proto", http.url.scheme),
            ("host", http.url.netloc),
            ("prefix", http.scope.get("root_path", "")),
        ]
    )
    return f"{scheme}://{host}{prefix.rstrip('/')}"
