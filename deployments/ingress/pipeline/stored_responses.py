"""Where Responses requests meet the store."""

import asyncio
from contextlib import suppress
from functools import partial

from deployments.cluster.replica_status import ReplicaStatus
from deployments.ingress.streams.buffer import BeforeEnd, Ending
from deployments.store.database import DamagedRecord
from deployments.store.store import Store
from deployments.util.log import logger
from deployments.util.tasks import spawn
from gateway.access.keys import Key
from gateway.config.live import StoreConfig
from gateway.config.models import INGRESS
from gateway.conversation import Json
from gateway.errors import GatewayError, unsupported
from gateway.protocols.responses.stored import Closing, Page, Record, StoreFields, record_of

_UPKEEP_PERIOD_S = 60
_SPLIT_STORE = (
    "The store is SQLite and ingress replicas run on several nodes, so each node has only its own responses. "
    "Set user_config.store.url to a PostgreSQL database."
)
_UNFIT = GatewayError(
    "The upstream's response cannot be stored: its id or its output is missing or malformed.", 502, "upstream_malformed"
)


class StoredResponses:
    def __init__(self, replicas: ReplicaStatus) -> None:
        self._replicas = replicas
        self._store: Store | None = None
        self._upkeep: asyncio.Task[None] | None = None

    def configure(self, config: StoreConfig | None) -> None:
        if config == (self._store and self._store.config):
            return
        self.stop()
        self._store = Store(config) if config else None
        if self._store:
            self._upkeep = spawn(self._keep_up(self._store), detached=True)

    def stop(self) -> None:
        if self._upkeep:
            self._upkeep.cancel()

    @property
    def state(self) -> str:
        return self._store.state if self._store else "off"

    async def filled_in(self, request: Json, key: Key, max_bytes: int) -> Json:
        """The request, with what it takes from stored responses in its input."""
        fields = StoreFields.read(request)
        if not fields.reads_store():
            return request
        store = self._needed("previous_response_id" if fields.previous_response_id else "input")
        found = await store.get(fields.needed_responses(), fields.referenced_items(), max_bytes)
        records = {id: record for id, record in found.items() if key.may_read(record.owner)}
        try:
            return request | {"input": await asyncio.to_thread(fields.whole_input, records, max_bytes)}
        except GatewayError as error:
            raise await self._explained(error) if error.status == 404 else error from None

    async def saving(self, request: Json, key: Key) -> BeforeEnd | None:
        """Settles the request's `store`. Returns what will store the reply, or make it say that it is not stored."""
        fields, store = StoreFields.read(request), self._store
        if fields.store:
            await self._needed("store").get(())  # a store that is down must show before the headers
        request["store"] = fields.store is not False and store is not None and not store.has_just_failed
        if store is None or fields.store is False:
            return None
        return partial(_save, store if request["store"] else None, fields, key.owner)

    async def response(self, id: str, key: Key) -> Json:
        return (await self._record(id, key)).response

    async def input_items(self, id: str, page: Json, key: Key) -> Json:
        return Page.read(page).of(await self._record(id, key))

    async def delete(self, id: str, key: Key) -> Json:
        with suppress(DamagedRecord):  # whose owner cannot be known
            await self._record(id, key)
        if not (self._store and await self._store.delete(id)):
            raise await self._explained(_not_found(id))
        return {"id": id, "object": "response", "deleted": True}

    async def _record(self, id: str, key: Key) -> Record:
        if self._store and (record := (await self._store.get([id])).get(id)) and key.may_read(record.owner):
            return record
        raise await self._explained(_not_found(id))

    def _needed(self, param: str) -> Store:
        if self._store is None:
            raise unsupported(param, "It needs stored responses, and this gateway's config has `store: null`.")
        return self._store

    async def _explained(self, error: GatewayError) -> GatewayError:
        cause = "It was never stored, has expired or was deleted."
        if self._store is None:
            cause = "This gateway's config has `store: null`."
        elif await self._is_split(self._store):
            cause = _SPLIT_STORE
        return GatewayError(f"{error.message} {cause}", error.status, error.code, error.param)

    async def _is_split(self, store: Store) -> bool:
        with suppress(GatewayError):
            return store.is_local and (await self._replicas.read())[INGRESS].nodes > 1
        return False

    async def _keep_up(self, store: Store) -> None:
        has_warned, pause = False, 1.0
        while True:
            with suppress(GatewayError):
                await store.delete_expired()
            if not has_warned and await self._is_split(store):
                logger.warning(_SPLIT_STORE)
                has_warned = True
            # Soon at first, when other replicas are starting too.
            await asyncio.sleep(pause := min(2 * pause, _UPKEEP_PERIOD_S))


def _not_found(id: str) -> GatewayError:
    return GatewayError(f"Response with id '{id[:256]}' not found.", 404, "response_not_found")


async def _save(store: Store | None, fields: StoreFields, owner: str | None, data: bytes) -> Ending:
    closing, error = None, _UNFIT
    try:
        closing = Closing(data)
        if store and await store.put(record_of(closing.response, fields.items, owner)):
            return Ending(data)
    except GatewayError as outage:
        error = outage
    except ValueError:
        pass
    if closing is None:
        return Ending(data)
    return Ending(closing.before, error, closing.failure(error)) if fields.store else Ending(closing.as_not_stored())
