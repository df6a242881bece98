"""These keep the hashes of conversations' recent turns, and work out each new turn's cache miss. Every call blocks."""

import time
from collections.abc import Collection, Sequence

import sqlalchemy as sql
from msgspec import msgpack

from deployments.store.tables import insert, turns
from gateway.explain.misses import EndedTurn, SeenTurn, miss_of
from gateway.explain.story import CacheMiss

# No busy engine keeps a prefix for this long, so a later turn would have missed in any case.
KEPT_S = 6 * 3600
_IDS_AT_ONCE = 5000
_DELETED_AT_ONCE = 5000

_decode = msgpack.Decoder(SeenTurn).decode


def add(connection: sql.Connection, ended: Sequence[EndedTurn]) -> list[CacheMiss | None]:
    """Keep the turns, and return the miss of each."""
    if not ended:
        return []
    known = find(connection, {anchor for turn in ended for anchor in turn.anchors})
    added: dict[str, SeenTurn] = {}
    misses = []
    for turn in ended:
        misses.append(miss_of(turn, [known[anchor] for anchor in turn.anchors if anchor in known]))
        known[turn.anchors[0]] = turn.seen
        added[turn.anchors[0]] = turn.seen
        if turn.id_of_reply:
            added[turn.id_of_reply] = turn.seen

    statement = insert(connection, turns)
    newer = {"time": statement.excluded.time, "data": statement.excluded.data}
    # All writers take the rows in one order, so that two cannot deadlock.
    rows = [{"id": id, "time": added[id].read_at, "data": msgpack.encode(added[id])} for id in sorted(added)]
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=newer), rows)
    return misses


def find(connection: sql.Connection, ids: Collection[str]) -> dict[str, SeenTurn]:
    wanted = list(ids)
    found = {}
    for start in range(0, len(wanted), _IDS_AT_ONCE):
        is_wanted = turns.c.id.in_(wanted[start : start + _IDS_AT_ONCE])
        for id, data in connection.execute(sql.select(turns.c.id, turns.c.data).where(is_wanted)):
            found[id] = _decode(data)
    return found


def delete_older_than(connection: sql.Connection, moment: float) -> bool:
    """Delete some turns that are older than `moment` or have expired, and return whether more may be left."""
    is_old = turns.c.time < max(moment, time.time() - KEPT_S)
    # A row that a writer holds is about to be renewed, and waiting for it could deadlock.
    some = sql.select(turns.c.id).where(is_old).limit(_DELETED_AT_ONCE).with_for_update(skip_locked=True)
    return connection.execute(turns.delete().where(turns.c.id.in_(some))).rowcount >= _DELETED_AT_ONCE
