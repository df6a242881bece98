"""A `CurrentStore` has the store that the live config names, and deletes what has expired in it."""

import asyncio
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from deployments.cluster.replica_status import ReplicaStatus
from deployments.cluster.store_node import has_local_store, split_store_error
from deployments.store import heirs
from deployments.store.quota import RoomForResponses
from deployments.store.store import Store
from deployments.util.log import logger
from deployments.util.tasks import supervise
from gateway.access.keys import Key
from gateway.config.live import StoreConfig
from gateway.config.models import INGRESS
from gateway.errors import GatewayError, unsupported

_FIRST_UPKEEP_PAUSE_S = 2  # short, since other replicas may be starting too
_UPKEEP_PERIOD_S = 60
_CONTROLLER_WAIT_S = 2
# A disk is nearly full if it has less than this part free, unless that is still ample.
_LOW_PART = 0.1
_AMPLE_BYTES = 20 << 30


class CurrentStore:
    """The parts of the ingress ask it for the store each time, since a new config may replace the store or drop it."""

    def __init__(self, replicas: ReplicaStatus) -> None:
        self._replicas = replicas
        self._store: Store | None = None
        self._upkeep: asyncio.Task[None] | None = None
        self._heirs: set[str] = set()  # the keys whose claim the store has heard
        self._disk_warning: str | None = None
        self._move_warning: str | None = None
        self.room_for_responses = RoomForResponses()

    def configure(self, config: StoreConfig | None) -> None:
        if self._has(config):
            return
        self.stop()
        self._heirs = set()
        self._disk_warning = None
        self._move_warning = None
        self.room_for_responses = RoomForResponses()
        self._store = None
        if config:
            self._store = Store(config)
            self._upkeep = supervise(self._keep_up(self._store), "the upkeep of the store")

    def stop(self) -> None:
        if self._upkeep:
            self._upkeep.cancel()
        if self._store:
            self._store.close_idle_connections()

    def get(self) -> Store | None:
        return self._store

    def needed(self, param: str) -> Store:
        """Return the store, or refuse the request's field `param` if there is none."""
        if self._store is None:
            raise unsupported(param, "It needs the store, and this gateway's config has `store: null`.")
        return self._store

    def for_route(self, subject: str) -> Store:
        return needed_for_route(self._store, subject)

    @property
    def is_disk_nearly_full(self) -> bool:
        return self._disk_warning is not None

    @property
    def state(self) -> str:
        if self._store is None:
            return "off"
        return self._store.state

    @property
    def warning(self) -> str | None:
        """Return what an operator should know of the store. It may name the database's host."""
        if self._store and self._store.why_down:
            return f"The store is down: {self._store.why_down.rstrip('.')}."
        return self._disk_warning or self._move_warning or self.room_for_responses.warning

    async def check_is_shared(self, user_config: object) -> None:
        """Refuse a config that would give each of several nodes a store of its own."""
        if has_local_store(user_config) and await self._is_on_several_nodes():
            raise split_store_error()

    def note_move_from(self, address: str) -> None:
        self._move_warning = (
            f"The ingress has moved here from the node {address}, and its store is a SQLite file, so what was stored "
            "has stayed there. Bring the file along, or set `store.url` to a PostgreSQL database."
        )
        logger.error(self._move_warning)

    async def claim_inheritance(self, key: Key) -> None:
        """Give a key from a flag what was stored under the name that it inherits."""
        store = self._store
        if key.name in self._heirs or store is None or store.has_just_failed:
            return
        with suppress(GatewayError):  # its next request tries again
            await store.write(partial(heirs.claim, key=key))
            self._heirs.add(key.name)

    def explained(self, not_found: GatewayError) -> GatewayError:
        """Add the likely cause to an error which says that a response was not found."""
        if self._store is None:
            cause = "This gateway's config has `store: null`."
        else:
            cause = (
                "It was never stored, has expired or was deleted. A background response is stored once it completes."
            )
        return GatewayError(f"{not_found.message} {cause}", not_found.status, not_found.code, not_found.param)

    async def _is_on_several_nodes(self) -> bool:
        try:
            replicas = await self._replicas.read(_CONTROLLER_WAIT_S)
        except GatewayError:
            return False
        # A lone ingress and its successor are on two nodes only for a moment.
        return replicas[INGRESS].nodes > 1 and replicas[INGRESS].target > 1

    def _has(self, config: StoreConfig | None) -> bool:
        if self._store is None or config is None:
            return self._store is None and config is None
        # A `ttl_s` that is set means more than the same value as a default.
        return config == self._store.config and config.has_own_ttl == self._store.config.has_own_ttl

    async def _keep_up(self, store: Store) -> None:
        pause_s = _FIRST_UPKEEP_PAUSE_S
        while True:
            with suppress(GatewayError):
                await store.delete_expired()
            if store.file:
                self._disk_warning = await asyncio.to_thread(_warning_for_disk, store.file)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _UPKEEP_PERIOD_S)


def needed_for_route(store: Store | None, subject: str) -> Store:
    """Return the store, or refuse the route. `subject` begins the message, as in "Usage is"."""
    if store is None:
        message = f"{subject} kept in the store, and this gateway's config has `store: null`."
        raise GatewayError(message, 400, "unsupported_route")
    return store


def _warning_for_disk(file: Path) -> str | None:
    try:
        disk = shutil.disk_usage(file.parent)
    except OSError:  # the store is down then, and says why
        return None
    if disk.free >= min(_LOW_PART * disk.total, _AMPLE_BYTES):
        return None
    return (
        f"The store's disk is nearly full: {disk.free / (1 << 30):.1f} GiB are free in {file.parent}. "
        "Make room, or lower `store.ttl_s` or `limits.stored_bytes`."
    )
