"""A database's transactions, and bringing its schema up to date."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from opyard._core.errors import Unavailable
from opyard_service.store import engines, files, tables

REVISIONS = ("0001", "0002")
"""Every schema so far, oldest first. Alembic is slow to import, so only a migration loads it."""
VERSION_TABLE = "opyard_schema"
MIGRATIONS = Path(__file__).with_name("migrations")

_SCHEMA_LOCK = 0x6F7079617264  # "opyard"
_SQLITE_READ, _SQLITE_WRITE = ["BEGIN"], ["BEGIN IMMEDIATE"]
_POSTGRES_READ = ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"]
_POSTGRES_WRITE = [
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    f"SET LOCAL lock_timeout = '{engines.WAIT_SECONDS}s'",
    # A replica that vanishes during its turn must not keep the others from theirs.
    "SET LOCAL idle_in_transaction_session_timeout = '120s'",
]

_version = sa.Table(
    VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


class Database:
    def __init__(self, where: str | Path) -> None:
        """`where` is a URL, or the path of an SQLite file."""
        place = engines.locate(where) if isinstance(where, str) else where
        self.file = place if isinstance(place, Path) else None
        if isinstance(place, Path):
            self.name, self._engine = str(place), engines.sqlite(place)
            self._read, self._write = _SQLITE_READ, _SQLITE_WRITE
        else:
            self.name = place.set(query={}).render_as_string(hide_password=True)
            self._engine = engines.postgres(place)
            self._read, self._write = _POSTGRES_READ, _POSTGRES_WRITE

    @contextlib.contextmanager
    def transaction(self, *, writes: bool) -> Iterator[sa.Connection]:
        """A reader sees one moment throughout. A writer sees all that went before its turn."""
        try:
            with self._engine.connect() as connection, connection.begin():
                for statement in self._write if writes else self._read:
                    connection.exec_driver_sql(statement)
                yield connection
        except (sa.exc.SQLAlchemyError, sqlite3.Error) as error:
            reason = " ".join(str(getattr(error, "orig", error)).split()).rstrip(".")
            raise Unavailable(f"The store at {self.name} failed: {reason}.") from None

    def take_turn(self, connection: sa.Connection) -> None:
        """Wait for other writers. One of them may have been a newer opyard's migration."""
        connection.execute(tables.state.update().values(revision=tables.state.c.revision))
        self._require_current(self._known(connection.scalar(sa.select(_version))))

    def prepare(self, *, migrate: bool) -> str | None:
        """Make the schema current. If that took a migration, say so.

        An SQLite file is backed up and migrated whatever `migrate` is.
        """
        if self.file:
            files.require_writable(self.file)
            files.close_folder_to_others(self.file)
            files.close_to_others(self.file)
        with self.transaction(writes=False) as connection:
            if self._revision(connection) == REVISIONS[-1]:
                return None
        with self.transaction(writes=True) as connection:
            if not self.file:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            found = self._revision(connection)
            if found is None:
                _create(connection)
            if found is None or found == REVISIONS[-1]:
                return None
            report = f"Migrated the store at {self.name} from {found} to {REVISIONS[-1]}."
            if self.file:
                report += f" Its backup is {self._back_up(self.file, found)}."
            elif migrate:
                connection.execute(sa.select(tables.state.c.revision).with_for_update())
            else:
                self._require_current(found)
            upgrade(connection)
            return report

    def examine(self) -> bool:
        """Raise what a server's start would, or for a damaged file, and write nothing.

        False, if a server has yet to make the schema or to migrate it.
        """
        with self.transaction(writes=False) as connection:
            found = self._revision(connection)
            if self.file:
                files.require_writable(self.file)
                verdict = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar_one()
                if verdict != "ok":
                    raise Unavailable(f"The store at {self.name} is damaged: {verdict}.")
            elif found:
                self._require_current(found)
        return found == REVISIONS[-1]

    def close(self) -> None:
        self._engine.dispose()

    def _revision(self, connection: sa.Connection) -> str | None:
        """None, if there is no store yet."""
        names = sa.inspect(connection).get_table_names()
        if self.file:
            page_size = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
            files.require_whole_pages(self.file, page_size)
        if VERSION_TABLE in names:
            return self._known(connection.scalar(sa.select(_version)))
        # A PostgreSQL database may be shared with other programs.
        if others := [name for name in names if self.file or name in tables.metadata.tables]:
            raise Unavailable(
                f"{self.name} is not a store of opyard: it has the table {others[0]}, and no "
                f"{VERSION_TABLE}. It was left untouched. Choose another store."
            )
        return None

    def _known(self, found: str | None) -> str:
        if found is None:
            raise Unavailable(f"The store at {self.name} is damaged: {VERSION_TABLE} is empty.")
        if found not in REVISIONS:
            raise Unavailable(
                f"The store at {self.name} has the schema {found}, from a newer opyard. "
                "It was left untouched. Upgrade opyard, or choose another store."
            )
        return found

    def _require_current(self, found: str) -> None:
        if found != REVISIONS[-1]:
            raise Unavailable(
                f"The store at {self.name} has the schema {found}, and this version needs "
                f"{REVISIONS[-1]}. Back it up, stop older servers, and run `opyard migrate`."
            )

    def _back_up(self, file: Path, revision: str) -> Path:
        """The caller holds the write lock and has written nothing, so the file is whole."""
        draft = file.with_name(f"{file.name}.backup-draft")
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        try:
            # Closing a descriptor of our own would drop SQLite's lock, so SQLite reads the file.
            with (
                self._engine.connect() as reader,
                contextlib.closing(sqlite3.connect(draft)) as copy,
            ):
                source: Any = reader.connection.dbapi_connection
                source.backup(copy)
            return draft.replace(file.with_name(f"{file.name}.{revision}.backup"))
        finally:
            draft.unlink(missing_ok=True)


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
