"""`opyard export` and `opyard import`."""

import json
import zipfile

import pytest

from support.stores import (
    X,
    add_kernels,
    assert_has_kernels,
    assert_is_filled,
    command,
    fill,
    rows,
    serving,
    sql,
)

MANIFEST = "registry.json"


@pytest.fixture(scope="module")
def export(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with serving(data_dir, f"sqlite:///{folder}/source.db", no_auth=True) as yard:
        fill(yard)
        command("token", "create", "ann", "--url", yard.url)
        command("export", folder / "registry.zip", "--url", yard.url)
    return folder / "registry.zip"


@pytest.fixture(scope="module")
def untouched(data_dir, tmp_path_factory):
    """The URLs of a server and of its store, to which nothing is ever added."""
    database = f"sqlite:///{tmp_path_factory.mktemp('untouched')}/store.db"
    with serving(data_dir, database) as yard:
        yield yard.url, database


def members_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_fails_whole(file, url, database, cause):
    before = rows(database)
    with pytest.raises(SystemExit, match=cause):
        command("import", file, "--url", url)
    assert rows(database) == before


def test_an_export_comes_back_the_same_from_another_server(data_dir, database, export, tmp_path):
    with serving(data_dir, database) as yard:
        assert command("import", export, "--url", yard.url) == "Added 21 of 21 records.\n"
        assert_is_filled(yard)
        before = rows(database)
        assert before["opyard_tokens"] == []
        assert command("import", export, "--url", yard.url) == "Added 0 of 21 records.\n"
        assert rows(database) == before
        command("export", tmp_path / "again.zip", "--url", yard.url)
        assert members_of(tmp_path / "again.zip") == members_of(export)
        assert yard.register_op("team.scale", lambda x: x, replace=True).schema.version == 4


@pytest.mark.heavy
def test_kernels_and_their_cases_move_from_sqlite_to_postgres(data_dir, sqlite, postgres, tmp_path):
    file, target = tmp_path / "registry.zip", postgres.new_database()
    with serving(data_dir, sqlite, allow_native_kernels=True) as yard:
        fill(yard)
        add_kernels(yard)
        command("export", file, "--url", yard.url)
    with serving(data_dir, target) as yard:
        assert_fails_whole(file, yard.url, target, "plain@1 of team.dot@1.*--allow-native-kernels")
    with serving(tmp_path / "elsewhere", target, allow_native_kernels=True) as yard:
        command("import", file, "--url", yard.url)
        assert_is_filled(yard)
        assert_has_kernels(yard)
    assert list((tmp_path / "elsewhere").rglob("*.verified"))


def test_a_conflict_changes_nothing(data_dir, database, export):
    with serving(data_dir, database) as yard:
        yard.put(X, name="team.empty")
        assert_fails_whole(export, yard.url, database, "team.empty@1: .* something else")
        yard.register_op("team.layer", lambda x: -x)
        yard.remove_op("team.layer")
        assert_fails_whole(export, yard.url, database, "team.layer@1: .* something else")


def without(name):
    def change(manifest, _):
        manifest["records"] = [each for each in manifest["records"] if each["name"] != name]

    return change


def last_record(**fields):
    return lambda manifest, _: manifest["records"][-1].update(fields)


def in_definitions(old, new):
    def change(manifest, _):
        for record in manifest["records"]:
            record["definition"] = record["definition"].replace(old, new)

    return change


def reverse_the_arrays(_, members):
    members |= {name: data[::-1] for name, data in members.items()}


DAMAGE = {
    "newer": (lambda manifest, _: manifest.update(format=99), "format 99, from a newer"),
    "newer record": (in_definitions('"format": 1', '"format": 99'), "format 99, from a newer"),
    "newer graph": (in_definitions('"version": 1', '"version": 99'), "format version 99"),
    "no records": (lambda manifest, _: manifest.pop("records"), "not a whole export"),
    "no arrays": (lambda _, members: members.clear(), "not a whole export"),
    "short array": (lambda _, files: files.update(dict.fromkeys(files, b"")), "not a whole export"),
    "other bytes": (reverse_the_arrays, "missing or damaged"),
    "no callee": (without("team.scale"), "calls team.scale@3, which is not registered"),
    "twins": (lambda manifest, _: manifest["records"].append(manifest["records"][0]), "twins"),
    "none current": (last_record(is_current=False), "one current version"),
    "bad name": (last_record(name="add"), "cannot name an array"),
    "nul": (last_record(name="team.\0"), "name is damaged"),
    "bad kind": (last_record(kind="token"), "kind"),
    "bad text": (last_record(definition="[]"), "team.empty@1 is damaged"),
}


@pytest.mark.parametrize(("change", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_export_changes_nothing(export, untouched, tmp_path, change, cause):
    members = members_of(export)
    change(manifest := json.loads(members.pop(MANIFEST)), members)
    with zipfile.ZipFile(tmp_path / "damaged.zip", "w") as archive:
        for name, data in {MANIFEST: json.dumps(manifest), **members}.items():
            archive.writestr(name, data)
    assert_fails_whole(tmp_path / "damaged.zip", *untouched, cause)


def test_a_file_that_is_cut_short_or_absent_changes_nothing(export, untouched, tmp_path):
    file = tmp_path / "part.zip"
    assert_fails_whole(file, *untouched, "No such file")
    file.write_bytes(export.read_bytes()[:-100])
    assert_fails_whole(file, *untouched, "not a whole export")


def test_an_export_that_fails_leaves_the_last_one(data_dir, sqlite, tmp_path):
    file = tmp_path / "exports/registry.zip"
    file.parent.mkdir()
    with serving(data_dir, sqlite) as yard:
        yard.put(X, name="team.x")
        command("export", file, "--url", yard.url)
        before = file.read_bytes()
        sql(sqlite, "DELETE FROM opyard_chunks")
        with pytest.raises(SystemExit, match="is damaged"):
            command("export", file, "--url", yard.url)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], before)
