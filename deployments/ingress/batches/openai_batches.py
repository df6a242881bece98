"""This module does the work of OpenAI's routes under `/v1/batches`."""

import asyncio
import uuid

from sqlalchemy import Connection

from deployments.ingress.batches import files
from deployments.ingress.batches.batches import Batches
from deployments.ingress.pipeline.request import OpenRequest
from deployments.store import objects
from deployments.store.objects import Object
from gateway.access.keys import Key
from gateway.batches.format import BatchProgress
from gateway.conversation import Json
from gateway.errors import invalid
from gateway.protocols import operations
from gateway.protocols.common.pages import list_body
from gateway.protocols.common.wire import parse_body
from gateway.protocols.openai import batches as openai

_LARGEST_PAGE = 100


class OpenAiBatches(Batches):
    format = openai.BATCHES

    async def create(self, request: OpenRequest, body: bytes) -> Json:
        caller = request.caller
        fields = openai.BatchFields.read(await asyncio.to_thread(parse_body, body))
        operation = _operation_at(fields.endpoint)
        keep_s = self._store.config.ttl_s
        if fields.output_expires_after:
            keep_s = fields.output_expires_after.seconds
        given = fields.model_dump(exclude={"output_expires_after"})
        progress = BatchProgress(
            operation, fields.input_file_id, files.new_file_id(), files.new_file_id(), keep_s, given
        )
        held = self._new(f"batch_{uuid.uuid4().hex}", caller.key, progress)

        def create(connection: Connection) -> None:
            source = objects.get(connection, files.KIND, fields.input_file_id, caller.key)
            if source.label != "batch":
                raise invalid("input_file_id", "the file's purpose should be 'batch'")
            self._check_room(connection, caller, source.size)
            held.size = source.size  # for the copy of its lines
            objects.create(connection, held)
            objects.create(connection, _result_file(held, progress.output_id, "output"))
            objects.create(connection, _result_file(held, progress.error_id, "error"))

        return openai.batch_body(await self._start(held, caller.key, create))

    async def get(self, id: str, key: Key) -> Json:
        return openai.batch_body(await self._get(id, key))

    async def listed(self, query: Json, key: Key) -> Json:
        page = openai.ListFields.read(query)
        found, has_more = await self._page(key, page.after, min(page.limit, _LARGEST_PAGE))
        return list_body([openai.batch_body(batch) for batch in found], has_more)

    async def cancel(self, id: str, key: Key) -> Json:
        return openai.batch_body(await self._cancel(id, key))


def _operation_at(endpoint: str) -> str:
    """Return the name of the operation that a batch's `endpoint` stands for."""
    served = {}
    for operation in operations():
        for path in operation.routes:
            if path.startswith("/v1/") and "{" not in path and not operation.has_audio:
                served[path] = operation.name
    name = served.get(openai.versioned(endpoint))
    if name is None:
        raise invalid("endpoint", f"it should be one of {', '.join(served)}")
    return name


def _result_file(batch: Object, file_id: str, name: str) -> Object:
    state = {"filename": f"{batch.id}_{name}.jsonl"}
    return Object(file_id, files.UNFINISHED, batch.key, batch.expires_at, state, "batch_output")
