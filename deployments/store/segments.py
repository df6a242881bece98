"""Lists that share their starts, as the turns of a conversation do.

A segment holds a run of a list's values and names the segment before it. Its id is a hash of the whole list up to its
end, so a longer list finds it again, whether the client resent the history or named a previous response.
"""

import zlib
from collections.abc import Callable, Collection
from hashlib import blake2b
from typing import Any, NamedTuple

import sqlalchemy as sql

from deployments.store.tables import insert_new, lock, segment_uses, segments
from gateway.protocols.common.json_slices import dump_in_slices

_LOCK = 1  # pruning excludes writing, which may be about to use the segment
_MOST_SOUGHT = 4096  # a list that is longer by more than this many values shares nothing


class Hashed(NamedTuple):
    texts: list[bytes]
    ends: list[str]  # the id of a segment that ends with each value


def hashed(values: list[Any], owner: str | None) -> Hashed:
    """Two owners share nothing."""
    texts, digest, ends = [*map(dump_in_slices, values)], blake2b(dump_in_slices([owner]), digest_size=16), []
    for text in texts:
        digest.update(text + b"\n")
        ends.append(digest.hexdigest())
    return Hashed(texts, ends)


def put(connection: sql.Connection, user: str, given: Hashed, may_change: Callable[[int], bool]) -> None:
    """A segment ends before the first new value that `may_change` in the next list, or it could not be shared."""
    if not (ends := given.ends):
        return
    lock(connection, _LOCK, is_shared=True)
    known = set(connection.scalars(sql.select(segments.c.id).where(segments.c.id.in_(ends[-_MOST_SOUGHT:]))))
    start = next((place + 1 for place in reversed(range(len(ends))) if ends[place] in known), 0)
    middle = next(filter(may_change, range(start, len(ends))), start)
    for first, end in [(start, middle), (middle, len(ends))]:
        if first < end:
            data = zlib.compress(b"[%b]" % b",".join(given.texts[first:end]), 1)
            row = {"id": ends[end - 1], "parent": ends[first - 1] if first else None, "data": data}
            connection.execute(insert_new(connection, segments), row)
    connection.execute(segment_uses.insert(), {"response_id": user, "segment": ends[-1]})


def get(connection: sql.Connection, last: str | None) -> list[bytes]:
    """Each segment's compressed JSON, from the first. Raises KeyError if one is missing."""
    if last is None:
        return []
    chain = sql.select(segments.c.id, segments.c.parent).where(segments.c.id == last).cte(recursive=True)
    chain = chain.union(sql.select(segments.c.id, segments.c.parent).join(chain, segments.c.id == chain.c.parent))
    rows = {row.id: row for row in connection.execute(segments.select().join(chain, segments.c.id == chain.c.id))}
    found = []
    while last:
        found.append((row := rows.pop(last)).data)
        last = row.parent
    return found[::-1]


def release(connection: sql.Connection, users: Collection[str]) -> None:
    """Deletes the segments that only these responses have used."""
    lock(connection, _LOCK)
    mine = segment_uses.delete().where(segment_uses.c.response_id.in_(users)).returning(segment_uses.c.segment)
    loose, child = set(connection.scalars(mine)), segments.alias()
    is_used = sql.exists().where(segment_uses.c.segment == segments.c.id)
    is_used_or_extended = is_used | sql.exists().where(child.c.parent == segments.c.id)
    while loose:
        unused = segments.delete().where(segments.c.id.in_(loose), ~is_used_or_extended)
        loose = set(filter(None, connection.scalars(unused.returning(segments.c.parent))))
