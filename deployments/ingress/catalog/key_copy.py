"""A `KeyCopy` keeps an ingress's copy of the store's keys current. No request asks the database for a key."""

import asyncio
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from platformdirs import user_data_path

from deployments.store import keys
from deployments.store.store import Store
from deployments.util.log import logger
from deployments.util.tasks import supervise
from gateway.access.stored_keys import KeyIndex, StoredKey
from gateway.errors import GatewayError

_PERIOD_S = 0.5
_FIRST_READ_S = 2
_LOST_KEYS = (
    "The store has lost its keys, and every caller still needs one. Restore it, or run `raygate keys create`. "
    "To admit everybody, delete %s and restart."
)


class KeyCopy:
    """While the store is down, or a new one has not answered yet, the copy stays as it was."""

    def __init__(self, on_change: Callable[[list[StoredKey]], None]) -> None:
        self.index = KeyIndex()
        self.is_read = False  # whether this process has ever learnt what its store has
        self.had_keys_before = False  # as an earlier process on this node has noted
        self.store: Store | None = None
        self._on_change = on_change
        self._copied_from: str | None = None
        self._has_tried = asyncio.Event()
        self._reading = asyncio.Lock()
        self._polling: asyncio.Task[None] | None = None

    def configure(self, store: Store | None) -> None:
        if store is None:
            self.index = KeyIndex()
            self.is_read = True
            self._copied_from = None
        if store is self.store:
            return
        self.stop()
        self.store = store
        if store is None:
            return
        if not self.is_read:
            self.had_keys_before = _is_noted(store)
            asyncio.get_running_loop().call_later(_FIRST_READ_S, self._has_tried.set)
        self._polling = supervise(self._poll(), "the reader of the store's keys")

    def stop(self) -> None:
        if self._polling:
            self._polling.cancel()

    async def first_try(self) -> None:
        """Wait until the first read has succeeded, has failed or is overdue."""
        if not self.is_read:
            await self._has_tried.wait()

    async def refresh(self) -> None:
        """Take what has changed in the store, or raise if it is down."""
        async with self._reading:
            store = self.store
            if store is None:
                return
            had_keys = self.index.has_had_keys
            is_same_store = self._copied_from == _address_of(store)
            if is_same_store and await self._catch_up(self.index, store):
                if self.index.has_had_keys and not had_keys:
                    await asyncio.to_thread(_note, store)
                return

            index = KeyIndex()
            # A database that is emptied or deleted must not open the gateway, also after a restart.
            index.has_had_keys = (is_same_store and had_keys) or await asyncio.to_thread(_is_noted, store)
            if await self._catch_up(index, store) and store is self.store:
                self.index = index
                self.is_read = True
                self._copied_from = _address_of(store)
                if index.has_had_keys:
                    await asyncio.to_thread(_note, store)
                if index.has_had_keys and not index.names:
                    logger.warning(_LOST_KEYS, _note_of(store))

    async def _catch_up(self, index: KeyIndex, store: Store) -> bool:
        """Bring the index up to date. Return False if the store no longer has what the index was made from."""
        while True:
            changed = await store.read(partial(keys.changed_since, newest=index.newest))
            if changed is None:
                return False
            index.take(changed)
            if changed:
                self._on_change(changed)
            if len(changed) < keys.ROWS_AT_ONCE:
                return True

    async def _poll(self) -> None:
        while True:
            try:
                await self.refresh()
            except GatewayError:
                self._note_if_never_made()
            self._has_tried.set()
            await asyncio.sleep(_PERIOD_S)

    def _note_if_never_made(self) -> None:
        """A SQLite file that cannot be created, as on a read-only disk, has no keys."""
        file = self.store and self.store.file
        if file and not self.had_keys_before and not os.path.exists(file):
            self.is_read = True


def _address_of(store: Store) -> str:
    return str(store.file or store.config.url)


def _note_of(store: Store) -> Path:
    name = hashlib.sha256(_address_of(store).encode()).hexdigest()[:16]
    return user_data_path("raygate") / "stores-with-keys" / name


def _is_noted(store: Store) -> bool:
    return os.path.exists(_note_of(store))


def _note(store: Store) -> None:
    """Leave word on this node, so that an ingress which finds the store down or empty does not admit everyone."""
    note = _note_of(store)
    with suppress(OSError):
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.touch()
