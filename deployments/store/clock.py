"""The nodes' clocks may differ, so whatever one node writes and another compares goes by the database's clock."""

import time

import sqlalchemy as sql


def now(connection: sql.Connection) -> sql.ColumnElement[float]:
    """Return the Unix time as part of a statement. SQLite has only one node, whose clock will do."""
    if connection.dialect.name == "sqlite":
        return sql.literal(time.time(), sql.Double)
    # Unlike `clock_timestamp`, this is constant within a statement, so an index can be searched for it.
    return sql.cast(sql.extract("epoch", sql.func.statement_timestamp()), sql.Double)
