"""A token may be limited in what it reads."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("opyard_tokens", Column("read_namespaces", Text))
