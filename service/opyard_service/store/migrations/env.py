"""Alembic runs this, inside the transaction that `database` has begun."""

from alembic import context

from opyard_service.store.database import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
