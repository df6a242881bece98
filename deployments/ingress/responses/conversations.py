"""This module does the work of the routes under `/v1/conversations`."""

import uuid
from functools import partial

from sqlalchemy import Connection

from deployments.ingress.pipeline.history import ResponseHistory
from deployments.ingress.pipeline.request import OpenRequest
from deployments.store import conversations, objects
from deployments.store.conversations import ITEMS, KIND
from deployments.store.current import CurrentStore
from deployments.store.objects import Object
from deployments.store.quota import check_room
from deployments.store.store import Store
from deployments.util.threads import INLINE_BODY_BYTES, compute
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.conversation import Json
from gateway.errors import invalid
from gateway.protocols.common.json_slices import load_in_slices
from gateway.protocols.common.pages import list_body
from gateway.protocols.common.wire import WireModel, parse_body
from gateway.protocols.responses.conversations import ConversationFields, conversation_body
from gateway.protocols.responses.items import Items, read_items
from gateway.protocols.responses.stored import Page
from gateway.protocols.responses.updates import Toolbox


class _Readable(WireModel):
    is_whole_request = True

    items: Items


class Conversations:
    def __init__(self, history: ResponseHistory, store: CurrentStore) -> None:
        self._history = history
        self._current_store = store

    @property
    def _store(self) -> Store:
        return self._current_store.needed("conversation")

    async def create(self, request: OpenRequest, body: bytes) -> Json:
        caller = request.caller
        fields = await self._read(caller, body or b"{}")
        state = {"metadata": fields.metadata, "next": 0, "count": 0}
        new = Object(f"conv_{uuid.uuid4().hex}", KIND, caller.key.id, self._store.config.lasting_expiry(), state)

        def create(connection: Connection) -> None:
            objects.create(connection, new)
            self._add(connection, caller, new.id, fields.items)

        await self._store.write_once(create, lambda connection, _: objects.delete(connection, new.id))
        return _body(new)

    async def get(self, id: str, key: Key) -> Json:
        found = await self._store.read(partial(objects.get, kind=KIND, id=id, key=key))
        return _body(found)

    async def update(self, id: str, request: OpenRequest, body: bytes) -> Json:
        fields = await self._read(request.caller, body)

        def update(connection: Connection) -> Object:
            found = objects.get(connection, KIND, id, request.caller.key, to_change=True)
            found.state["metadata"] = fields.metadata
            objects.update(connection, id, state=found.state)
            return found

        return _body(await self._store.write(update))

    async def delete(self, id: str, key: Key) -> Json:
        def delete(connection: Connection) -> None:
            found = objects.get(connection, KIND, id, key)
            objects.delete(connection, found.id)

        await self._store.write(delete)
        return {"id": id, "object": "conversation.deleted", "deleted": True}

    async def add_items(self, id: str, request: OpenRequest, body: bytes) -> Json:
        fields = await self._read(request.caller, body)
        if not fields.items:
            raise invalid("items", "it needs at least one item")
        caller = request.caller
        added = await self._store.write_once(
            partial(self._add, caller=caller, id=id, items=fields.items),
            lambda connection, added: conversations.take_back(connection, id, caller.key, added),
        )
        return list_body(added, has_more=False)

    async def items(self, id: str, query: Json, key: Key) -> Json:
        page = Page.read(query)

        def read(connection: Connection) -> Json:
            found = objects.get(connection, KIND, id, key)
            after = None
            if page.after:
                after = conversations.position_after(connection, found, page.after)
            # One more than the page holds tells whether there are more.
            parts = objects.read(connection, id, ITEMS, after, page.order == "asc", page.limit + 1, found.size + 1)
            items = [load_in_slices(part.data) for part in parts[: page.limit]]
            return list_body(items, has_more=len(parts) > page.limit)

        return await self._store.read(read)

    async def item(self, id: str, item_id: str, key: Key) -> Json:
        def read(connection: Connection) -> Json:
            found = objects.get(connection, KIND, id, key)
            part = conversations.part_named(connection, found, item_id)
            item: Json = load_in_slices(part.data)
            return item

        return await self._store.read(read)

    async def delete_item(self, id: str, item_id: str, key: Key) -> Json:
        found = await self._store.write(lambda connection: conversations.remove(connection, id, key, item_id))
        return _body(found)

    async def _read(self, caller: Caller, body: bytes) -> ConversationFields:
        fields = await compute(len(body) <= INLINE_BODY_BYTES, lambda: ConversationFields.read(parse_body(body)))
        filled_in = await self._history.filled_in(caller, {"input": fields.items})
        fields.items = filled_in["input"]
        await compute(not fields.items, partial(_check_readable, fields.items))
        return fields

    def _add(self, connection: Connection, caller: Caller, id: str, items: list[Json]) -> list[Json]:
        expires_at = self._store.config.lasting_expiry()
        added = conversations.add(connection, id, caller.key, items, expires_at, caller.config.limits.body_bytes)
        check_room(connection, caller, 0)
        return added


def _check_readable(items: list[Json]) -> None:
    """Refuse an item that no request could read, since it would end the conversation for good."""
    read_items(_Readable.read({"items": items}).items, Toolbox([]))


def _body(found: Object) -> Json:
    return conversation_body(found.id, found.created_at, found.state["metadata"])
