"""Format 6 adds keys with the record of their changes, and captures.

Usage gets a team, a key's id, a length of audio and a story.
The daily sums are copied, since their primary keys change. The single records stay as they are.
"""

import sqlalchemy as sql
from alembic import op

revision = "6"
down_revision = "5"

_COUNTS = ("requests", "failures", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")


def upgrade() -> None:
    _add_keys()
    for name in ("team", "key_id"):
        op.add_column("raygate_usage", sql.Column(name, sql.Text, nullable=False, server_default=""))
    op.add_column("raygate_usage", _audio_seconds())
    _regroup("raygate_usage_days", "key_id", "day", "model", "team", "key")
    _regroup("raygate_usage_users", "day", "key_id", "model", "end_user", "team", "key")
    _create_daily("raygate_usage_teams", "team", "day")
    _add_stories()
    _add_captures()
    op.execute("DELETE FROM raygate_format")
    op.execute("INSERT INTO raygate_format VALUES (6)")


def _add_keys() -> None:
    id = sql.String(64)
    op.create_table(
        "raygate_keys",
        sql.Column("id", id, primary_key=True),
        sql.Column("kind", id, nullable=False),
        sql.Column("name", sql.Text, nullable=False, index=True),
        sql.Column("settings", sql.LargeBinary, nullable=False),
        sql.Column("secrets", sql.LargeBinary, nullable=False),
        sql.Column("created_at", sql.Double, nullable=False),
        sql.Column("created_by", sql.Text, nullable=False),
        sql.Column("is_revoked", sql.Boolean, nullable=False),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
        sql.Column("changed_at", sql.Double, nullable=False),
    )
    op.create_table(
        "raygate_key_changes",
        sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("time", sql.Double, nullable=False),
        sql.Column("key_id", id, nullable=False),
        sql.Column("name", sql.Text, nullable=False, index=True),
        sql.Column("action", id, nullable=False),
        sql.Column("author", sql.Text, nullable=False),
        sql.Column("details", sql.LargeBinary, nullable=False),
    )


def _audio_seconds() -> sql.Column[float]:
    return sql.Column("audio_seconds", sql.Double, nullable=False, server_default="0")


def _add_stories() -> None:
    op.add_column("raygate_usage", sql.Column("story", sql.LargeBinary))
    op.add_column("raygate_usage", sql.Column("miss_reason", sql.Text, nullable=False, server_default=""))
    op.add_column("raygate_usage", sql.Column("missed_tokens", sql.BigInteger, nullable=False, server_default="0"))
    op.create_index("ix_raygate_usage_request_id", "raygate_usage", ["request_id"])
    op.create_table(
        "raygate_turns",
        sql.Column("id", sql.String(64), primary_key=True),
        sql.Column("time", sql.Double, nullable=False, index=True),
        sql.Column("data", sql.LargeBinary, nullable=False),
    )


def _add_captures() -> None:
    op.create_table(
        "raygate_captures",
        sql.Column("position", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("size", sql.BigInteger, nullable=False),
        sql.Column("time", sql.Double, nullable=False, index=True),
        sql.Column("expires_at", sql.Double, nullable=False, index=True),
        sql.Column("request_id", sql.Text, nullable=False, index=True),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("key_id", "key", "team", "model")),
        sql.Column("is_finished", sql.Boolean, nullable=False),
        sql.Index("ix_raygate_captures_key_id", "key_id", "position"),
    )
    op.create_table(
        "raygate_capture_data",
        sql.Column("position", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("data", sql.LargeBinary, nullable=False),
    )


def _create_daily(name: str, *groups: str) -> None:
    op.create_table(
        name,
        *(sql.Column(group, sql.Text, primary_key=True) for group in groups),
        *(sql.Column(count, sql.BigInteger, nullable=False) for count in _COUNTS),
        sql.Column("cost", sql.Double, nullable=False),
        _audio_seconds(),
        sqlite_with_rowid=False,
    )


def _regroup(name: str, *groups: str) -> None:
    """Make a table of daily sums anew. Each of its rows was of a key in the config, whose id is its name."""
    op.execute(f"CREATE TABLE {name}_5 AS SELECT * FROM {name}")
    op.drop_table(name)
    _create_daily(name, *groups)
    columns = [f'"{column}"' for column in (*groups, *_COUNTS, "cost")]
    new_values = {'"key_id"': '"key"', '"team"': "''"}
    values = [new_values.get(column, column) for column in columns]
    op.execute(f"INSERT INTO {name} ({', '.join(columns)}) SELECT {', '.join(values)} FROM {name}_5")
    op.drop_table(f"{name}_5")
