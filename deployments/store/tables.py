"""These tables are the store's format as it is now. `migrations` creates them.

Times are Unix seconds. A `record` or `data` column is compressed with zlib unless its table says otherwise, and holds
bytes because PostgreSQL's text and JSON types refuse NUL.
An id that is too long for its column is stored as its hash: see `key_for`.
Alembic keeps one more table, `raygate_alembic`.
"""

import hashlib
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

# Any change but an optional field in JSON raises this, and brings a migration and a sample under tests/store/formats.
FORMAT_VERSION = 6

metadata = sql.MetaData()
_ID = sql.String(64)
_FIRST_LOCK = 0x72617967_00000000  # it starts with "rayg", to stay apart from other programs' locks
_DELETED_AT_ONCE = 2000

# Its one row has the format's version.
format = sql.Table(
    "raygate_format", metadata, sql.Column("version", sql.Integer, primary_key=True, autoincrement=False)
)

# A row is a finished response. Its `record` is a JSON object with these members:
# - `response`, with null in place of its instructions and tools
# - `owner`, which is its key's id
# - `history` and `shared`, which name the last segment of its input, and of its instructions and tools
# A row from format 1 has its whole history in `input` instead.
#
# A response that is deleted, or whose id an upstream has used twice, keeps its row with an empty `record` until it
# expires. That stops the id from being used for yet another conversation.
responses = sql.Table(
    "raygate_responses",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
    sql.Column("record", sql.LargeBinary, nullable=False),
    # This is empty for no key. It is null in a row from an older format, whose owner is only in its record.
    sql.Column("owner", _ID),
    # This is what the row counts for in its owner's total, unless its record is empty. Older formats left it null.
    sql.Column("size", sql.BigInteger),
)

# The sum of an owner's rows is the size of its responses and their segments, in bytes.
response_sizes = sql.Table(
    "raygate_response_sizes",
    metadata,
    sql.Column("owner", _ID, primary_key=True),
    sql.Column("slot", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("size", sql.BigInteger, nullable=False),
)

# A row says which response holds an upstream's output item. Our own items need none, since their ids say so.
items = sql.Table(
    "raygate_items",
    metadata,
    sql.Column("id", _ID, nullable=False, index=True),
    sql.Column("response_id", _ID, nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
)

# A row is a run of a list's values as a JSON array, and names the segment before it. Its id is a hash of the owner and
# of the list up to its end, so the turns of a conversation share their segments.
segments = sql.Table(
    "raygate_segments",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("parent", _ID, index=True),
    sql.Column("data", sql.LargeBinary, nullable=False),
    # This says whose total it counts in. Older formats left it null.
    sql.Column("owner", _ID),
)

# A row names the last segment of a list that a response uses. A segment is deleted with its last user.
segment_uses = sql.Table(
    "raygate_segment_uses",
    metadata,
    sql.Column("response_id", _ID, nullable=False, index=True),
    sql.Column("segment", _ID, nullable=False, index=True),
)

# A row is a conversation, a file, a batch or a background response. `key` is its key's id, `state` is plain JSON,
# and `worker` and `leased_until` are its lease.
objects = sql.Table(
    "raygate_objects",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("kind", _ID, nullable=False),
    sql.Column("label", _ID, nullable=False),
    sql.Column("key", _ID, nullable=False),
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
    sql.Column("size", sql.BigInteger, nullable=False),
    sql.Column("state", sql.LargeBinary, nullable=False),
    sql.Column("worker", _ID),
    sql.Column("leased_until", sql.Double, index=True),
    sql.Column("cancelled_at", sql.Double),
    sql.Column("is_inheritable", sql.Boolean),
    sql.Index("ix_raygate_objects_key", "key", "kind", "created_at"),
)

# A row is a numbered piece of an object, such as an item, an event, a line, or 256 KiB of a file.
parts = sql.Table(
    "raygate_parts",
    metadata,
    sql.Column("object_id", _ID, primary_key=True),
    sql.Column("series", _ID, primary_key=True),
    sql.Column("position", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("name", _ID, nullable=False),
    sql.Column("size", sql.BigInteger, nullable=False),
    sql.Column("data", sql.LargeBinary, nullable=False),
)

# A row says which key from a flag has inherited a name that older formats used.
heirs = sql.Table(
    "raygate_heirs", metadata, sql.Column("name", _ID, primary_key=True), sql.Column("heir", _ID, nullable=False)
)

# A row's id is a hash of a key's id, an upstream's host, and an id that the upstream made for that key.
upstream_ids = sql.Table(
    "raygate_upstream_ids",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
)

# A row says that a write has committed or, if it is void, that the write has not and never will.
receipts = sql.Table(
    "raygate_receipts",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
    sql.Column("is_void", sql.Boolean, nullable=False),
)

# A row has what one ingress replica has set aside of keys' budgets, as plain JSON. It goes when its replica stops.
budget_holds = sql.Table(
    "raygate_budget_holds",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("renewed_at", sql.Double, nullable=False),
    sql.Column("holds", sql.LargeBinary, nullable=False),
)

# A row is a key that was made in the store, or a JWT's subject: see `StoredKey`. `settings` and `secrets` are plain
# JSON, and the latter has only hashes. A revoked key keeps its row, so that every ingress learns of that.
keys = sql.Table(
    "raygate_keys",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("kind", _ID, nullable=False),
    sql.Column("name", sql.Text, nullable=False, index=True),
    sql.Column("settings", sql.LargeBinary, nullable=False),
    sql.Column("secrets", sql.LargeBinary, nullable=False),
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Column("created_by", sql.Text, nullable=False),
    sql.Column("is_revoked", sql.Boolean, nullable=False),
    sql.Column("revision", sql.BigInteger, nullable=False, index=True),
    sql.Column("changed_at", sql.Double, nullable=False),
)

# A row says who has created, rotated or revoked a key. `details` is plain JSON.
key_changes = sql.Table(
    "raygate_key_changes",
    metadata,
    sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("time", sql.Double, nullable=False),
    sql.Column("key_id", _ID, nullable=False),
    sql.Column("name", sql.Text, nullable=False, index=True),
    sql.Column("action", _ID, nullable=False),
    sql.Column("author", sql.Text, nullable=False),
    sql.Column("details", sql.LargeBinary, nullable=False),
)


def _sums() -> list[sql.Column[Any]]:
    counts = ("requests", "failures", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
    columns: list[sql.Column[Any]] = [sql.Column(name, sql.BigInteger, nullable=False) for name in counts]
    audio = sql.Column("audio_seconds", sql.Double, nullable=False, server_default="0")
    return [*columns, sql.Column("cost", sql.Double, nullable=False), audio]


def _daily(name: str, *groups: str) -> sql.Table:
    keys = [sql.Column(group, sql.Text, primary_key=True) for group in groups]
    return sql.Table(name, metadata, *keys, *_sums(), sqlite_with_rowid=False)


# A row is one request's usage. An empty `model`, `end_user` or `team` means none.
usage = sql.Table(
    "raygate_usage",
    metadata,
    sql.Column("time", sql.Double, nullable=False, index=True),
    sql.Column("request_id", sql.Text, nullable=False, index=True),
    sql.Column("key", sql.Text, nullable=False),
    sql.Column("day", sql.Text, nullable=False),
    sql.Column("model", sql.Text, nullable=False),
    sql.Column("end_user", sql.Text, nullable=False),
    sql.Column("backend", sql.Text, nullable=False),
    sql.Column("outcome", sql.Text, nullable=False),
    sql.Column("status", sql.Integer, nullable=False),
    *_sums(),
    sql.Column("estimated", sql.Boolean, nullable=False),
    sql.Column("first_token_s", sql.Double),
    sql.Column("total_s", sql.Double, nullable=False),
    sql.Column("team", sql.Text, nullable=False, server_default=""),
    # This tells apart keys that have had one name. Older formats left it empty, when a key's id was its name.
    sql.Column("key_id", sql.Text, nullable=False, server_default=""),
    # This is a `Story` as MessagePack. Older formats left it null. The next two repeat its cache miss, for searches.
    sql.Column("story", sql.LargeBinary),
    sql.Column("miss_reason", sql.Text, nullable=False, server_default=""),
    sql.Column("missed_tokens", sql.BigInteger, nullable=False, server_default="0"),
)

# These two hold the daily sums of those rows. Budgets and most reports read the first, whose size does not depend on
# what clients send.
usage_days = _daily("raygate_usage_days", "key_id", "day", "model", "team", "key")
usage_users = _daily("raygate_usage_users", "day", "key_id", "model", "end_user", "team", "key")
# Teams' budgets read this one, whose size does not depend on how many keys they have.
usage_teams = _daily("raygate_usage_teams", "team", "day")

# A row has the last batch of usage that one ingress replica wrote, so that a repeated write counts once.
usage_writers = sql.Table(
    "raygate_usage_writers",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("batch", sql.BigInteger, nullable=False),
    sql.Column("time", sql.Double, nullable=False),
)

# A row has the hashes of a recent prompt: a `SeenTurn` as plain MessagePack.
turns = sql.Table(
    "raygate_turns",
    metadata,
    sql.Column("id", _ID, primary_key=True),
    sql.Column("time", sql.Double, nullable=False, index=True),
    sql.Column("data", sql.LargeBinary, nullable=False),
)

# A row describes a capture. The `Capture` itself is JSON in the next table, so that a search reads only short rows.
captures = sql.Table(
    "raygate_captures",
    metadata,
    sql.Column("position", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("size", sql.BigInteger, nullable=False),
    sql.Column("time", sql.Double, nullable=False, index=True),
    sql.Column("expires_at", sql.Double, nullable=False, index=True),
    sql.Column("request_id", sql.Text, nullable=False, index=True),
    sql.Column("key_id", sql.Text, nullable=False),
    sql.Column("key", sql.Text, nullable=False),
    sql.Column("team", sql.Text, nullable=False),
    sql.Column("model", sql.Text, nullable=False),
    sql.Column("is_finished", sql.Boolean, nullable=False),
    sql.Index("ix_raygate_captures_key_id", "key_id", "position"),
)
capture_data = sql.Table(
    "raygate_capture_data",
    metadata,
    sql.Column("position", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("data", sql.LargeBinary, nullable=False),
)


def key_for(id: str) -> str:
    """Return an id as it is stored. An upstream's may be too long, and PostgreSQL would raise on a client's NUL."""
    if len(id) <= 64 and id.isprintable():
        return id
    return hashlib.sha256(id.encode()).hexdigest()


def insert(connection: sql.Connection, table: sql.Table) -> Any:
    """Return an INSERT that can say what to do on a conflict."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    return postgresql.insert(table)


def insert_new(connection: sql.Connection, table: sql.Table) -> Any:
    """Return an INSERT that passes over a row which is there already."""
    return insert(connection, table).on_conflict_do_nothing()


def delete_some_expired(connection: sql.Connection, id: sql.Column[str], moment: sql.ColumnElement[float]) -> bool:
    """Delete rows of `id`'s table that had expired by then, and return whether more may be left.

    One statement for a long backlog would never end within its timeout.
    """
    is_expired = id.table.c.expires_at <= moment
    some = sql.select(id).where(is_expired).limit(_DELETED_AT_ONCE)
    deleted = connection.execute(id.table.delete().where(id.in_(some), is_expired))
    return deleted.rowcount >= _DELETED_AT_ONCE


def lock(connection: sql.Connection, number: int, is_shared: bool = False) -> None:
    """Take a lock until the transaction ends. SQLite needs none, since it has one writer at a time."""
    if connection.dialect.name == "sqlite":
        return
    take = sql.func.pg_advisory_xact_lock_shared if is_shared else sql.func.pg_advisory_xact_lock
    connection.execute(sql.select(take(_FIRST_LOCK + number)))
