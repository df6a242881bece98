"""These are the routes of files and batches. Their large bodies go through a temporary file."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from deployments.ingress.batches.files import Files
from deployments.ingress.batches.message_batches import MessageBatches
from deployments.ingress.batches.openai_batches import OpenAiBatches
from deployments.ingress.http.bodies import Bodies, too_many_large_requests
from deployments.ingress.http.transport import id_of, key_of, query_of, request_of, route
from deployments.ingress.http.uploads import form_of, pieces_of
from gateway.conversation import Json
from gateway.errors import invalid
from gateway.protocols.anthropic.batches import PATH
from gateway.protocols.anthropic.files import as_file_metadata

_UPLOADS_AT_ONCE = 8  # of one key


class BatchRoutes:
    def __init__(self, files: Files, batches: OpenAiBatches, message_batches: MessageBatches, bodies: Bodies) -> None:
        self._files = files
        self._batches = batches
        self._message_batches = message_batches
        self._bodies = bodies
        self._uploads: Counter[str] = Counter()

    def routes(self) -> list[Route]:
        files = self._files
        batches = self._batches
        messages = self._message_batches
        one_message_batch = PATH + "/{id}"
        return [
            route("POST", "/v1/files", self._create_file),
            route("GET", "/v1/files", lambda http: files.listed(query_of(http), key_of(http))),
            route("GET", "/v1/files/{id}", lambda http: files.get(id_of(http), key_of(http))),
            route("DELETE", "/v1/files/{id}", lambda http: files.delete(id_of(http), key_of(http))),
            route("GET", "/v1/files/{id}/content", self._file_content),
            route("POST", "/v1/batches", self._bodies.passed_to(batches.create)),
            route("GET", "/v1/batches", lambda http: batches.listed(query_of(http), key_of(http))),
            route("GET", "/v1/batches/{id}", lambda http: batches.get(id_of(http), key_of(http))),
            route("POST", "/v1/batches/{id}/cancel", lambda http: batches.cancel(id_of(http), key_of(http))),
            route("POST", PATH, self._create_message_batch),
            route("GET", PATH, lambda http: messages.listed(query_of(http), key_of(http), _base_url(http))),
            route("GET", one_message_batch, lambda http: messages.get(id_of(http), key_of(http), _base_url(http))),
            route("DELETE", one_message_batch, lambda http: messages.delete(id_of(http), key_of(http))),
            route("POST", one_message_batch + "/cancel", self._cancel_message_batch),
            route("GET", one_message_batch + "/results", self._message_batch_results),
        ]

    async def _create_file(self, http: Request) -> Json:
        with self._uploading(http):
            form = await form_of(http, pieces_of(http))
            try:
                file = form.get("file")
                if not isinstance(file, UploadFile):
                    raise invalid("file", "it is required")
                fields: Json = {"purpose": form.get("purpose"), "filename": file.filename}
                if "expires_after[seconds]" in form:
                    fields["expires_after"] = {"seconds": form["expires_after[seconds]"]}
                caller = request_of(http).caller
                if "anthropic-version" not in http.headers:
                    return await self._files.create(caller, fields, file.file)
                fields["purpose"] = fields["purpose"] or "user_data"  # its API has no purposes
                return as_file_metadata(await self._files.create(caller, fields, file.file), file.content_type)
            finally:
                await form.close()

    async def _file_content(self, http: Request) -> Response:
        file = await self._files.get(id_of(http), key_of(http))
        content = self._files.content(id_of(http), key_of(http))
        headers = {"content-length": str(file["bytes"])}
        return StreamingResponse(content, headers=headers, media_type="application/octet-stream")

    async def _create_message_batch(self, http: Request) -> Json:
        with self._uploading(http), TemporaryFile() as body:
            async for piece in pieces_of(http):
                await asyncio.to_thread(body.write, piece)
            return await self._message_batches.create(request_of(http).caller, body, _base_url(http))

    async def _cancel_message_batch(self, http: Request) -> Json:
        return await self._message_batches.cancel(id_of(http), key_of(http), _base_url(http))

    async def _message_batch_results(self, http: Request) -> Response:
        results = await self._message_batches.results(id_of(http), key_of(http))
        return StreamingResponse(results, media_type="application/x-jsonl")

    @contextmanager
    def _uploading(self, http: Request) -> Iterator[None]:
        self._files.check_is_on()
        name = key_of(http).name
        if self._uploads[name] == _UPLOADS_AT_ONCE:
            raise too_many_large_requests()
        self._uploads[name] += 1
        try:
            yield
        finally:
            self._uploads[name] -= 1


def _base_url(http: Request) -> str:
    """Return the URL by which the client has reached the gateway, perhaps through a proxy that ends TLS."""
    scheme = _forwarded(http, "proto", http.url.scheme)
    host = _forwarded(http, "host", http.url.netloc)
    prefix = _forwarded(http, "prefix", http.scope.get("root_path", ""))
    return f"{scheme}://{host}{prefix.rstrip('/')}"


def _forwarded(http: Request, name: str, default: str) -> str:
    """Return the value of the proxy that is nearest to the client."""
    first, _, _ = http.headers.get(f"x-forwarded-{name}", default).partition(",")
    return first.strip()
