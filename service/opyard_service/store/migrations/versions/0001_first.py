"""The first schema."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    state = op.create_table("opyard_state", Column("revision", BigInteger, nullable=False))
    op.bulk_insert(state, [{"revision": 0}])
    op.create_table(
        "opyard_records",
        Column("name", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("kernel", Text, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("op_version", Integer, nullable=False),
        Column("definition", Text, nullable=False),
        Column("is_current", Boolean, nullable=False),
        Column("disabled", Text),
        Column("author", Text, nullable=False),
        Column("created", Text, nullable=False),
        Column("revision", BigInteger, nullable=False),
    )
    op.create_table(
        "opyard_history",
        Column("revision", BigInteger, primary_key=True, autoincrement=False),
        Column("name", Text, nullable=False, index=True),
        Column("kind", Text, nullable=False),
        Column("kernel", Text, nullable=False),
        Column("version", Integer, nullable=False),
        Column("action", Text, nullable=False),
        Column("author", Text, nullable=False),
        Column("at", Text, nullable=False),
        Column("content", Text, nullable=False),
    )
    op.create_table(
        "opyard_chunks",
        Column("digest", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "opyard_uses",
        Column("revision", BigInteger, primary_key=True),
        Column("digest", Text, primary_key=True, index=True),
    )
    op.create_table(
        "opyard_tokens",
        Column("digest", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("scopes", Text, nullable=False),
        Column("namespaces", Text),
        Column("author", Text, nullable=False),
        Column("created", Text, nullable=False),
        Column("revoked", Text),
    )
