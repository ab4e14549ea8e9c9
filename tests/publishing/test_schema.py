"""Opening a store: one that is new, older, newer, foreign or out of reach."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

import opyard
from opyard_service.store import database as module
from opyard_service.store import tables
from server.doors import refused
from support.stores import X, command, connected, contents, rows, serving, sql
from support.waiting import PATIENCE

LATEST = module.REVISIONS[-1]
LATER = f"""
import sqlalchemy as sa
from alembic import op

revision, down_revision = "later", "{LATEST}"

def upgrade():
    op.create_table("opyard_later", sa.Column("x", sa.Integer))
"""

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
def used(data_dir, database):
    with serving(data_dir, database) as yard:
        yard.register_op("team.plus", lambda x: x + X)
    return database


@pytest.fixture
def later_release(monkeypatch, tmp_path):
    """Calling it gives opyard one more migration, which ends with `more`."""

    def install(more=""):
        folder = shutil.copytree(module.MIGRATIONS, tmp_path / "migrations")
        (folder / "versions/later.py").write_text(f"{LATER}    {more}\n")
        monkeypatch.setattr(module, "MIGRATIONS", folder)
        monkeypatch.setattr(module, "REVISIONS", (*module.REVISIONS, "later"))

    return install


def assert_is_refused_untouched(data_dir, database, cause):
    before = contents(database)
    with pytest.raises(opyard.Unavailable, match=cause), serving(data_dir, database):
        pass
    assert contents(database) == before


def schema_of(database):
    with connected(database) as connection:
        inspector = sa.inspect(connection)
        parts = (inspector.get_columns, inspector.get_pk_constraint, inspector.get_indexes)
        names = set(inspector.get_table_names()) - {module.VERSION_TABLE}
        return {name: [repr(part(name)) for part in parts] for name in names}


def test_the_migrations_give_what_a_fresh_store_has(database):
    with connected(database) as connection:
        module.upgrade(connection)
    migrated = schema_of(database), rows(database)
    assert set(migrated[0]) == set(tables.metadata.tables)
    for name in migrated[1]:
        sql(database, f"DROP TABLE {name}")
    assert "is up to date" in command("migrate", "--database", database)
    assert (schema_of(database), rows(database)) == migrated


def test_the_list_of_revisions_is_that_of_the_migrations():
    from alembic.script import ScriptDirectory

    newest_first = ScriptDirectory(str(module.MIGRATIONS)).walk_revisions()
    assert tuple(each.revision for each in newest_first)[::-1] == module.REVISIONS


def test_of_racing_first_starts_one_makes_the_store(database):
    def start(_):
        store = module.Database(database)
        store.prepare(migrate=False)
        store.close()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(start, range(6)))
    assert sql(database, "SELECT * FROM opyard_state") == [(0,)]


def test_a_newer_schema_is_refused_untouched(data_dir, used):
    with serving(data_dir, used) as running:
        sql(used, "UPDATE opyard_schema SET version_num = '9999'")
        before = contents(used)
        with refused(503, "9999, from a newer opyard"):
            running.remove_op("team.plus")
        assert running.ops["team.plus"](X).any()
    assert_is_refused_untouched(data_dir, used, "9999, from a newer opyard")
    with pytest.raises(SystemExit, match="from a newer opyard"):
        command("migrate", "--database", used)
    assert contents(used) == before


def test_a_newer_definition_or_graph_is_refused_untouched(data_dir, used):
    ((text,),) = sql(used, "SELECT definition FROM opyard_records")
    fields = json.loads(text)
    for change, cause in (
        ({"format": 99}, "the format 99"),
        ({"body": {**fields["body"], "version": 99}}, "a graph of format version 99"),
    ):
        sql(used, f"UPDATE opyard_records SET definition = '{json.dumps(fields | change)}'")
        assert_is_refused_untouched(data_dir, used, f"team.plus@1 with {cause}, from a newer")


@on_sqlite
def test_sqlite_is_backed_up_and_migrated(data_dir, used, later_release, tmp_path, caplog):
    before, backup = rows(used), tmp_path / f"store.db.{LATEST}.backup"
    (tmp_path / "store.db.backup-draft").write_text("what an interrupted backup left")
    later_release()
    with serving(data_dir, used) as yard:
        assert (yard.ops["team.plus"](X) == 2 * X).all()
    assert str(backup) in caplog.text
    assert rows(used) == before | {"opyard_later": [], "opyard_schema": [("later",)]}
    assert rows(f"sqlite:///{backup}") == before
    assert backup.stat().st_mode & 0o077 == 0
    assert sorted(tmp_path.glob("store.db*")) == [tmp_path / "store.db", backup]


@pytest.mark.heavy
@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_postgres_waits_for_the_migrate_command(data_dir, used, later_release, postgres):
    before = rows(used)
    later_release()
    assert_is_refused_untouched(data_dir, used, "run `opyard migrate`")
    printed = command("migrate", "--database", used)
    assert f"from {LATEST} to later" in printed
    assert postgres.password not in printed
    assert rows(used) == before | {"opyard_later": [], "opyard_schema": [("later",)]}
    assert "is up to date" in command("migrate", "--database", used)
    with serving(data_dir, used) as yard:
        assert (yard.ops["team.plus"](X) == 2 * X).all()


def test_a_migration_that_fails_changes_nothing(used, later_release):
    before = contents(used)
    later_release("op.execute('DROP TABLE no_such_table')")
    with pytest.raises(SystemExit, match="no_such_table"):
        command("migrate", "--database", used)
    assert contents(used) == before


@on_sqlite
def test_a_corrupt_file_is_refused_untouched(data_dir, used, tmp_path):
    whole = contents(used)
    for content in (b"some notes\n" * 100, whole[: len(whole) // 2]):
        (tmp_path / "store.db").write_bytes(content)
        assert_is_refused_untouched(data_dir, used, "store.db failed: .*(not a database|malformed)")


def test_another_programs_sqlite_file_is_refused_untouched(data_dir, sqlite):
    sql(sqlite, "CREATE TABLE customers (name TEXT)")
    assert_is_refused_untouched(data_dir, sqlite, "not a store of opyard.*customers")


@on_sqlite
def test_a_store_that_lost_its_version_is_refused_untouched(data_dir, used):
    sql(used, "DELETE FROM opyard_schema")
    assert_is_refused_untouched(data_dir, used, "is damaged")
    sql(used, "DROP TABLE opyard_schema")
    assert_is_refused_untouched(data_dir, used, "no opyard_schema")


@pytest.mark.heavy
def test_a_postgres_database_may_have_other_tables_and_other_defaults(data_dir, postgres):
    database = postgres.new_database()
    sql(database, "CREATE TABLE customers (name TEXT)")
    name = database.rpartition("/")[2]
    postgres.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    with (
        serving(data_dir, database) as one,
        serving(data_dir, database) as two,
        ThreadPoolExecutor(2) as threads,
    ):
        list(threads.map(lambda n: (one, two)[n % 2].put(X, name=f"team.x{n}"), range(20)))
    assert len(rows(database)["opyard_records"]) == 20


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hunter2", "a URL like"),
        ("host=127.0.0.1 password=hunter2", "a URL like"),
        ("postgresql://ann:hunter2/name", "a URL like"),
        ("mysql://ann:hunter2@127.0.0.1/name", "a URL like"),
        ("sqlite://", "a URL like"),
        ("sqlite:///:memory:", "a URL like"),
        ("postgresql://ann:a@hunter2@127.0.0.1/name", "%40"),
        ("postgresql://ann:a@b/hunter2@127.0.0.1/name", "%40"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause):
    with pytest.raises(SystemExit, match=cause) as caught:
        command("migrate", "--database", url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.heavy
def test_a_refusal_by_postgres_is_one_line_without_the_password(data_dir, postgres):
    right, password = postgres.url("postgres"), postgres.password
    wrong = right.replace(password, f"{password}%40wrong")
    for url, cause in (
        (postgres.url("absent"), '"absent" does not exist'),
        (f"{right.replace(f':{password}', '')}?password={password}x", "authentication failed"),
        (f"{right}?colour=red", "colour"),
    ):
        with pytest.raises(SystemExit, match=cause) as caught:
            command("migrate", "--database", url)
        assert password not in str(caught.value)
    serve = [sys.executable, "-m", "opyard", "serve", "--port", "0", "--database", wrong]
    done = subprocess.run(serve, capture_output=True, text=True, timeout=PATIENCE)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert "authentication failed" in line
    assert password not in line
