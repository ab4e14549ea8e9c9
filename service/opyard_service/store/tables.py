"""The schema. A change here needs a migration, and its revision in `database.REVISIONS`."""

from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

state = Table("opyard_state", metadata, Column("revision", BigInteger, nullable=False))
"""One row. A writer updates it first, so writers take turns, across replicas too."""

records = Table(
    "opyard_records",
    metadata,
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

history = Table(
    "opyard_history",
    metadata,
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
"""Never trimmed. Replicas follow it, and it remembers the version numbers that have been used."""

chunks = Table(
    "opyard_chunks",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
"""The bytes of stored arrays, in little-endian C order."""

uses = Table(
    "opyard_uses",
    metadata,
    Column("revision", BigInteger, primary_key=True),
    Column("digest", Text, primary_key=True, index=True),
)
"""Which records, each known by its revision, keep which arrays."""

tokens = Table(
    "opyard_tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("scopes", Text, nullable=False),
    Column("namespaces", Text),
    Column("author", Text, nullable=False),
    Column("created", Text, nullable=False),
    Column("revoked", Text),
    Column("read_namespaces", Text),
)
