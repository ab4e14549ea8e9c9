"""Opening a database, and bringing its schema up to date."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from opyard._errors import InvalidValue, Unavailable
from opyard_service.store import tables

REVISIONS = ("0001",)
"""Every schema so far, oldest first. Alembic is slow to import, so only a migration loads it."""
VERSION_TABLE = "opyard_schema"
MIGRATIONS = Path(__file__).with_name("migrations")

_BUSY_SECONDS = 600
_CONNECT_SECONDS = 10
_SCHEMA_LOCK = 0x6F7079617264  # "opyard"

_version = sa.Table(
    VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


class Database:
    def __init__(self, url: str) -> None:
        try:
            parsed = sa.make_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise InvalidValue("--database is a URL like postgresql://user@host/name.") from None
        self.name = parsed.set(query={}).render_as_string(hide_password=True)
        self.file: Path | None = None
        if parsed.get_backend_name() in ("postgres", "postgresql"):
            self._engine = _postgres(parsed)
        elif parsed.get_backend_name() == "sqlite" and parsed.database not in (
            None,
            "",
            ":memory:",
        ):
            self.file = Path(str(parsed.database))
            self._engine = _sqlite(self.file)
        else:
            raise InvalidValue(f"{self.name} is neither PostgreSQL nor an SQLite file.")

    @contextlib.contextmanager
    def transaction(self, *, writes: bool) -> Iterator[sa.Connection]:
        """A reader sees one moment throughout. A writer sees all that went before its turn."""
        try:
            with self._engine.connect() as connection, connection.begin():
                if self.file:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                elif not writes:
                    connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                yield connection
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            reason = " ".join(str(getattr(error, "orig", error)).split())
            raise Unavailable(f"The store at {self.name} failed: {reason}") from None

    def prepare(self, *, migrate: bool) -> str:
        """Make the schema current, and say what that took. An SQLite file is backed up first."""
        with self.transaction(writes=False) as connection:
            if self._revision(connection) == REVISIONS[-1]:
                return f"The store at {self.name} is up to date."
        with self.transaction(writes=True) as connection:
            if not self.file:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            found = self._revision(connection)
            if found is None:
                _create(connection)
                return f"Made a store at {self.name}."
            if found != REVISIONS[-1] and not (migrate or self.file):
                raise Unavailable(
                    f"The store at {self.name} has the schema {found}, and this version needs "
                    f"{REVISIONS[-1]}. Back it up, stop older servers, and run `opyard migrate`."
                )
            if found != REVISIONS[-1]:
                self._back_up(found)
                upgrade(connection)
            return f"Migrated the store at {self.name} from {found} to {REVISIONS[-1]}."

    def close(self) -> None:
        self._engine.dispose()

    def _revision(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table(VERSION_TABLE):
            return None
        found: str | None = connection.scalar(sa.select(_version))
        if found not in REVISIONS:
            raise Unavailable(
                f"The store at {self.name} has the schema {found}, from a newer opyard. "
                "It was left untouched. Upgrade opyard, or choose another store."
            )
        return found

    def _back_up(self, revision: str) -> None:
        """The caller holds the write lock and has written nothing, so the file is whole."""
        if self.file:
            draft = self.file.with_name(f"{self.file.name}.backup-draft")
            # Closing a descriptor of our own would drop SQLite's lock, so SQLite reads the file.
            with self._engine.connect() as reader, _sqlite(draft).connect() as copy:
                source, target = (each.connection.dbapi_connection for each in (reader, copy))
                source.backup(target)  # type: ignore[union-attr]
                copy.invalidate()
            shutil.move(draft, self.file.with_name(f"{self.file.name}.{revision}.backup"))


def upgrade(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, REVISIONS[-1])


def _create(connection: sa.Connection) -> None:
    tables.metadata.create_all(connection)
    _version.create(connection)
    connection.execute(tables.state.insert().values(revision=0))
    connection.execute(_version.insert().values(version_num=REVISIONS[-1]))


def _postgres(url: sa.URL) -> sa.Engine:
    url = url.set(drivername="postgresql+psycopg")
    url = url.update_query_dict({"connect_timeout": str(_CONNECT_SECONDS), **url.query})
    try:
        return sa.create_engine(url, pool_pre_ping=True)
    except ImportError:
        raise Unavailable("PostgreSQL needs opyard's extra postgres.") from None


def _sqlite(file: Path) -> sa.Engine:
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(file, os.O_CREAT, 0o600))
    # With no isolation level, Python leaves BEGIN to us, and DDL is part of a transaction.
    arguments = {"timeout": _BUSY_SECONDS, "isolation_level": None}
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(file)), connect_args=arguments)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute("PRAGMA synchronous = EXTRA")
        # The file shrinks when arrays are removed. Only an empty database can be told so.
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.execute("PRAGMA auto_vacuum = FULL")

    return engine
