"""The tables and their statements. Every call blocks."""

import time
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import platformdirs
import sqlalchemy as sql
from msgspec import json
from sqlalchemy.exc import DBAPIError

from gateway.protocols.responses.stored import Record

# A change to the tables or to Record raises this, and brings a migration and a sample under tests/store_formats.
FORMAT_VERSION = 1
_WAIT_S = 4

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

    def put(self, record: Record, ttl_s: float) -> None:
        packed = zlib.compress(json.encode(record), 1)
        self._run(_responses.insert().values(id=record.response["id"], expires_at=time.time() + ttl_s, record=packed))

    def get(self, ids: Collection[str]) -> dict[str, Record]:
        rows = self._run(sql.select(_responses.c.id, _responses.c.record).where(_alive(ids)))
        return {id: json.decode(zlib.decompress(packed), type=Record) for id, packed in rows}

    def delete(self, id: str) -> bool:
        return bool(self._run(_responses.delete().where(_alive([id])).returning(_responses.c.id)))

    def delete_expired(self) -> None:
        self._run(_responses.delete().where(_responses.c.expires_at <= time.time()))

    def _run(self, statement: Any) -> list[Any]:
        if not self._is_open:
            self._open()
        with self._engine.begin() as connection:
            result = connection.execute(statement)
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


def _alive(ids: Collection[str]) -> Any:
    # PostgreSQL would raise on a NUL, which no id of ours has.
    return _responses.c.id.in_([id for id in ids if "\0" not in id]) & (_responses.c.expires_at > time.time())
