"""What is acknowledged stays, what is half done goes, and content is stored once."""

import resource
import signal
import sqlite3
import stat
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

import opyard
from opyard_service.runtime import weights
from opyard_service.store.database import Database
from server.doors import open_door, refused
from support.plugins import with_plugins
from support.servers import ServerProcess, server_thread
from support.stores import W, X, assert_is_filled, contents, fill, rows, serving, sql, stored_bytes
from support.waiting import eventually

# Three chunks, which is more than SQLite keeps in memory before it writes to the file.
LARGE = np.random.default_rng(0).integers(0, 256, 2**23 + 1, np.uint8)

DIES_WHILE_WRITING = """
import os, signal, sqlalchemy

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def die(connection, cursor, statement, parameters, context, many):
    if statement.startswith("INSERT INTO opyard_chunks"):
        if context.compiled_parameters[0]["position"] == 1:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_kill_9_keeps_acknowledged_writes_and_nothing_of_a_half_done_one(
    data_dir, database, tmp_path
):
    environment = with_plugins(tmp_path / "plugins", {"OPYARD_DATABASE": database}, dies="dies")
    (tmp_path / "plugins/dies.py").write_text(DIES_WHILE_WRITING)
    with ServerProcess(data_dir, env=environment) as server, opyard.connect(server.url) as yard:
        fill(yard)
        before = contents(database)
        with pytest.raises(opyard.Unavailable):
            yard.put(LARGE, name="team.float32", replace=True)
        assert server.process.wait() == -signal.SIGKILL
        server.process.communicate()
    if database.startswith("sqlite"):
        assert len(contents(database)) > len(before) + 2**20
    with serving(data_dir, database) as yard:
        assert_is_filled(yard)
        assert contents(database) == before
        yard.put(LARGE, name="team.large")
        assert np.array_equal(yard.get("team.large"), LARGE)


@pytest.mark.heavy
def test_a_full_disk_fails_the_write_and_nothing_else(data_dir, sqlite):
    server = ServerProcess(data_dir, env={"OPYARD_DATABASE": sqlite})
    with server, opyard.connect(server.url) as yard:
        fill(yard)
        before, (_, most) = rows(sqlite), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**21, most))
        with refused(503, "store.db failed: .*disk"):
            yard.put(LARGE, name="team.float32", replace=True)
        assert rows(sqlite) == before
        assert_is_filled(yard)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
        assert np.array_equal(yard.put(LARGE, name="team.large"), LARGE)


def test_content_is_stored_once_and_goes_with_its_last_user(data_dir, database):
    table = LARGE[: 2**20]
    with serving(data_dir, database) as yard:
        yard.put(table, name="team.a")
        yard.put(table, name="other.b")
        yard.register_op("team.plus", lambda x: x + table)
        yard.register_op("team.plus", lambda x: x - table, replace=True)
        assert stored_bytes(database) == table.nbytes
        if database.startswith("sqlite"):
            assert table.nbytes < len(contents(database)) < 1.2 * table.nbytes

        yard.delete("team.a")
        yard.put(X, name="other.b", replace=True)
        yard.remove_op("team.plus@1")
        assert stored_bytes(database) == table.nbytes + X.nbytes
        assert np.array_equal(yard.ops["team.plus"](np.uint8(0)), -table)
        yard.remove_op("team.plus")
        assert stored_bytes(database) == X.nbytes
        if database.startswith("sqlite"):
            assert len(contents(database)) < 0.2 * table.nbytes


def test_a_weight_that_a_plan_holds_is_not_loaded_twice(data_dir, monkeypatch):
    monkeypatch.setattr(weights, "_IDLE_SECONDS", 0)
    with server_thread(data_dir) as (url, engine), opyard.connect(url) as yard:
        add, quota = yard.register_op("team.add", lambda x: x + W), engine.hardware.cpu.quota
        eventually(lambda: quota.used == 0)
        add(W)
        engine.weights.expire()
        add(W[0])
        assert quota.used == W.nbytes
        yard.remove_op("team.add")
        eventually(lambda: quota.used == 0)


def test_version_numbers_are_not_reused_after_a_restart(data_dir, sqlite):
    with serving(data_dir, sqlite) as yard:
        yard.register_op("team.f", lambda x: x + 1)
        yard.remove_op("team.f")
    with serving(data_dir, sqlite) as yard:
        assert yard.register_op("team.f", lambda x: x + 2).schema.version == 2


def test_the_default_store_is_a_private_file_in_the_data_folder(tmp_path):
    folder = tmp_path / "what? 100%41"
    with serving(folder, None) as yard:
        yard.put(X, name="team.x")
    assert list(tmp_path.iterdir()) == [folder]
    assert stat.S_IMODE((folder / "registry.db").stat().st_mode) == 0o600
    with closing(sqlite3.connect(folder / "registry.db")) as store:
        assert store.execute("SELECT name FROM opyard_records").fetchall() == [("team.x",)]


def test_damage_to_one_record_or_array_is_reported_and_spares_the_rest(data_dir, sqlite, caplog):
    with serving(data_dir, sqlite) as yard:
        yard.register_op("team.broken", lambda x: x + 1)
        yard.register_op("team.whole", lambda x: x + 2)
        yard.put(X, name="team.changed")
        yard.put(W, name="team.short")
    sql(sqlite, "UPDATE opyard_records SET definition = '{' WHERE name = 'team.broken'")
    sql(sqlite, f"UPDATE opyard_chunks SET data = zeroblob({X.nbytes})")
    with serving(data_dir, sqlite) as yard, open_door("json", yard.url) as door:
        assert "The stored op team.broken@1 was left out" in caplog.text
        assert yard.ops["team.whole"](1) == 3
        for name in ("team.changed", "team.short"):
            with refused(500, "is damaged"):
                yard.get(name)
        with refused(422, "team.broken@1 is damaged"):
            door("GET /v1/registry")
        yard.remove_op("team.broken")
        assert len(door("GET /v1/registry")["records"]) == 3


def test_calls_and_queries_do_not_wait_for_a_locked_file(data_dir, sqlite, tmp_path):
    with serving(data_dir, sqlite) as yard, open_door("json", yard.url) as door:
        yard.register_op("team.f", lambda x: x + 1)
        with closing(sqlite3.connect(tmp_path / "store.db")) as other:
            other.execute("BEGIN EXCLUSIVE")
            assert yard.ops["team.f"](1) == 2
            assert len(door("GET /v1/ops/team.f")["history"]) == 1


@pytest.mark.heavy
def test_calls_are_served_while_postgres_is_away(data_dir, postgres, caplog):
    database = postgres.new_database()
    with serving(data_dir, database) as yard, open_door("json", yard.url) as door:
        fill(yard)
        assert_is_filled(yard)
        postgres.stop()
        try:
            eventually(lambda: "Serving what it held" in caplog.text)
            with refused(503, f"127.0.0.1:{postgres.port}.* failed") as caught:
                yard.register_op("team.late", lambda x: x + 1)
            assert_is_filled(yard)
            assert door("GET /v1/ops/team.scale")["history"]
            assert door("GET /readyz")
        finally:
            postgres.start()
        eventually(lambda: "is back" in caplog.text)
        assert yard.register_op("team.late", lambda x: x + 1)(1) == 2
        with serving(data_dir, database) as other:
            other.register_op("team.later", lambda x: x + 2)
        eventually(lambda: "team.later" in yard.ops)
    assert caplog.text.count("Serving what it held") == 1
    assert postgres.password not in caplog.text + str(caught.value)


@pytest.mark.heavy
def test_a_local_server_has_a_store_that_goes_with_it(sqlite, tmp_path, monkeypatch):
    monkeypatch.setenv("OPYARD_DATABASE", sqlite)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with opyard.local() as yard:
        yard.put(X, name="team.x")
        assert [path.name for path in tmp_path.rglob("*.db")] == ["registry.db"]
    assert list(tmp_path.iterdir()) == []


def test_a_burst_of_readers_leaves_one_descriptor_open(tmp_path):
    def count():
        return sum(each.path == str(database.file) for each in psutil.Process().open_files())

    with closing(Database(tmp_path / "store.db")) as database:
        database.prepare(migrate=False)
        with ExitStack() as readers:
            for _ in range(4):
                readers.enter_context(database.transaction(writes=False))
            assert count() == 4
        assert count() == 1
