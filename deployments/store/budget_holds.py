"""Each ingress has a row that says what it has set aside of keys' budgets. Every call blocks."""

from collections.abc import Mapping

import sqlalchemy as sql
from msgspec import json

from deployments.store.clock import now
from deployments.store.tables import budget_holds, insert, lock
from gateway.usage.accounts import Hold

Holds = dict[str, Hold]  # by account, which is a key's name and a unit

_LOCK = 7
_SILENCE_S = 15


def of_others(connection: sql.Connection, holder: str, frees_silent: bool) -> dict[str, Holds]:
    """Return the holds of every other ingress. None of them can change until this transaction ends.

    With `frees_silent`, an ingress that has long been silent is taken for dead, and its holds are deleted.
    """
    lock(connection, _LOCK)
    is_other = budget_holds.c.id != holder
    if frees_silent:
        is_silent = budget_holds.c.renewed_at < now(connection) - _SILENCE_S
        connection.execute(budget_holds.delete().where(is_other, is_silent))
    rows = connection.execute(budget_holds.select().where(is_other))
    return {row.id: json.decode(row.holds, type=Holds) for row in rows}


def exists(connection: sql.Connection, holder: str) -> bool:
    query = sql.select(budget_holds.c.id).where(budget_holds.c.id == holder)
    return connection.scalar(query) is not None


def put(connection: sql.Connection, holder: str, holds: Mapping[str, Hold]) -> None:
    values = {"renewed_at": now(connection), "holds": json.encode(holds)}
    statement = insert(connection, budget_holds).values(id=holder, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=values))


def delete(connection: sql.Connection, holder: str) -> None:
    lock(connection, _LOCK)
    connection.execute(budget_holds.delete().where(budget_holds.c.id == holder))
