"""The tables and their statements. Every call blocks."""

import hashlib
import time
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import sqlalchemy as sql
from msgspec import convert
from sqlalchemy.exc import DBAPIError, IntegrityError, OperationalError

from gateway.errors import Blame, GatewayError
from gateway.protocols.common.json_slices import dump_in_slices, load_in_slices
from gateway.protocols.responses.stored import Record, too_large_with_history

# Any change but an optional field of Record raises this, and brings a migration and a sample under tests/store_formats.
FORMAT_VERSION = 1
ANY_SIZE = 1 << 40
_WAIT_S = 4
_RECORDS_FACTOR = 8  # each record holds the history before it, so those that a request names can overlap
_GONE = b""  # in place of a record, so that an upstream cannot give its id to another conversation

_tables = sql.MetaData()
_format = sql.Table(
    "raygate_format", _tables, sql.Column("version", sql.Integer, primary_key=True, autoincrement=False)
)
_responses = sql.Table(
    "raygate_responses",
    _tables,
    sql.Column("id", sql.String(64), primary_key=True),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
    # JSON under zlib. As bytes, since PostgreSQL's text and JSON types refuse NUL.
    sql.Column("record", sql.LargeBinary, nullable=False),
)
# Which response holds an item, where the item's id does not say.
_items = sql.Table(
    "raygate_items",
    _tables,
    sql.Column("id", sql.String(64), nullable=False, index=True),
    sql.Column("response_id", sql.String(64), nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
)


class DamagedRecord(GatewayError):
    def __init__(self, id: str) -> None:
        message = f"The stored response '{id}' is damaged and cannot be read. It can be deleted."
        super().__init__(message, 500, "response_damaged", blame=Blame.GATEWAY)
        self.id = id


class NewerFormat(Exception):
    pass


class Database:
    def __init__(self, url: str | None) -> None:
        default = sql.URL.create("sqlite", database=str(platformdirs.user_data_path("raygate") / "responses.db"))
        self._url = sql.make_url(url) if url else default
        self.is_local = self._url.drivername == "sqlite"
        options: dict[str, Any]
        if self.is_local:
            self._url = self._url.set(database=str(Path(self._url.database or "").expanduser().absolute()))
            options = {"timeout": _WAIT_S}
        else:
            options = {"connect_timeout": _WAIT_S, "tcp_user_timeout": 4000 * _WAIT_S}
        self._engine = sql.create_engine(self._url, connect_args=options, pool_pre_ping=True, hide_parameters=True)
        self._is_open = False

    def put(self, record: Record, ttl_s: float) -> bool:
        """False if an upstream gave the id to another conversation too. Neither stays, or one could read the other."""
        id, packed = record.response["id"], zlib.compress(dump_in_slices(record.as_json()), 1)
        key, expires_at = _key(id), time.time() + ttl_s
        rows = [{"id": _key(item), "response_id": key, "expires_at": expires_at} for item in record.foreign_items]
        try:
            self._run(
                _responses.insert().values(id=key, expires_at=expires_at, record=packed),
                *([_items.insert().values(rows)] if rows else []),
            )
        except IntegrityError:
            if self.get([id]).get(id) == record:  # from the upstream's cache
                return True
            self._run(_responses.update().where(_responses.c.id == key).values(record=_GONE, expires_at=expires_at))
            return False
        return True

    def get(self, ids: Collection[str], items: Collection[str] = (), body_bytes: int = ANY_SIZE) -> dict[str, Record]:
        """The responses with these ids, and each that is alone in holding one of `items`.

        It refuses to load many times `body_bytes`, the limit of the request that needs them.
        """
        holders = (
            sql.select(sql.func.min(_items.c.response_id))
            .where(_items.c.id.in_([_key(id) for id in items]))
            .group_by(_items.c.id)
            .having(sql.func.count() == 1)
        )
        wanted: sql.ColumnElement[bool] = _responses.c.id.in_([_key(id) for id in ids])
        if items:
            wanted = sql.or_(wanted, _responses.c.id.in_(holders))
        records, room = {}, _RECORDS_FACTOR * body_bytes
        for key, packed in self._run(sql.select(_responses.c.id, _responses.c.record).where(wanted & _is_alive())):
            try:
                room -= len(text := zlib.decompress(packed))
                if room < 0:
                    raise too_large_with_history(body_bytes)
                record = convert(load_in_slices(text), Record)
                records[record.response["id"]] = record
            except (zlib.error, KeyError, TypeError, ValueError):
                raise DamagedRecord(key) from None
        return records

    def delete(self, id: str) -> bool:
        statement = _responses.update().where((_responses.c.id == _key(id)) & _is_alive()).values(record=_GONE)
        return bool(self._run(statement.returning(_responses.c.id)))

    def delete_expired(self) -> None:
        self._run(*(table.delete().where(table.c.expires_at <= time.time()) for table in (_responses, _items)))

    def _run(self, *statements: Any) -> list[Any]:
        if not self._is_open:
            self._open()
        with self._engine.begin() as connection:
            *_, result = [connection.execute(statement) for statement in statements]
            return list(result) if result.returns_rows else []

    def _open(self) -> None:
        if self.is_local:
            file = Path(self._url.database or "")
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch(mode=0o600)
        try:
            self._create_tables()
        except DBAPIError as error:
            if error.statement is None:  # it did not even connect
                raise
            time.sleep(0.2)  # another replica may be creating them
            self._create_tables()
        if self.is_local:
            # Readers, such as a backup, then block no write. The file keeps the mode, so a later start may set it.
            with suppress(OperationalError), self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        self._is_open = True

    def _create_tables(self) -> None:
        with self._engine.begin() as connection:
            _format.create(connection, checkfirst=True)
            version = connection.scalar(sql.select(sql.func.max(_format.c.version)))
            if version is None:
                _tables.create_all(connection)
                connection.execute(_format.insert().values(version=FORMAT_VERSION))
            elif version > FORMAT_VERSION:
                raise NewerFormat(f"its format is version {version}, and this raygate reads up to {FORMAT_VERSION}")


def _key(id: str) -> str:
    """An upstream's id may be long, and PostgreSQL would raise on a client's NUL."""
    return id if len(id) <= 64 and id.isprintable() else hashlib.sha256(id.encode()).hexdigest()


def _is_alive() -> Any:
    return (_responses.c.expires_at > time.time()) & (sql.func.length(_responses.c.record) > 0)
