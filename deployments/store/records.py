"""A record is a finished response with its history. Every call blocks."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import sqlalchemy as sql
from msgspec import convert

from deployments.store import heirs, response_sizes, segments
from deployments.store.clock import now
from deployments.store.tables import delete_some_expired, insert_new, items, key_for, responses
from gateway.access.keys import PYTHON, Key
from gateway.conversation import Json
from gateway.errors import Blame, GatewayError
from gateway.protocols.common.json_slices import dump_in_slices, load_in_slices
from gateway.protocols.responses.stored import Record, spare_id, too_large_with_history

ANY_SIZE = 1 << 40
# Each record has the history before it, so the records that one request names can be this many times its limit.
_RECORDS_FACTOR = 8
# This stays in place of a record that is gone, so that an upstream cannot give its id to another conversation.
_GONE = b""
# These fields of a response are long, and the same in every turn, so they are stored as a segment.
_SHARED_FIELDS = ("instructions", "tools")
_DELETED_AT_ONCE = 200
_IDS_IN_STATEMENT = 5000  # SQLite takes 32,766 values in all


class DamagedRecord(GatewayError):
    """A stored response cannot be read."""

    def __init__(self, id: str, has_known_owner: bool) -> None:
        remedy = "It can be deleted." if has_known_owner else "An admin key can delete it."
        message = f"The stored response '{id}' is damaged and cannot be read. {remedy}"
        super().__init__(message, 500, "response_damaged", blame=Blame.GATEWAY)
        self.id = id
        self.has_known_owner = has_known_owner


class Stored(Enum):
    """This says when a record that was put came to be in the store."""

    NOW = auto()
    BEFORE = auto()  # an upstream has answered from its cache
    NEVER = auto()  # an upstream has given its id to another conversation too


class Packed:
    """This is a record as its rows will have it. Make it ahead of the transaction, which other writers wait for."""

    def __init__(self, record: Record) -> None:
        self.record = record
        response = record.response

        # An item that came with no id has a spare one. A resent history gets new ones each time, so they are left out.
        self.spare_id_positions: list[int] = []
        history = list(record.input)
        for position, item in enumerate(record.input):
            if item.get("id") == spare_id(response["id"], position):
                self.spare_id_positions.append(position)
                history[position] = item | {"id": None}
        self.history = segments.hashed(history, record.owner)

        shared_fields = {name: response[name] for name in _SHARED_FIELDS if response.get(name)}
        self.shared = segments.hashed([shared_fields] if shared_fields else [], record.owner)

        own_fields = {
            "response": response | dict.fromkeys(shared_fields),
            "history": self.history.last_id,
            "shared": self.shared.last_id,
            "owner": record.owner,
        }
        self.data = zlib.compress(dump_in_slices(own_fields), 1)


class _Unpacker:
    """This turns rows back into records for one request, and refuses once it has loaded too much."""

    def __init__(self, connection: sql.Connection, key: Key, body_bytes: int) -> None:
        self._connection = connection
        self._key = key
        self._body_bytes = body_bytes
        self._room_bytes = _RECORDS_FACTOR * body_bytes

    def record_of(self, row: Any) -> Record | None:
        """Return a row's record, or None if it turns out to be another key's."""
        fields = self._load(row.record)
        is_of_older_format = row.owner is None
        if is_of_older_format and not self._may_read_older(fields.get("owner")):
            return None

        if "input" not in fields:  # only format 1 keeps the history in the row
            response = fields["response"]
            for shared_fields in self._list_ending_at(fields["shared"]):
                response.update(shared_fields)
            fields["input"] = _with_spare_ids(self._list_ending_at(fields["history"]), response["id"])
        return convert(fields, Record)

    def _may_read_older(self, owner: str | None) -> bool:
        if self._key.may_read(owner):
            return True
        if self._key.inherits is None:
            return False
        return owner in self._connection.scalars(heirs.names_inherited_by(self._key)).all()

    def _list_ending_at(self, last_segment: str | None) -> list[Any]:
        values = []
        for data in segments.get(self._connection, last_segment):
            values += self._load(data)
        return values

    def _load(self, data: bytes) -> Any:
        text = zlib.decompress(data)
        self._room_bytes -= len(text)
        if self._room_bytes < 0:
            raise too_large_with_history(self._body_bytes)
        return load_in_slices(text)


def put(connection: sql.Connection, packed: Packed, ttl_s: float) -> Stored:
    record = packed.record
    row_id = key_for(record.response["id"])
    owner = record.owner or ""
    size = len(packed.data) + segments.ROW_BYTES

    row = {"id": row_id, "expires_at": now(connection) + ttl_s, "record": packed.data, "owner": owner, "size": size}
    expires_at = connection.scalar(insert_new(connection, responses).values(row).returning(responses.c.expires_at))
    if expires_at is None:
        return _settle_duplicate(connection, record, ttl_s)

    size += segments.put(connection, row_id, packed.history, may_change=packed.spare_id_positions)
    size += segments.put(connection, row_id, packed.shared)
    item_rows = [{"id": key_for(id), "response_id": row_id, "expires_at": expires_at} for id in record.foreign_items]
    if item_rows:
        connection.execute(items.insert(), item_rows)
    response_sizes.add(connection, {owner: size})
    return Stored.NOW


def get(
    connection: sql.Connection,
    ids: Collection[str],
    item_ids: Collection[str] = (),
    body_bytes: int = ANY_SIZE,
    key: Key = PYTHON,
) -> dict[str, Record]:
    """Return, by id, the records that `key` may read and that have one of `ids` or alone hold one of `item_ids`.

    It refuses to load many times `body_bytes`, which is the limit of the request that needs them.
    """
    wanted = {key_for(id) for id in ids}
    for some_ids in _in_slices(item_ids):
        wanted.update(connection.scalars(_sole_holders(some_ids, key)))
    query = sql.select(responses.c.id, responses.c.record, responses.c.owner)
    query = query.where(_is_alive(connection), _may_be_of(responses, key))
    rows: list[Any] = []
    for some_ids in _in_slices(wanted):
        rows += connection.execute(query.where(responses.c.id.in_(some_ids)))

    unpacker = _Unpacker(connection, key, body_bytes)
    records = {}
    for row in rows:
        try:
            record = unpacker.record_of(row)
            if record is not None:
                records[record.response["id"]] = record
        except (zlib.error, AttributeError, KeyError, TypeError, ValueError):
            raise DamagedRecord(row.id, has_known_owner=row.owner is not None) from None
    return records


def delete(connection: sql.Connection, id: str) -> bool:
    """Delete a record, and return whether there was one."""
    return _empty(connection, (responses.c.id == key_for(id)) & _is_alive(connection))


def delete_expired(connection: sql.Connection) -> bool:
    """Delete some expired records, and return whether more may be left."""
    has_more_items = delete_some_expired(connection, items.c.id, now(connection))

    expired = sql.select(responses.c.id).where(responses.c.expires_at <= now(connection)).limit(_DELETED_AT_ONCE)
    statement = responses.delete().where(responses.c.id.in_(expired))
    size = sql.case((_has_record(), responses.c.size))
    deleted = connection.execute(statement.returning(responses.c.id, responses.c.owner, size)).all()
    _release(connection, deleted)
    return has_more_items or len(deleted) == _DELETED_AT_ONCE


def _settle_duplicate(connection: sql.Connection, record: Record, ttl_s: float) -> Stored:
    """Decide what stays when a record's id is taken."""
    id = record.response["id"]
    earlier = get(connection, [id]).get(id)
    if earlier == record:
        return Stored.BEFORE
    is_of_another_key = earlier and earlier.owner and earlier.owner != record.owner
    if is_of_another_key:
        return Stored.NEVER

    # Both have one owner, whose client would continue the wrong one. So neither stays.
    has_the_id = responses.c.id == key_for(id)
    connection.execute(responses.update().where(has_the_id).values(expires_at=now(connection) + ttl_s))
    _empty(connection, has_the_id & _has_record())
    return Stored.NEVER


def _empty(connection: sql.Connection, is_wanted: Any) -> bool:
    """Take the record out of a row, which stays. Return whether there was such a row."""
    statement = responses.update().where(is_wanted).values(record=_GONE)
    emptied = connection.execute(statement.returning(responses.c.id, responses.c.owner, responses.c.size)).all()
    _release(connection, emptied)
    return bool(emptied)


def _release(connection: sql.Connection, gone: Sequence[Any]) -> None:
    """Free the segments and the room of records that are gone. Each is given as its id, owner and size."""
    if not gone:
        return
    freed = segments.release(connection, [id for id, _, _ in gone])
    for _, owner, size in gone:
        if owner is not None and size is not None:
            freed[owner] += size
    response_sizes.add(connection, {owner: -size for owner, size in freed.items()})


def _in_slices(ids: Collection[str]) -> Iterator[list[str]]:
    listed = list(ids)
    for start in range(0, len(listed), _IDS_IN_STATEMENT):
        yield listed[start : start + _IDS_IN_STATEMENT]


def _with_spare_ids(history: list[Json], response_id: str) -> list[Json]:
    """Put back the ids that `Packed` left out."""
    for position, item in enumerate(history):
        if item.get("id", "") is None:
            item["id"] = spare_id(response_id, position)
    return history


def _sole_holders(item_ids: Collection[str], key: Key) -> Any:
    """Select each response that is the key's only one to hold one of these items."""
    holder = responses.alias()
    is_held_for_key = sql.exists().where(holder.c.id == items.c.response_id, _may_be_of(holder, key))
    return (
        sql.select(sql.func.min(items.c.response_id))
        .where(items.c.id.in_([key_for(id) for id in item_ids]), is_held_for_key)
        .group_by(items.c.id)
        .having(sql.func.count() == 1)
    )


def _may_be_of(table: Any, key: Key) -> Any:
    """Return the condition that a row may be the key's.

    Another key's row is never opened, so that not even its size or its damage shows.
    """
    if key is PYTHON:
        return sql.true()
    owners = [owner or "" for owner in (key.owner, None) if key.may_read(owner)]
    return table.c.owner.in_(owners) | table.c.owner.is_(None)


def _is_alive(connection: sql.Connection) -> Any:
    return (responses.c.expires_at > now(connection)) & _has_record()


def _has_record() -> Any:
    return sql.func.length(responses.c.record) > 0
