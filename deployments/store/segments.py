"""Segments store lists that share their starts, as the turns of a conversation do. Every call blocks.

A segment holds a run of a list's values and names the segment before it. Its id is a hash of the whole list up to its
end, so a longer list finds it again, whether the client resent the history or named a previous response.
"""

import zlib
from collections import Counter
from collections.abc import Collection
from hashlib import blake2b
from typing import Any, NamedTuple

import sqlalchemy as sql

from deployments.store.tables import insert_new, lock, segment_uses, segments
from gateway.protocols.common.json_slices import dump_in_slices

_LOCK = 1  # releasing must exclude writing, which may be about to use the segment
_MOST_SOUGHT = 4096  # a list that is longer than a stored one by more than this many values shares nothing with it
ROW_BYTES = 300  # about what a row takes beside its data, with its indexes and the rows that name it


class HashedList(NamedTuple):
    """This is a list made ready for `put`."""

    texts: list[bytes]  # each value's JSON
    ends: list[str]  # for each value, the id of a segment that would end with it
    owner: str  # empty for no key

    @property
    def last_id(self) -> str | None:
        """Return the id by which `get` finds the whole list. An empty list has none."""
        if not self.ends:
            return None
        return self.ends[-1]


def hashed(values: list[Any], owner: str | None) -> HashedList:
    """Encode and hash a list. The owner is part of every hash, so two owners share nothing."""
    texts = [dump_in_slices(value) for value in values]
    digest = blake2b(dump_in_slices([owner]), digest_size=16)
    ends = []
    for text in texts:
        digest.update(text + b"\n")
        ends.append(digest.hexdigest())
    return HashedList(texts, ends, owner or "")


def put(connection: sql.Connection, response_id: str, values: HashedList, may_change: Collection[int] = ()) -> int:
    """Store the part of a list that is not stored yet, and note that the response uses it. Return its size.

    `may_change` has the positions whose values may differ in the next list. A segment ends before the first new one of
    those, or the next list could not share it.
    """
    if not values.ends:
        return 0
    lock(connection, _LOCK, is_shared=True)

    start = _stored_length(connection, values)
    cut = min((position for position in may_change if position >= start), default=start)
    size = _put_segment(connection, values, start, cut)
    size += _put_segment(connection, values, cut, len(values.ends))
    connection.execute(segment_uses.insert(), {"response_id": response_id, "segment": values.last_id})
    return size


def get(connection: sql.Connection, last_id: str | None) -> list[bytes]:
    """Return the compressed JSON of each of a list's segments, from the first. Raise KeyError if one is missing."""
    if last_id is None:
        return []
    chain = sql.select(segments.c.id, segments.c.parent).where(segments.c.id == last_id).cte(recursive=True)
    parents = sql.select(segments.c.id, segments.c.parent).join(chain, segments.c.id == chain.c.parent)
    chain = chain.union(parents)
    rows = {row.id: row for row in connection.execute(segments.select().join(chain, segments.c.id == chain.c.id))}

    newest_first = []
    segment_id = last_id
    while segment_id:
        row = rows.pop(segment_id)
        newest_first.append(row.data)
        segment_id = row.parent
    return newest_first[::-1]


def release(connection: sql.Connection, response_ids: Collection[str]) -> Counter[str]:
    """Delete the segments that only these responses have used. Return the size that each owner has freed."""
    lock(connection, _LOCK)
    delete_uses = segment_uses.delete().where(segment_uses.c.response_id.in_(response_ids))
    candidates = set(connection.scalars(delete_uses.returning(segment_uses.c.segment)))

    child = segments.alias()
    is_used = sql.exists().where(segment_uses.c.segment == segments.c.id)
    has_child = sql.exists().where(child.c.parent == segments.c.id)
    freed: Counter[str] = Counter()
    # Deleting a segment may leave its parent unused in turn.
    while candidates:
        delete_unused = segments.delete().where(segments.c.id.in_(candidates), ~(is_used | has_child))
        deleted = delete_unused.returning(segments.c.parent, segments.c.owner, sql.func.length(segments.c.data))
        candidates = set()
        for parent, owner, length in connection.execute(deleted):
            if parent:
                candidates.add(parent)
            if owner is not None:
                freed[owner] += length + ROW_BYTES
    return freed


def _stored_length(connection: sql.Connection, values: HashedList) -> int:
    """Return how many of the list's first values are stored already."""
    sought = values.ends[-_MOST_SOUGHT:]
    stored = set(connection.scalars(sql.select(segments.c.id).where(segments.c.id.in_(sought))))
    for length in range(len(values.ends), 0, -1):
        if values.ends[length - 1] in stored:
            return length
    return 0


def _put_segment(connection: sql.Connection, values: HashedList, start: int, end: int) -> int:
    """Store a segment, and return the size that this has added."""
    if start == end:
        return 0
    parent = None
    if start > 0:
        parent = values.ends[start - 1]
    text = b"[%b]" % b",".join(values.texts[start:end])
    data = zlib.compress(text, 1)
    row = {"id": values.ends[end - 1], "parent": parent, "data": data, "owner": values.owner}
    if connection.scalar(insert_new(connection, segments).returning(segments.c.id), row) is None:
        return 0
    return len(data) + ROW_BYTES
