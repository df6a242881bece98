"""This module does the work of Anthropic's routes under `/v1/messages/batches`."""

import asyncio
import itertools
import os
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import IO

from sqlalchemy import Connection

from deployments.ingress.batches import files
from deployments.ingress.batches.batches import Batches
from deployments.ingress.batches.results import LINES
from deployments.store import objects
from deployments.store.objects import Object, ObjectPart
from deployments.store.store import Store
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.batches.format import BatchProgress
from gateway.batches.lines import LineReader
from gateway.conversation import Json
from gateway.errors import GatewayError, invalid
from gateway.protocols.anthropic import batches as anthropic
from gateway.protocols.common.pages import list_body

_LINES_AT_ONCE = 256


class MessageBatches(Batches):
    """Its methods take the gateway's `base_url` as the client knows it, for the link to a batch's results."""

    format = anthropic.BATCHES

    async def create(self, caller: Caller, body: IO[bytes], base_url: str) -> Json:
        """Make a batch. Its lines are checked at once, since Anthropic's batches cannot fail as a whole."""
        id = f"msgbatch_{uuid.uuid4().hex}"
        store = self._store
        progress = BatchProgress(anthropic.OPERATION, id, id, id, store.config.ttl_s, began_at=time.time())
        size = body.seek(0, os.SEEK_END)

        def begin(connection: Connection) -> None:
            self._check_room(connection, caller, size)
            expires_at = time.time() + files.UPLOAD_S
            objects.create(connection, Object(id, files.UNFINISHED, caller.key.id, expires_at, size=size))

        await store.write_once(begin, lambda connection, _: objects.delete(connection, id))
        try:
            progress.total = await self._copy_lines(store, progress, body, caller.config.limits.body_bytes)
        except GatewayError:
            await store.write(partial(objects.delete, id=id))
            raise

        held = self._new(id, caller.key, progress)
        status = await self._start(held, caller.key, partial(_show, held=held))
        return anthropic.batch_body(status, base_url)

    async def get(self, id: str, key: Key, base_url: str) -> Json:
        return anthropic.batch_body(await self._get(id, key), base_url)

    async def listed(self, query: Json, key: Key, base_url: str) -> Json:
        page = anthropic.ListFields.read(query)
        if page.before_id:
            found, has_more = await self._page(key, page.before_id, page.limit, ascends=True)
            found.reverse()  # a page always has the newest first
        else:
            found, has_more = await self._page(key, page.after_id, page.limit)
        return list_body([anthropic.batch_body(batch, base_url) for batch in found], has_more)

    async def cancel(self, id: str, key: Key, base_url: str) -> Json:
        return anthropic.batch_body(await self._cancel(id, key), base_url)

    async def results(self, id: str, key: Key) -> AsyncGenerator[bytes, None]:
        await self._check_ended(id, key)
        return files.content_of(self._store, self.format.kind, id, key)

    async def delete(self, id: str, key: Key) -> Json:
        await self._check_ended(id, key)
        await self._store.write(partial(objects.delete, id=id))
        return {"id": id, "message_batch_id": id, "type": "message_batch_deleted"}

    async def _check_ended(self, id: str, key: Key) -> None:
        batch = await self._get(id, key)
        if not batch.progress.ended_at:
            raise invalid("id", "the batch has not ended yet. Wait for it, or cancel it")

    async def _copy_lines(self, store: Store, progress: BatchProgress, body: IO[bytes], max_bytes: int) -> int:
        """Check the body's requests and store them as lines. Return how many there are."""
        reader = LineReader(self.format, progress, max_bytes)
        lines = anthropic.lines_in(body, max_bytes)
        while parts := await asyncio.to_thread(_next_lines, reader, lines, max_bytes):
            append = partial(objects.append, id=progress.input_id, series=LINES, new=parts)
            await store.write(append, for_worker=True)
        if not reader.count:
            raise invalid("requests", "it should be a list of at least one request")
        return reader.count


def _next_lines(reader: LineReader, lines: Iterator[bytes], max_bytes: int) -> list[ObjectPart]:
    """Check the next lines, which together have about `max_bytes` at most."""
    parts: list[ObjectPart] = []
    for line in itertools.islice(lines, _LINES_AT_ONCE):
        parts += itertools.starmap(ObjectPart, reader.push(line))
        if reader.problems:
            raise _refusal_for(reader.problems[0])
        if len(line) > max_bytes // _LINES_AT_ONCE:
            break
    return parts


def _refusal_for(problem: Json) -> GatewayError:
    index = problem["line"] - 1
    _, _, cause = problem["message"].partition(": ")
    return GatewayError(f"requests[{index}]: {cause}", 400, problem["code"], "requests")


def _show(connection: Connection, held: Object) -> None:
    """Turn the unfinished object that has the lines into the batch."""
    objects.update(
        connection, held.id, kind=held.kind, state=held.state, created_at=held.created_at, expires_at=held.expires_at
    )
