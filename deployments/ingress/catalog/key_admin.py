"""`KeyAdmin` creates, lists, rotates and revokes the keys in the store, for `/admin/keys` and `raygate keys`."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import json
from sqlalchemy import Connection

from deployments.ingress.catalog.catalog import Catalog
from deployments.store import keys
from deployments.store.current import needed_for_route
from deployments.store.store import Store
from deployments.util.log import logger
from gateway.access.key_requests import ChangesPage, KeysPage, Rotation, read_new_key, settings_of
from gateway.access.keys import digest_of, new_key
from gateway.access.stored_keys import FOREVER, KEY, StoredKey
from gateway.conversation import Json
from gateway.errors import GatewayError
from gateway.usage.records import printable

Fields = Mapping[str, Any]


class KeyAdmin:
    """In each change, `by` says who makes it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._copy = catalog.access.stored

    async def create(self, fields: Fields, by: str) -> Json:
        secret = new_key()
        key = read_new_key(fields, digest_of(secret), self._catalog.config, self._catalog.local.bundled)
        if self._is_in_file(key.name):
            raise _taken(f"The config file has a key named '{key.name}'.")
        settings = settings_of(key)
        secrets = {digest_of(secret): FOREVER}
        row = StoredKey(f"key:{uuid.uuid4().hex}", KEY, key.name, json.encode(settings), secrets, time.time(), by)

        def create(connection: Connection) -> StoredKey:
            if keys.to_change(connection, row.name):
                raise _taken(f"There is a key named '{row.name}' already. Rotate it, or revoke it first.")
            keys.change(connection, row, "create", by, settings)
            return row

        await self._write(create, "created", by)
        return {"name": row.name, "key": secret} | row.described(time.time())

    async def rotate(self, name: str, fields: Fields, by: str) -> Json:
        grace_s = Rotation.grace_in(fields)
        secret = new_key()

        def rotate(connection: Connection) -> StoredKey:
            row = self._to_change(connection, name).rotated(digest_of(secret), grace_s, time.time())
            keys.change(connection, row, "rotate", by, {"grace_s": grace_s})
            return row

        row = await self._write(rotate, "rotated", by)
        return {"name": row.name, "key": secret} | row.described(time.time())

    async def revoke(self, name: str, by: str) -> Json:
        def revoke(connection: Connection) -> StoredKey:
            row = self._to_change(connection, name).revoked()
            keys.change(connection, row, "revoke", by, {})
            return row

        await self._write(revoke, "revoked", by)
        return {"name": name, "revoked": True}

    async def listed(self, query: Fields) -> Json:
        """Return a page of the file's keys and the store's, in the order of their names."""
        page = KeysPage.read(dict(query))
        await self._copy.refresh()  # another ingress may just have made a change
        return await asyncio.to_thread(page.of, self._catalog.config.keys or [], self._copy.index.keys(), time.time())

    async def changes(self, query: Fields) -> Json:
        page = ChangesPage.read(dict(query))
        name = page.name and printable(page.name)
        records = await self._store().read(partial(keys.changes, name=name, before=page.before, limit=page.limit + 1))
        return {"object": "list", "data": records[: page.limit], "has_more": len(records) > page.limit}

    async def _write(self, change: Callable[[Connection], StoredKey], verb: str, by: str) -> StoredKey:
        row = await self._store().write(change)
        logger.info("The key '%s' was %s by %s.", row.name, verb, by)
        with suppress(GatewayError):  # the change is made, and its secret must not be lost
            await self._copy.refresh()
        return row

    def _to_change(self, connection: Connection, name: str) -> StoredKey:
        row = keys.to_change(connection, printable(name))
        if row:
            return row
        if self._is_in_file(name):
            message = f"The key '{name}' is in the config file. Change it there, and apply the file."
            raise GatewayError(message, 409, "key_in_file", "name")
        raise GatewayError(f"The store has no key named '{printable(name)}'.", 404, "key_not_found", "name")

    def _is_in_file(self, name: str) -> bool:
        return any(key.name == name for key in self._catalog.config.keys or ())

    def _store(self) -> Store:
        return needed_for_route(self._copy.store, "Keys are")


def _taken(message: str) -> GatewayError:
    return GatewayError(message, 409, "key_exists", "name")
