"""These read and change the keys in the store, and record each change. Every call blocks."""

from typing import Any

import sqlalchemy as sql
from msgspec import json, structs

from deployments.store.clock import now
from deployments.store.tables import insert, key_changes, keys, lock
from gateway.access.stored_keys import KEY, StoredKey
from gateway.conversation import Json

ROWS_AT_ONCE = 5000
_LOCK = 8
_SECRETS = json.Decoder(dict[str, float])
_COLUMNS = [keys.c[name] for name in StoredKey.__struct_fields__]


def changed_since(connection: sql.Connection, newest: StoredKey | None) -> list[StoredKey] | None:
    """Return the next changes after this one, or None if the store does not know it, as after a restored backup."""
    revision = newest.revision if newest else 0
    query = sql.select(*_COLUMNS).where(keys.c.revision >= revision).order_by(keys.c.revision).limit(ROWS_AT_ONCE + 1)
    rows = [_key_of(row) for row in connection.execute(query)]
    if newest is None:
        return rows
    if rows and rows[0] == newest:
        return rows[1:]
    has_changed_again = connection.scalar(sql.select(keys.c.revision > revision).where(keys.c.id == newest.id))
    if has_changed_again and rows[0].revision > revision:
        return rows
    return None


def to_change(connection: sql.Connection, name: str) -> StoredKey | None:
    """Return the key that has this name now. No key can change until this transaction ends."""
    lock(connection, _LOCK)
    is_wanted = (keys.c.name == name) & (keys.c.kind == KEY) & ~keys.c.is_revoked
    row = connection.execute(sql.select(*_COLUMNS).where(is_wanted)).first()
    if row is None:
        return None
    return _key_of(row)


def put(connection: sql.Connection, key: StoredKey) -> None:
    """Add or replace a row. Under the lock, revisions commit in their order, so a reader misses none."""
    lock(connection, _LOCK)
    values = structs.asdict(key)
    values["secrets"] = json.encode(key.secrets)
    values["revision"] = _next(connection, keys.c.revision)
    values["changed_at"] = now(connection)
    statement = insert(connection, keys).values(values)
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=values))


def change(connection: sql.Connection, key: StoredKey, action: str, by: str, details: Json) -> None:
    """Store a changed key together with the record of who has changed it."""
    put(connection, key)
    record = {"key_id": key.id, "name": key.name, "action": action, "author": by, "details": json.encode(details)}
    number = _next(connection, key_changes.c.number)
    connection.execute(key_changes.insert().values(number=number, time=now(connection), **record))


def changes(connection: sql.Connection, name: str | None, before: int | None, limit: int) -> list[Json]:
    """Return the records of changes, the newest first."""
    query = key_changes.select().order_by(key_changes.c.number.desc()).limit(limit)
    if name is not None:
        query = query.where(key_changes.c.name == name)
    if before is not None:
        query = query.where(key_changes.c.number < before)
    return [
        {
            "number": row.number,
            "time": int(row.time),
            "name": row.name,
            "key_id": row.key_id,
            "action": row.action,
            "by": row.author,
            "details": json.decode(row.details),
        }
        for row in connection.execute(query)
    ]


def _next(connection: sql.Connection, column: sql.Column[int]) -> int:
    return (connection.scalar(sql.select(sql.func.max(column))) or 0) + 1


def _key_of(row: Any) -> StoredKey:
    id, kind, name, settings, secrets, *others = row
    return StoredKey(id, kind, name, settings, _SECRETS.decode(secrets), *others)
