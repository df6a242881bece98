"""This module reads and deletes the responses that have been stored."""

from deployments.store.current import CurrentStore
from deployments.store.records import DamagedRecord
from gateway.access.keys import Key
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols.responses.stored import Page, Record


class StoredResponses:
    def __init__(self, store: CurrentStore) -> None:
        self._store = store

    async def get(self, id: str, key: Key) -> Json:
        record = await self._record(id, key)
        return record.response

    async def input_items(self, id: str, query: Json, key: Key) -> Json:
        page = Page.read(query)
        return page.of(await self._record(id, key))

    async def delete(self, id: str, key: Key) -> None:
        try:
            await self._record(id, key)  # only for the check of its owner
        except DamagedRecord as damage:
            may_delete = damage.has_known_owner or key.may_read(None)
            if not may_delete:
                raise
        store = self._store.get()
        if store is None or not await store.delete(id):
            raise self._not_found(id)

    async def _record(self, id: str, key: Key) -> Record:
        store = self._store.get()
        if store:
            records = await store.get([id], key=key)
            if id in records:
                return records[id]
        raise self._not_found(id)

    def _not_found(self, id: str) -> GatewayError:
        error = GatewayError(f"Response with id '{id[:256]}' not found.", 404, "response_not_found")
        return self._store.explained(error)
