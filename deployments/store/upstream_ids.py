"""The store remembers the ids that upstreams have made for keys. Every call blocks.

Each is kept as a hash of the key, the upstream and the id.
"""

from collections.abc import Collection

import sqlalchemy as sql

from deployments.store.clock import now
from deployments.store.tables import delete_some_expired, insert, upstream_ids


def add(connection: sql.Connection, digests: Collection[str], expires_at: float) -> None:
    renewing = insert(connection, upstream_ids).on_conflict_do_update(["id"], set_={"expires_at": expires_at})
    # All writers take the rows in one order, so that two cannot deadlock.
    connection.execute(renewing, [{"id": digest, "expires_at": expires_at} for digest in sorted(digests)])


def known_among(connection: sql.Connection, digests: Collection[str]) -> set[str]:
    return set(connection.scalars(sql.select(upstream_ids.c.id).where(upstream_ids.c.id.in_(digests))))


def delete_expired(connection: sql.Connection) -> bool:
    return delete_some_expired(connection, upstream_ids.c.id, now(connection))
