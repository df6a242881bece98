"""`Database` connects to SQLite or PostgreSQL, migrates it, and runs transactions. Every call blocks."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import platformdirs
import sqlalchemy as sql
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from deployments.store import captures, objects, receipts, records, tables, upstream_ids
from deployments.store.deadlines import Deadlines
from deployments.store.failures import Failure, failure_of
from deployments.store.migrations import migrate
from deployments.store.records import ANY_SIZE, Packed
from deployments.store.tables import FORMAT_VERSION
from gateway.access.keys import PYTHON, Key
from gateway.protocols.responses.stored import Record

if TYPE_CHECKING:
    from deployments.store.postgresql import Postgresql

Result = TypeVar("Result")

_SQLITE_WAIT_S = 4
_PATIENT = Deadlines(lock_s=8)  # for a caller that does not try again, as the store does
_MIGRATION_LOCK = 0


class NewerFormat(Exception):
    """A later release has written the database, so this one must not touch it."""


class Database:
    """The database is opened, and migrated if need be, by the first transaction that reaches it."""

    def __init__(
        self, url: str | None, keeps_expiry: bool = False, deadlines: Deadlines = _PATIENT, connections: int = 5
    ) -> None:
        self._keeps_expiry = keeps_expiry
        self._is_open = False
        self._writing = threading.Lock()

        full_url = _full_url(url)
        self.is_local = full_url.drivername == "sqlite"
        self.file: Path | None = None
        self._server: Postgresql | None = None
        if self.is_local:
            self.file = Path(full_url.database or "")
            self._engine = _sqlite_engine(full_url, connections)
        else:
            from deployments.store import postgresql  # here, so that a gateway with SQLite does not load the driver

            self._server = postgresql.Postgresql(full_url, deadlines, connections)
            self._engine = self._server.engine

    def read(self, work: Callable[[sql.Connection], Result]) -> Result:
        """Run `work`, which sees the database as it was at one moment."""
        self._open()
        with self._transaction(writes=False) as connection:
            return work(connection)

    def write(self, work: Callable[[sql.Connection], Result]) -> Result:
        self._open()
        with self._transaction(writes=True) as connection:
            return work(connection)

    def put(self, record: Record, ttl_s: float) -> bool:
        packed = Packed(record)
        stored = self.write(lambda connection: records.put(connection, packed, ttl_s))
        return stored is not records.Stored.NEVER

    def get(
        self, ids: Collection[str], items: Collection[str] = (), body_bytes: int = ANY_SIZE, key: Key = PYTHON
    ) -> dict[str, Record]:
        return self.read(lambda connection: records.get(connection, ids, items, body_bytes, key))

    def delete(self, id: str) -> bool:
        return self.write(lambda connection: records.delete(connection, id))

    def delete_expired(self) -> bool:
        return self.write(delete_some_expired)

    def close_idle_connections(self) -> None:
        """Free the server's places for connections. A later transaction connects anew."""
        if self._server:
            self._engine.dispose()

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[sql.Connection]:
        # SQLite's own wait for its one writer sleeps and is not fair, so this process's threads queue here first.
        has_turn = False
        if writes and self.is_local:
            has_turn = self._writing.acquire(timeout=_SQLITE_WAIT_S)
        try:
            with self._engine.begin() as connection:
                if self._server:
                    self._server.begin(connection, writes)
                else:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        except SQLAlchemyError as error:
            if self._server and failure_of(error) is Failure.LOCKED:
                self._server.end_stalled_writes()
            raise
        finally:
            if has_turn:
                self._writing.release()

    def _open(self) -> None:
        if self._is_open:
            return
        if self.file:
            self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.file.touch(mode=0o600)
        self._migrate_if_older()
        if self.is_local:
            # Readers, such as a backup, then block no write. The file keeps the mode, so a later start may set it.
            with suppress(OperationalError), self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        self._is_open = True

    def _migrate_if_older(self) -> None:
        with self._transaction(writes=False) as connection:
            if _version(connection) == FORMAT_VERSION:
                return
        with self._transaction(writes=True) as connection:
            if self._server:
                self._server.allow_migration(connection)
            tables.lock(connection, _MIGRATION_LOCK)
            if _version(connection) < FORMAT_VERSION:  # another replica may have been sooner
                migrate(connection, self._keeps_expiry)


def delete_some_expired(connection: sql.Connection) -> bool:
    """Delete some of what has expired, so that other writers get their turn. Return whether more may be left."""
    has_more = [kind.delete_expired(connection) for kind in (upstream_ids, receipts, objects, records, captures)]
    return any(has_more)


def _full_url(given: str | None) -> sql.URL:
    """Return the configured URL or the default one, with any SQLite path made absolute."""
    if given:
        url = sql.make_url(given)
    else:
        url = sql.URL.create("sqlite", database=str(platformdirs.user_data_path("raygate") / "responses.db"))
    if url.drivername != "sqlite":
        return url
    file = Path(url.database or "").expanduser().absolute()
    return url.set(database=str(file))


def _sqlite_engine(url: sql.URL, connections: int) -> sql.Engine:
    # We begin transactions ourselves, since the driver would begin none for DDL.
    options = {"timeout": _SQLITE_WAIT_S, "isolation_level": None}
    engine = sql.create_engine(
        url, connect_args=options, pool_size=connections, pool_pre_ping=True, hide_parameters=True
    )
    sql.event.listen(engine, "connect", _overwrite_what_is_deleted)
    return engine


def _overwrite_what_is_deleted(connection: Any, _: object) -> None:
    """Have SQLite zero a deleted row's bytes, which it otherwise leaves in the file unless it was built not to."""
    connection.execute("PRAGMA secure_delete=ON")


def _version(connection: sql.Connection) -> int:
    """Return the version of the database's format, which is 0 for an empty database."""
    if not sql.inspect(connection).has_table(tables.format.name):
        return 0
    version: int = connection.scalar(sql.select(sql.func.max(tables.format.c.version))) or 0
    if version > FORMAT_VERSION:
        raise NewerFormat(f"its format is version {version}, and this raygate reads up to {FORMAT_VERSION}")
    return version
