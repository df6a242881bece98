"""The store keeps a running total of each owner's responses, since summing millions of rows would be too slow.

A total is spread over several rows, so that an owner's writes seldom wait for each other. Every call blocks.
"""

import random
from collections.abc import Mapping

import sqlalchemy as sql

from deployments.store.tables import insert, response_sizes

_SLOTS = 16


def add(connection: sql.Connection, changes: Mapping[str, int]) -> None:
    """Add to each owner's total. A change is negative for what has been deleted."""
    if not changes:
        return
    slot = random.randrange(_SLOTS)
    # All writers take the rows in one order, so that two cannot deadlock.
    rows = [{"owner": owner, "slot": slot, "size": changes[owner]} for owner in sorted(changes)]
    statement = insert(connection, response_sizes)
    added = {"size": response_sizes.c.size + statement.excluded.size}
    connection.execute(statement.on_conflict_do_update(index_elements=["owner", "slot"], set_=added), rows)


def total_of(connection: sql.Connection, owner: str | None) -> int:
    query = sql.select(sql.func.sum(response_sizes.c.size)).where(response_sizes.c.owner == (owner or ""))
    return int(connection.scalar(query) or 0)
