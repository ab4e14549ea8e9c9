"""A server exits on an SQLite file that it cannot write, or that has lost what it held."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import opyard
from opyard_service.cli import checkup
from opyard_service.store import files
from opyard_service.store.database import Database
from server.doors import refused
from support.disks import SmallDisk
from support.servers import ServerProcess
from support.stores import X, command, serving, sql
from support.waiting import PATIENCE

KILLED_AT = """
import os, pathlib, signal, sys
from opyard_service.store import database

module, name = {"fsync": (os, "fsync"), "schema": (database._version, "create")}[sys.argv[1]]
setattr(module, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
database.Database(pathlib.Path(sys.argv[2])).prepare(migrate=False)
"""


def failure_of(data_dir, within=()):
    serve = [sys.executable, "-m", "opyard", "serve", "--port=0", f"--data-dir={data_dir}"]
    done = subprocess.run([*within, *serve], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def prepare(file):
    with closing(Database(file)) as database:
        database.prepare(migrate=False)


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def file(tmp_path):
    prepare(tmp_path / "registry.db")
    return tmp_path / "registry.db"


def assert_all_refuse(data_dir, file, cause):
    """A server, `opyard migrate` and `opyard doctor`. None changes anything."""
    before = listing(file.parent)
    with pytest.raises(opyard.Unavailable, match=cause), serving(data_dir, file):
        pass
    with pytest.raises(SystemExit, match=cause):
        command("migrate", "--data-dir", file.parent)
    assert checkup.check_store(file).verdict == "failed"
    assert listing(file.parent) == before


@pytest.mark.slow
def test_a_data_folder_under_a_file_is_one_line(tmp_path):
    (tmp_path / "notes").touch()
    assert "cannot be made: Not a directory. Choose another" in failure_of(tmp_path / "notes/data")
    with pytest.raises(opyard.Unavailable, match="Not a directory"):
        prepare(tmp_path / "notes/registry.db")


@pytest.mark.heavy
def test_a_read_only_mount_is_one_line_with_or_without_a_store(tmp_path):
    with closing(SmallDisk(tmp_path, 2**24)) as disk:
        with ServerProcess(tmp_path / "used", env={"OPYARD_DATABASE": ""}, within=disk.within):
            pass
        subprocess.run([*disk.within, "mount", "-o", "remount,bind,ro", tmp_path], check=True)
        assert "cannot be made: Read-only" in failure_of(tmp_path / "new", disk.within)
        assert "registry.db is read-only" in failure_of(tmp_path / "used", disk.within)


@pytest.mark.slow
def test_an_emptied_file_is_one_line(file):
    os.truncate(file, 0)
    assert "cut to 0 bytes. It was left untouched. Restore" in failure_of(file.parent)


@pytest.mark.parametrize("end", [0, 1, 100, 512, 4096, 5000, -4096, -512, -1])
def test_a_file_that_is_cut_anywhere_is_refused(data_dir, file, end):
    file.write_bytes(file.read_bytes()[:end])
    assert_all_refuse(data_dir, file, "is damaged|malformed")


@pytest.mark.parametrize("suffix", ["-journal", "-wal"])
def test_the_journal_of_a_lost_file_is_kept(data_dir, file, suffix):
    file.with_name(file.name + suffix).write_bytes(b"the last writes")
    os.truncate(file, 0)
    assert_all_refuse(data_dir, file, "cut to 0 bytes")
    file.unlink()
    assert_all_refuse(data_dir, file, f"is missing, though .*{suffix} is still there")


def test_a_link_to_a_missing_file_and_a_folder_are_refused(tmp_path):
    (tmp_path / "registry.db").symlink_to(tmp_path / "unmounted.db")
    with pytest.raises(opyard.Unavailable, match=r"unmounted\.db, which is missing"):
        prepare(tmp_path / "registry.db")
    with pytest.raises(opyard.Unavailable, match="is not a file"):
        prepare(tmp_path)


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 0)])
def test_no_write_is_acknowledged_once_the_file_is_lost(data_dir, file, damage):
    with serving(data_dir, file) as yard:
        yard.put(X, name="team.early")
        damage(file)
        with refused(503, "registry.db failed"):
            yard.put(X, name="team.late")


def test_a_new_connection_does_not_turn_an_emptied_file_into_a_new_store(data_dir, file):
    with closing(Database(file)) as database:
        os.truncate(file, 0)
        with pytest.raises(opyard.Unavailable), database.transaction(writes=True) as connection:
            database.take_turn(connection)
    assert_all_refuse(data_dir, file, "cut to 0 bytes")


@pytest.mark.parametrize("moment", ["fsync", "schema"])
def test_a_first_start_that_was_killed_is_no_damage(tmp_path, moment):
    file = tmp_path / "registry.db"
    assert subprocess.run([sys.executable, "-c", KILLED_AT, moment, file]).returncode == -9
    assert checkup.check_store(file).verdict == "ok"
    prepare(file)
    assert sql(f"sqlite:///{file}", "SELECT * FROM opyard_state") == [(0,)]
    assert list(tmp_path.iterdir()) == [file]


def test_first_starts_at_once_share_one_file(tmp_path):
    def start(file):
        prepare(file)
        return file.stat().st_ino

    with ThreadPoolExecutor(4) as threads:
        for round_ in range(10):
            file = tmp_path / f"{round_}/registry.db"
            assert len(set(threads.map(start, [file] * 4))) == 1
            assert list(file.parent.iterdir()) == [file]


def test_a_start_that_loses_the_race_leaves_the_store_alone(file):
    before = listing(file.parent)
    files.create(file)
    assert listing(file.parent) == before


@pytest.mark.parametrize(("before", "after"), [(0o777, 0o775), (0o770, 0o770), (0o1777, 0o1777)])
def test_a_data_folder_is_closed_to_strangers_but_not_to_its_group(file, before, after):
    file.parent.chmod(before)
    prepare(file)
    assert stat.S_IMODE(file.parent.stat().st_mode) == after


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away.")
def test_a_store_that_anyone_could_have_put_there_is_refused(file):
    os.chown(file, 54321, -1)
    prepare(file)
    file.parent.chmod(0o1777)
    with pytest.raises(opyard.Unavailable, match="belongs to another user"):
        prepare(file)
