"""These write, read and delete captures. Every call blocks.

A capture's `position` is the number of bytes that were stored up to its end. So the size of any run of captures is a
difference of two positions, and the cap needs no sum over the table.
"""

import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql
from msgspec import json

from deployments.store.tables import capture_data, captures, lock
from gateway.captures.capture import Capture
from gateway.captures.query import CaptureFilter
from gateway.config.live import CapturesConfig

_LOCK = 9
_ROW_BYTES = 256  # for its row and its indexes
_PAGE_ROWS = 200
_PAGE_BYTES = 1 << 20
_DELETED_BYTES = 4 << 20  # in one transaction, since SQLite overwrites them while other writers wait


class Packed(NamedTuple):
    """This is a capture that is ready for a transaction."""

    columns: dict[str, Any]
    data: bytes


def packed(capture: Capture) -> Packed:
    data = zlib.compress(json.encode(capture), 1)
    columns = {
        "size": len(data) + _ROW_BYTES,
        "time": capture.time,
        "request_id": capture.id,
        "key_id": capture.key_id,
        "key": capture.key,
        "team": capture.team or "",
        "model": capture.model,
        "is_finished": capture.is_finished,
    }
    return Packed(columns, data)


def unpacked(data: bytes) -> Capture:
    return json.decode(zlib.decompress(data), type=Capture)


def add(connection: sql.Connection, added: Sequence[Packed], config: CapturesConfig) -> None:
    lock(connection, _LOCK)
    position = connection.scalar(sql.select(sql.func.max(captures.c.position))) or 0
    rows = []
    data_rows = []
    for capture in added:
        position += capture.columns["size"]
        rows.append(capture.columns | {"position": position, "expires_at": capture.columns["time"] + config.ttl_s})
        data_rows.append({"position": position, "data": capture.data})
    connection.execute(captures.insert(), rows)
    connection.execute(capture_data.insert(), data_rows)


def delete_beyond(connection: sql.Connection, max_bytes: int) -> bool:
    """Delete some of the oldest captures if all have more than `max_bytes`, and return whether any went."""
    newest = connection.scalar(sql.select(sql.func.max(captures.c.position))) or 0
    oldest = connection.execute(sql.select(captures).order_by(captures.c.position).limit(1)).first()
    is_beyond = captures.c.position - captures.c.size < newest - max_bytes
    if oldest is None or oldest.position - oldest.size >= newest - max_bytes:
        return False
    return _delete_some(connection, is_beyond & (captures.c.position <= oldest.position + _DELETED_BYTES))


def delete_expired(connection: sql.Connection) -> bool:
    return _delete_some(connection, captures.c.expires_at <= time.time())


def delete_older_than(connection: sql.Connection, moment: float) -> bool:
    return _delete_some(connection, captures.c.time < moment)


def exists(connection: sql.Connection, request_id: str, key_id: str) -> bool:
    wanted = CaptureFilter(request=request_id)
    return connection.scalar(sql.select(captures.c.position).where(*_conditions(wanted, key_id)).limit(1)) is not None


def latest(connection: sql.Connection, wanted: CaptureFilter, limit: int) -> list[int]:
    """Return the positions of the latest captures, the oldest of them first."""
    query = sql.select(captures.c.position).where(*_conditions(wanted, None)).order_by(captures.c.position.desc())
    return sorted(connection.scalars(query.limit(limit)))


def at(connection: sql.Connection, position: int) -> bytes | None:
    data: bytes | None = connection.scalar(sql.select(capture_data.c.data).where(capture_data.c.position == position))
    return data


def page(connection: sql.Connection, wanted: CaptureFilter, key_id: str | None, after: int) -> dict[int, bytes]:
    """Return some captures that follow a position, by their positions. With `key_id`, only that key's count."""
    is_wanted = sql.and_(captures.c.position > after, *_conditions(wanted, key_id))
    query = sql.select(captures.c.position, captures.c.size).where(is_wanted).order_by(captures.c.position)
    positions = _up_to(_PAGE_BYTES, connection.execute(query.limit(_PAGE_ROWS)).all())
    found = sql.select(capture_data).where(capture_data.c.position.in_(positions)).order_by(capture_data.c.position)
    return {row.position: row.data for row in connection.execute(found)}


def _conditions(wanted: CaptureFilter, key_id: str | None) -> list[Any]:
    conditions = [captures.c.expires_at > time.time()]
    if not wanted.unfinished and wanted.request is None:
        conditions.append(captures.c.is_finished.is_(True))
    if wanted.since:
        conditions.append(captures.c.time >= wanted.since)
    if wanted.until is not None:
        conditions.append(captures.c.time < wanted.until)
    names = {"key": wanted.key, "team": wanted.team, "model": wanted.model, "request_id": wanted.request}
    for column, value in (names | {"key_id": key_id}).items():
        if value is not None:
            conditions.append(captures.c[column] == value)
    return conditions


def _delete_some(connection: sql.Connection, is_wanted: Any) -> bool:
    query = sql.select(captures.c.position, captures.c.size).where(is_wanted).limit(10 * _PAGE_ROWS)
    if connection.execute(query.limit(1)).first() is None:
        return False
    lock(connection, _LOCK)  # a position is used again once the table is empty
    positions = _up_to(_DELETED_BYTES, connection.execute(query).all())
    for table in (captures, capture_data):
        connection.execute(table.delete().where(table.c.position.in_(positions)))
    return True


def _up_to(room_bytes: int, rows: Sequence[Any]) -> list[int]:
    """Return the positions of the first rows that fit. The first one always does."""
    positions = []
    for position, size in rows:
        positions.append(position)
        room_bytes -= size
        if room_bytes <= 0:
            break
    return positions
