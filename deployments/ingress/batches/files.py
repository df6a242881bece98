"""This module does the work of `/v1/files`. A file is never in memory as a whole."""

import asyncio
import itertools
import os
import time
import uuid
from collections.abc import AsyncGenerator
from functools import partial
from typing import IO

from sqlalchemy import Connection

from deployments.store import objects
from deployments.store.current import CurrentStore
from deployments.store.objects import Object, ObjectPart
from deployments.store.quota import check_room
from deployments.store.store import Store
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.config.live import NEVER, StoreConfig
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols.common.pages import list_body
from gateway.protocols.openai.batches import FileFields, ListFields, file_body

KIND = objects.FILE
CONTENT = objects.CONTENT
UNFINISHED = "unfinished"  # the kind of an object that no client may see yet
_CHUNK_BYTES = 256 << 10
UPLOAD_S = 3600  # after this, an upload that broke off is deleted


def new_file_id() -> str:
    return f"file-{uuid.uuid4().hex}"


async def content_of(store: Store, kind: str, id: str, key: Key) -> AsyncGenerator[bytes, None]:
    """Give the bytes of a file or of a batch's results, and raise if it is deleted meanwhile."""

    def read(connection: Connection, after: int | None) -> list[ObjectPart]:
        found = objects.get(connection, kind, id, key)
        return objects.read(connection, found.id, CONTENT, after)

    after = None
    while parts := await store.read(partial(read, after=after), for_worker=True):
        after = parts[-1].position
        yield b"".join(part.data for part in parts)


class Files:
    def __init__(self, store: CurrentStore) -> None:
        self._current_store = store

    @property
    def _store(self) -> Store:
        return self._current_store.needed("files")

    def check_is_on(self) -> None:
        """Refuse an upload before its bytes arrive, if there is no store for it."""
        self._current_store.needed("files")

    async def create(self, caller: Caller, given: Json, content: IO[bytes]) -> Json:
        fields = FileFields.read(given)
        store = self._store
        size = content.seek(0, os.SEEK_END)
        limit = caller.config.limits.file_bytes
        if size > limit:
            raise GatewayError(f"The file is over the limit of {limit} bytes.", 413, "request_too_large", "file")
        state = {"filename": fields.filename}
        new = Object(new_file_id(), UNFINISHED, caller.key.id, time.time() + UPLOAD_S, state, fields.purpose, size)

        def begin(connection: Connection) -> None:
            check_room(connection, caller, size)
            objects.create(connection, new)

        def undo(connection: Connection, _: None) -> None:
            objects.delete(connection, new.id)

        await store.write_once(begin, undo)
        content.seek(0)
        for position in itertools.count():
            data = await asyncio.to_thread(content.read, _CHUNK_BYTES)
            if not data:
                break
            append = partial(objects.append, id=new.id, series=CONTENT, new=[ObjectPart(position, data)])
            await store.write(append, for_worker=True)

        new.expires_at = _expiry(fields, new.created_at, store.config)
        await store.write_once(partial(objects.update, id=new.id, kind=KIND, expires_at=new.expires_at), undo)
        return _body(new)

    async def get(self, id: str, key: Key) -> Json:
        found = await self._store.read(partial(objects.get, kind=KIND, id=id, key=key))
        return _body(found)

    async def listed(self, query: Json, key: Key) -> Json:
        page = ListFields.read(query)

        def read(connection: Connection) -> tuple[list[Object], bool]:
            return objects.page(connection, KIND, key, page.after, page.limit, page.order == "asc", page.purpose)

        found, has_more = await self._store.read(read)
        return list_body([_body(file) for file in found], has_more)

    def content(self, id: str, key: Key) -> AsyncGenerator[bytes, None]:
        return content_of(self._store, KIND, id, key)

    async def delete(self, id: str, key: Key) -> Json:
        def delete(connection: Connection) -> None:
            found = objects.get(connection, KIND, id, key)
            objects.delete(connection, found.id)

        await self._store.write(delete)
        return {"id": id, "object": "file", "deleted": True}


def _expiry(fields: FileFields, created_at: float, config: StoreConfig) -> float:
    if fields.expires_after:
        return created_at + fields.expires_after.seconds
    if fields.purpose == "batch" or config.has_own_ttl:
        return created_at + config.ttl_s
    return NEVER


def _body(found: Object) -> Json:
    expires_at = None if found.expires_at == NEVER else found.expires_at
    return file_body(found.id, found.label, found.state["filename"], found.size, found.created_at, expires_at)
