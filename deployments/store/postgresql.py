"""This module connects to PostgreSQL, and begins transactions there. Every call blocks.

It all works behind PgBouncer in transaction mode, where each transaction may get another session. So no statement is
prepared, and a transaction brings its own timeouts. Nor can TCP tell there that the far end is gone, since the pooler
goes on acknowledging.
"""

import math
import time
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sql
from psycopg.abc import PQGen
from sqlalchemy.exc import SQLAlchemyError

from deployments.store.deadlines import Deadlines

Result = TypeVar("Result")

_WRITER = "raygate write"  # a session has this `application_name` while it is in one of our writes
_IDLE_READ_S = 60  # a read holds no lock that another call waits for, and may have much to unpack
_MIGRATION_S = 3600
_IDLE_MIGRATION_S = 15
# With these, the server frees the idle connections of an ingress that has vanished.
_SERVER_KEEPALIVE = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5"
_END_STALLED_WRITES = sql.text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND application_name = :writer
    AND xact_start IS NOT NULL AND wait_event IN ('ClientRead', 'ClientWrite')
    AND extract(epoch FROM statement_timestamp() - state_change) > :idle_s
""")


class _Silence(Exception):
    """The server has sent and taken nothing for too long."""


class _Connection(psycopg.Connection[Any]):
    """This connection breaks if it waits in silence for too long. psycopg's own would wait for ever."""

    silence_s: float

    def wait(self, gen: PQGen[Result], *args: Any, **kwargs: Any) -> Result:
        try:
            return super().wait(_until_silent(gen, self.silence_s), *args, **kwargs)
        except _Silence:
            self.pgconn.finish()
            raise psycopg.OperationalError("it does not answer") from None


class Postgresql:
    """This has the pool of connections to one database."""

    def __init__(self, url: sql.URL, deadlines: Deadlines, connections: int) -> None:
        self._deadlines = deadlines
        self._searched_at = 0.0  # for stalled writes
        self.engine = sql.create_engine(
            url, pool_size=connections, pool_timeout=deadlines.connect_s, pool_pre_ping=True, hide_parameters=True
        )
        sql.event.listen(self.engine, "do_connect", self._connect)
        sql.event.listen(self.engine, "checkin", self._reset_silence)

    def begin(self, connection: sql.Connection, writes: bool) -> None:
        """Begin a transaction and set its timeouts in one message, so that it never exists without them."""
        deadlines = self._deadlines
        if writes:
            opening = f"BEGIN; SET LOCAL application_name = '{_WRITER}'"
            idle_s = deadlines.idle_s
        else:
            opening = "BEGIN ISOLATION LEVEL REPEATABLE READ"
            idle_s = _IDLE_READ_S
        connection.exec_driver_sql(f"{opening}; {_timeouts(deadlines.lock_s, deadlines.statement_s, idle_s)}")

    def allow_migration(self, connection: sql.Connection) -> None:
        """Give this transaction the time to migrate a large store, or to wait while another does."""
        own = connection.connection.driver_connection
        assert isinstance(own, _Connection)
        own.silence_s = _MIGRATION_S
        connection.exec_driver_sql(_timeouts(_MIGRATION_S, _MIGRATION_S, _IDLE_MIGRATION_S))
        connection.exec_driver_sql("SET LOCAL application_name = 'raygate migration'")

    def end_stalled_writes(self) -> None:
        """End the writes of an ingress that has vanished in the middle of a statement, and so free their locks.

        PostgreSQL takes such a session neither for idle nor for busy, so none of its timeouts would end it.
        """
        if time.monotonic() - self._searched_at < self._deadlines.idle_s / 5:
            return
        self._searched_at = time.monotonic()
        with suppress(SQLAlchemyError), self.engine.begin() as connection:
            self.begin(connection, writes=False)
            connection.execute(_END_STALLED_WRITES, {"writer": _WRITER, "idle_s": self._deadlines.idle_s})

    def _connect(self, dialect: object, record: object, arguments: list[Any], given: dict[str, Any]) -> _Connection:
        deadlines = self._deadlines
        options: dict[str, Any] = given | {
            "autocommit": True,  # since `begin` does the beginning
            "prepare_threshold": None,
            "connect_timeout": math.ceil(deadlines.connect_s),
            "tcp_user_timeout": _in_ms(deadlines.idle_s),
            "keepalives_idle": math.ceil(deadlines.idle_s / 2),
            "keepalives_interval": 1,
        }
        connection = _Connection.connect(*arguments, **options)
        connection.silence_s = deadlines.silence_s
        connection.execute(_SERVER_KEEPALIVE)
        return connection

    def _reset_silence(self, connection: _Connection | None, record: object) -> None:
        if connection is not None:
            connection.silence_s = self._deadlines.silence_s


def _until_silent(steps: PQGen[Result], silence_s: float) -> PQGen[Result]:
    """Pass on the steps of one exchange. psycopg resumes them several times a second, even if nothing is ready."""
    heard_at = time.monotonic()
    try:
        wanted = next(steps)
        while True:
            ready = yield wanted
            if ready:
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > silence_s:
                raise _Silence
            wanted = steps.send(ready)
    except StopIteration as end:
        result: Result = end.value
        return result


def _timeouts(lock_s: float, statement_s: float, idle_s: float) -> str:
    seconds = {
        "lock_timeout": lock_s,
        "statement_timeout": statement_s,
        "idle_in_transaction_session_timeout": idle_s,
        "tcp_user_timeout": idle_s,
    }
    return "; ".join(f"SET LOCAL {name} = {_in_ms(value)}" for name, value in seconds.items())


def _in_ms(seconds: float) -> int:
    return math.ceil(1000 * seconds)
