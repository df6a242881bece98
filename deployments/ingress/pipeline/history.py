"""A Responses request takes its earlier turns from the store, and its reply goes back there."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection

from deployments.ingress.catalog.registry import Model
from deployments.ingress.catalog.upstream import Upstream
from deployments.ingress.pipeline.route import RoutedRequest
from deployments.ingress.streams.buffer import BeforeEnd, Ending
from deployments.store import conversations, objects
from deployments.store.current import CurrentStore
from deployments.store.store import Store
from gateway.access.caller import Caller
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.protocols.responses.stored import Closing, Record, StoreFields, record_of

_UNFIT = GatewayError(
    "The upstream's response cannot be stored: its id is missing or was used before, or its output is malformed.",
    502,
    "upstream_malformed",
)


class WholeFields(NamedTuple):
    """These are a copy of a request's fields, with the stored items that they refer to."""

    fields: Json
    is_small: bool


class ResponseHistory:
    def __init__(self, store: CurrentStore) -> None:
        self._store = store

    async def whole_fields(self, routed: RoutedRequest, model: Model) -> WholeFields:
        sent = dict(routed.incoming.fields)
        if not is_stored_here(routed, model):
            return WholeFields(sent, routed.is_small)
        fields = await self.filled_in(routed.caller, sent, routed.continuation.known_responses)
        return WholeFields(fields, is_small=routed.is_small and fields is sent)

    async def filled_in(self, caller: Caller, sent: Json, known: Mapping[str, Record] | None = None) -> Json:
        """Return the fields, with what they take from stored responses or from a conversation in their input.

        The `known` responses need not be in the store. If nothing is taken, the result is `sent` itself.
        """
        fields = StoreFields.read(sent)
        if not fields.reads_store():
            return sent

        earlier_items = []
        if fields.conversation_id:
            read = partial(conversations.all_items, id=fields.conversation_id, key=caller.key)
            earlier_items = await self._store.needed("conversation").read(read)
        records = await self._records_for(caller, fields, known or {})

        try:
            items = await asyncio.to_thread(fields.whole_input, records, caller.config.limits.body_bytes, earlier_items)
        except GatewayError as error:
            if error.status == 404:
                raise self._store.explained(error) from None
            raise
        return sent | {"input": items}

    async def saving(self, routed: RoutedRequest, whole: Json) -> BeforeEnd | None:
        """Settle `store` in the filled-in fields, and return the step that stores the reply at its end."""
        fields = StoreFields.read(whole)
        store = self._store.get()
        is_demanded = bool(fields.store or fields.conversation_id)
        check_room = partial(self._store.room_for_responses.check, caller=routed.caller, is_demanded=is_demanded)
        if is_demanded:
            await self._store.needed("store").read(check_room)  # a store that is down or full shows before the headers
        is_wanted = fields.store is not False
        keeps_response = is_wanted and store is not None and not store.has_just_failed
        whole["store"] = keeps_response
        if store is None or not (is_wanted or fields.conversation_id):
            return None
        new_items = len(StoreFields.read(routed.incoming.fields).items)
        return partial(_save, store, keeps_response, check_room, Exchange(routed.caller, fields, new_items))

    async def _records_for(self, caller: Caller, fields: StoreFields, known: Mapping[str, Record]) -> dict[str, Record]:
        records = dict(known)
        response_ids = fields.needed_responses() - records.keys()
        item_ids = fields.referenced_items()
        # With no store, the items may still be among the known responses.
        may_have_items = self._store.get() is not None or not records
        if not response_ids and not (item_ids and may_have_items):
            return records
        param = "input"
        if fields.previous_response_id:
            param = "previous_response_id"
        store = self._store.needed(param)
        return records | await store.get(response_ids, item_ids, caller.config.limits.body_bytes, caller.key)


def is_stored_here(routed: RoutedRequest, model: Model) -> bool:
    """Tell whether the gateway has the history. With its store off, an upstream of that protocol may use its own."""
    if not routed.operation.is_stored:
        return False
    if routed.config.store is not None or routed.continuation.known_responses:
        return True
    return not (isinstance(model, Upstream) and model.endpoint.passes_through(routed.operation))


class Exchange(NamedTuple):
    """This is a request whose response will be kept."""

    caller: Caller
    fields: StoreFields  # filled in
    new_items: int  # how many of its items the client has sent

    def record(self, response: Json) -> Record:
        return record_of(response, self.fields.items, self.caller.key.owner)

    def add_to_conversation(self, record: Record, expires_at: float, connection: Connection) -> list[Json]:
        """Add the exchange to the request's conversation, if it has one. Return the items that were added."""
        id = self.fields.conversation_id
        key = self.caller.key
        # One that was deleted meanwhile does not cost the client its reply.
        if not id or not objects.find(connection, conversations.KIND, id, key):
            return []
        first_new = len(record.input) - self.new_items
        items = record.input[first_new:] + record.response["output"]
        return conversations.add(connection, id, key, items, expires_at, self.caller.config.limits.body_bytes)

    def take_back(self, connection: Connection, added: list[Json]) -> None:
        conversations.take_back(connection, self.fields.conversation_id or "", self.caller.key, added)


async def _save(
    store: Store, keeps_response: bool, check_room: Callable[[Connection], None], exchange: Exchange, data: bytes
) -> Ending:
    """Store the response in a reply's last bytes, and return what the client gets in their place."""
    try:
        closing = Closing(data)
    except ValueError:
        return Ending(data)

    fields = exchange.fields
    is_demanded = bool(fields.store or fields.conversation_id)
    error = _UNFIT
    try:
        record = exchange.record(closing.response)
        extend_conversation = partial(exchange.add_to_conversation, record, store.config.lasting_expiry())

        def before_record(connection: Connection) -> list[Json]:
            if not is_demanded:  # if it is, the room was checked before the model ran
                check_room(connection)
            return extend_conversation(connection)

        if keeps_response:
            if await store.put(record, before_record, exchange.take_back):
                return Ending(data)
        elif fields.conversation_id:
            await store.write_once(extend_conversation, exchange.take_back)
            is_demanded = bool(fields.store)
    except GatewayError as failure:
        error = failure
    except ValueError:
        pass

    if is_demanded:
        return Ending(closing.before, error, closing.failure(error))
    return Ending(closing.as_not_stored())
