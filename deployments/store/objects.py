"""Conversations, files, batches and background responses are all stored as objects. Every call blocks.

An object has a small state, and numbered parts in one or more series. An object that is work to be done also has a
lease, which a worker holds by renewing it.
"""

import time
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import orjson
import sqlalchemy as sql

from deployments.store import heirs
from deployments.store.clock import now
from deployments.store.tables import delete_some_expired, insert_new, key_for, objects, parts
from gateway.access.keys import ANYONE, PYTHON, Key
from gateway.conversation import Json
from gateway.errors import GatewayError, invalid

FILE = "file"  # the kind of an uploaded file
CONTENT = "content"  # the series of its bytes
LEASE_S = 10
_PAGE_BYTES = 1 << 20
_PAGE_PARTS = 512
_ROW_KEPT_S = 3600  # after an object's expiry, for a listing that pages past it
_RELEASED = 0  # the end of a lease that its worker has given up
# A deleted object has expired this long ago, so that it is also gone for a statement that began before and has waited.
_DELETED_AGO_S = 60


@dataclass(slots=True)
class Object:
    """This is one row of the table of objects."""

    id: str
    kind: str
    key: str  # the name of the key that made it
    expires_at: float
    state: Json = field(default_factory=dict)
    label: str = ""
    size: int = 0  # in bytes
    created_at: float = field(default_factory=lambda: time.time())
    worker: str | None = None
    leased_until: float | None = None  # None if there is no work left
    cancelled_at: float | None = None
    is_inheritable: bool | None = None  # see `heirs`

    @property
    def is_open(self) -> bool:
        return self.leased_until is not None


class ObjectPart(NamedTuple):
    """A part is one numbered piece of an object, such as an item, an event, a line, or a slice of a file."""

    position: int
    data: bytes
    name: str = ""


# Objects


def create(connection: sql.Connection, new: Object) -> None:
    """Store an object, unless one with its id is there already."""
    row = {column.name: getattr(new, column.name) for column in fields(new)}
    row["state"] = orjson.dumps(new.state)
    connection.execute(insert_new(connection, objects), row)


def update(connection: sql.Connection, id: str, **values: Any) -> None:
    if "state" in values:
        values["state"] = orjson.dumps(values["state"])
    connection.execute(objects.update().where(objects.c.id == id).values(values))


def find(connection: sql.Connection, kind: str, id: str, key: Key, to_change: bool = False) -> Object | None:
    """Return an object that the key may see. With `to_change`, lock its row until the transaction ends."""
    query = objects.select().where(objects.c.id == key_for(id), _is_visible(connection, kind, key))
    if to_change:
        query = query.with_for_update()
    return _first_object(connection, query)


def get(connection: sql.Connection, kind: str, id: str, key: Key, to_change: bool = False) -> Object:
    """Return what `find` does, or raise a 404. To a key, another key's object does not exist."""
    found = find(connection, kind, id, key, to_change)
    if found:
        return found
    message = f"The {kind.replace('_', ' ')} '{id[:256]}' was not found. It never existed, has expired or was deleted."
    raise GatewayError(message, 404, f"{kind}_not_found")


def page(
    connection: sql.Connection,
    kind: str,
    key: Key,
    after: str | None,
    limit: int,
    ascends: bool,
    label: str | None = None,
) -> tuple[list[Object], bool]:
    """Return a page of a listing, and whether there are more.

    The object `after` may have been deleted since, as when a client deletes what it lists.
    """
    query = objects.select().where(_is_visible(connection, kind, key))
    if label:
        query = query.where(objects.c.label == key_for(label))

    order = (objects.c.created_at, objects.c.id)
    if after:
        start = connection.execute(sql.select(*order).where(objects.c.id == key_for(after), _is_of(key))).first()
        if start is None:
            raise invalid("after", "there is nothing with that id")
        query = query.where(_comes_after(sql.tuple_(*order), tuple(start), ascends))

    query = _in_order(query, order, ascends)
    rows = connection.execute(query.limit(limit + 1)).all()
    has_more = len(rows) > limit
    return [_object_of(row) for row in rows[:limit]], has_more


def count_open(connection: sql.Connection, kinds: Collection[str], key: Key) -> int:
    """Count the key's objects of these kinds that still have work left."""
    is_open = objects.c.leased_until.is_not(None)
    query = sql.select(sql.func.count()).where(objects.c.key == key.id, objects.c.kind.in_(kinds), is_open)
    return connection.scalar(query) or 0


def bytes_of(connection: sql.Connection, key: Key) -> int:
    """Return the size of all of the key's objects that have not expired."""
    is_alive = objects.c.expires_at > now(connection)
    query = sql.select(sql.func.sum(objects.c.size)).where(objects.c.key == key.id, is_alive)
    return int(connection.scalar(query) or 0)


def delete(connection: sql.Connection, id: str) -> None:
    """Expire an object now. `delete_expired` then removes its parts a few at a time, since a file has hundreds."""
    update(connection, id, expires_at=now(connection) - _DELETED_AGO_S, state={}, worker=None, leased_until=None)


def delete_expired(connection: sql.Connection) -> bool:
    """Delete some parts of an expired object, or else the old rows. Return whether more may be left."""
    is_expired = objects.c.expires_at <= now(connection)
    has_parts = sql.exists().where(parts.c.object_id == objects.c.id)
    id = connection.scalar(sql.select(objects.c.id).where(is_expired, has_parts).limit(1))
    if not id:
        return delete_some_expired(connection, objects.c.id, now(connection) - _ROW_KEPT_S)

    series = connection.scalar(sql.select(parts.c.series).where(parts.c.object_id == id).limit(1)) or ""
    positions = _positions(connection, id, series, after=-1, max_bytes=16 * _PAGE_BYTES)
    remove(connection, id, series, positions)
    return True


# Leases


def abandoned(connection: sql.Connection, only_released: bool = False) -> list[str]:
    """Return the ids of the oldest objects whose leases have run out, or only of those that were given up."""
    query = sql.select(objects.c.id).where(objects.c.expires_at > now(connection))
    if only_released:
        query = query.where(objects.c.leased_until == _RELEASED)
    else:
        query = query.where(objects.c.leased_until < now(connection))
    return list(connection.scalars(query.order_by(objects.c.created_at).limit(_PAGE_PARTS)))


def lease_new(connection: sql.Connection, id: str, worker: str, lease_s: float) -> Object:
    """Give its first lease to an object that this transaction has stored."""
    held = _lease(connection, id, worker, lease_s, only_if=sql.true())
    assert held
    return held


def claim(connection: sql.Connection, id: str, worker: str) -> Object | None:
    """Take a lease that has run out. Of several workers that try at once, one gets the object and the rest None."""
    return _lease(connection, id, worker, LEASE_S, only_if=objects.c.leased_until < now(connection))


def renew(connection: sql.Connection, id: str, worker: str) -> Object | None:
    """Renew a lease, which then stays this worker's until the commit.

    Return None if the work has ended, or is another worker's by now.
    """
    return _lease(connection, id, worker, LEASE_S, only_if=objects.c.worker == worker)


def release(connection: sql.Connection, id: str) -> None:
    update(connection, id, worker=None, leased_until=_RELEASED)


# Parts


def append(connection: sql.Connection, id: str, series: str, new: Iterable[ObjectPart]) -> None:
    """Add parts to a series. A position that is taken keeps its part, so a write can be repeated."""
    rows = [
        {"position": position, "name": key_for(name), "size": len(data), "data": zlib.compress(data, 1)}
        for position, data, name in new
    ]
    if rows:
        connection.execute(insert_new(connection, parts).values(object_id=id, series=series), rows)


def read(
    connection: sql.Connection,
    id: str,
    series: str,
    after: int | None = None,
    ascends: bool = True,
    limit: int = _PAGE_PARTS,
    max_bytes: int = _PAGE_BYTES,
) -> list[ObjectPart]:
    """Return the next parts, up to and including the one that passes `max_bytes`."""
    positions = _positions(connection, id, series, after, ascends, limit, max_bytes)
    if not positions:
        return []

    is_wanted = parts.c.position.between(min(positions), max(positions))
    query = sql.select(parts.c.position, parts.c.data, parts.c.name).where(_is_in_series(id, series), is_wanted)
    found = [ObjectPart(row.position, zlib.decompress(row.data), row.name) for row in connection.execute(query)]
    return sorted(found, reverse=not ascends)


def read_all(connection: sql.Connection, id: str, series: str) -> list[bytes]:
    return [part.data for part in read(connection, id, series, limit=1 << 30, max_bytes=1 << 40)]


def size_of_parts(connection: sql.Connection, id: str) -> int:
    return int(connection.scalar(sql.select(sql.func.sum(parts.c.size)).where(parts.c.object_id == id)) or 0)


def position_of(connection: sql.Connection, id: str, series: str, name: str) -> int | None:
    """Return the position of the last part that has this name."""
    has_name = parts.c.name == key_for(name)
    query = sql.select(sql.func.max(parts.c.position)).where(_is_in_series(id, series), has_name)
    position: int | None = connection.scalar(query)
    return position


def names_taken(connection: sql.Connection, id: str, series: str) -> set[str]:
    return set(connection.scalars(sql.select(parts.c.name).where(_is_in_series(id, series))))


def remove(connection: sql.Connection, id: str, series: str, positions: Collection[int] | None = None) -> None:
    """Delete the parts at these positions, or else the whole series."""
    statement = parts.delete().where(_is_in_series(id, series))
    if positions is not None:
        statement = statement.where(parts.c.position.in_(positions))
    connection.execute(statement)


def _positions(
    connection: sql.Connection,
    id: str,
    series: str,
    after: int | None,
    ascends: bool = True,
    limit: int = _PAGE_PARTS,
    max_bytes: int = _PAGE_BYTES,
) -> list[int]:
    """Choose a page of parts by their sizes, without loading their data."""
    query = sql.select(parts.c.position, parts.c.size).where(_is_in_series(id, series))
    if after is not None:
        query = query.where(_comes_after(parts.c.position, after, ascends))
    query = _in_order(query, [parts.c.position], ascends)

    positions = []
    total_bytes = 0
    for position, size in connection.execute(query.limit(limit)).all():
        if total_bytes >= max_bytes:
            break
        positions.append(position)
        total_bytes += size
    return positions


def _lease(connection: sql.Connection, id: str, worker: str, lease_s: float, only_if: Any) -> Object | None:
    statement = objects.update().where(objects.c.id == id, only_if)
    statement = statement.values(worker=worker, leased_until=now(connection) + lease_s)
    return _first_object(connection, statement.returning(objects))


def _comes_after(value: Any, start: Any, ascends: bool) -> Any:
    if ascends:
        return value > start
    return value < start


def _in_order(query: Any, columns: Iterable[Any], ascends: bool) -> Any:
    if ascends:
        return query.order_by(*columns)
    return query.order_by(*[column.desc() for column in columns])


def _is_in_series(id: str, series: str) -> Any:
    return sql.and_(parts.c.object_id == id, parts.c.series == series)


def _is_visible(connection: sql.Connection, kind: str, key: Key) -> Any:
    return sql.and_(objects.c.kind == kind, objects.c.expires_at > now(connection), _is_of(key))


def _is_of(key: Key) -> Any:
    """Return the condition that an object belongs to the key. An admin key also has what was made with no key."""
    if key is PYTHON:
        return sql.true()
    names = [key.id]
    if key.admin:
        names.append(ANYONE.name)
    is_own = objects.c.key.in_(names)
    if key.inherits is None:
        return is_own
    is_inherited = objects.c.is_inheritable & objects.c.key.in_(heirs.names_inherited_by(key))
    return is_own | is_inherited


def _first_object(connection: sql.Connection, statement: Any) -> Object | None:
    row = connection.execute(statement).first()
    if row is None:
        return None
    return _object_of(row)


def _object_of(row: Any) -> Object:
    values = row._asdict()
    values["state"] = orjson.loads(row.state)
    return Object(**values)
