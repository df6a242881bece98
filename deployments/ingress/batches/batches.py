"""OpenAI's and Anthropic's batches are made, listed and cancelled in the same way, which `Batches` holds."""

import time
from collections.abc import Callable
from functools import partial

from msgspec import convert, to_builtins
from sqlalchemy import Connection

from deployments.ingress.batches.lines import BatchTools
from deployments.ingress.batches.run import BatchRun
from deployments.store import objects
from deployments.store.current import CurrentStore
from deployments.store.leases import Lease
from deployments.store.objects import Object
from deployments.store.quota import check_room
from deployments.store.store import Store
from deployments.store.workers import Workers
from gateway.access.caller import Caller
from gateway.access.keys import Key
from gateway.batches.format import WINDOW_S, BatchFormat, BatchProgress, Status
from gateway.errors import GatewayError
from gateway.protocols.anthropic import batches as anthropic
from gateway.protocols.openai import batches as openai

_KINDS = (openai.BATCHES.kind, anthropic.BATCHES.kind)
_MAX_OPEN = 100  # of one key, of both kinds together


class Batches:
    format: BatchFormat

    def __init__(self, tools: BatchTools, store: CurrentStore, workers: Workers) -> None:
        self._tools = tools
        self._current_store = store
        self._workers = workers

    async def run(self, lease: Lease) -> None:
        """Run a batch that is new, or that another ingress has left."""
        await BatchRun(self._tools, self.format, lease).run()

    @property
    def _store(self) -> Store:
        return self._current_store.needed("batches")

    def _new(self, id: str, key: Key, progress: BatchProgress) -> Object:
        progress.models = self._tools.catalog.registry.names.patterns(key)
        expires_at = time.time() + WINDOW_S + self._store.config.ttl_s
        return Object(id, self.format.kind, key.id, expires_at, to_builtins(progress))

    def _check_room(self, connection: Connection, caller: Caller, more_bytes: int) -> None:
        check_room(connection, caller, more_bytes)
        if objects.count_open(connection, _KINDS, caller.key) >= _MAX_OPEN:
            message = f"A key may have up to {_MAX_OPEN} batches that have not ended."
            raise GatewayError(message, 429, "rate_limit_exceeded", retry_after_s=60)

    async def _start(self, new: Object, key: Key, create: Callable[[Connection], None]) -> Status:
        """Store a new batch with `create`, and run it."""
        await self._tools.catalog.access.note_subject(key, self._store)
        lease = await Lease.create(self._store, new, create, undo=partial(_take_back, new=new))
        status = _status(lease.held)
        self._workers.run(lease, self.run(lease))
        await lease.until_others_could_take_over()
        return status

    async def _get(self, id: str, key: Key) -> Status:
        found = await self._store.read(partial(objects.get, kind=self.format.kind, id=id, key=key))
        return _status(found)

    async def _page(self, key: Key, after: str | None, limit: int, ascends: bool = False) -> tuple[list[Status], bool]:
        def read(connection: Connection) -> tuple[list[Object], bool]:
            return objects.page(connection, self.format.kind, key, after, limit, ascends)

        found, has_more = await self._store.read(read)
        return [_status(batch) for batch in found], has_more

    async def _cancel(self, id: str, key: Key) -> Status:
        """Ask the batch's worker to stop. One that has ended stays as it is."""

        def cancel(connection: Connection) -> Object:
            found = objects.get(connection, self.format.kind, id, key, to_change=True)
            if found.is_open and not found.cancelled_at:
                found.cancelled_at = time.time()
                objects.update(connection, id, cancelled_at=found.cancelled_at)
            return found

        return _status(await self._store.write(cancel))


def _take_back(connection: Connection, new: Object) -> None:
    progress = convert(new.state, BatchProgress)
    for id in {new.id, progress.output_id, progress.error_id}:
        objects.delete(connection, id)


def _status(found: Object) -> Status:
    return Status(found.id, found.created_at, found.cancelled_at, convert(found.state, BatchProgress))
