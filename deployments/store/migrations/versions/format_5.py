"""Format 5 adds the receipts of writes, and the sizes of responses.

Responses that are stored already stay uncounted, so that a large store migrates at once.
"""

import sqlalchemy as sql
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    id = sql.String(64)
    op.add_column("raygate_responses", sql.Column("size", sql.BigInteger))
    op.add_column("raygate_segments", sql.Column("owner", id))
    op.create_table(
        "raygate_response_sizes",
        sql.Column("owner", id, primary_key=True),
        sql.Column("slot", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("size", sql.BigInteger, nullable=False),
    )
    op.create_table(
        "raygate_receipts",
        sql.Column("id", id, primary_key=True),
        sql.Column("expires_at", sql.Double, nullable=False, index=True),
        sql.Column("is_void", sql.Boolean, nullable=False),
    )
    op.execute("DELETE FROM raygate_format")
    op.execute("INSERT INTO raygate_format VALUES (5)")
