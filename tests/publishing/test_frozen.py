"""Stores and exports that earlier releases wrote open whole. freeze.py makes them."""

import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

import opyard
from opyard._cli import moving
from opyard._core.graph import FORMAT_VERSION
from opyard_service.publishing import formats
from opyard_service.store.database import REVISIONS
from server.doors import refused
from support.stores import (
    ARRAYS,
    X,
    assert_has_draws,
    assert_has_forest,
    assert_has_kernels,
    assert_has_model,
    assert_has_short_name,
    assert_is_filled,
    command,
    serving,
)

FOLDERS = sorted(Path(__file__).with_name("frozen").iterdir())

each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def assert_is_whole(yard, folder, token=None):
    assert_is_filled(yard)
    assert_has_kernels(yard)
    assert [each.measured for each in yard.kernels("team.dot") if each.available] == [
        folder.name >= "0002"
    ]
    assert_has_model(yard)
    if folder.name >= "0001-definition-2":
        assert_has_draws(yard)
        assert_has_short_name(yard, token)
    if folder.name >= "0002":
        assert_has_forest(yard)


@each_release
def test_a_frozen_store_opens_whole(data_dir, folder, sqlite, tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as store:
        store.executescript((folder / "store.sql").read_text())
    with serving(data_dir, sqlite, allow_native_kernels=True, token="open-sesame") as yard:
        assert_is_whole(yard, folder, "open-sesame")
        with refused(401, "revoked"):
            opyard.connect(yard.url, "opy_frozen-gone")
        with opyard.connect(yard.url, "opy_frozen-ann") as ann:
            assert ann.register_op("team.scale", lambda x: x, replace=True).schema.version == 4
            with refused(403, "only in team"):
                ann.put(X, name="other.x")
            assert len(ann.arrays()) == len(ARRAYS)
        if folder.name >= "0002":
            with opyard.connect(yard.url, "opy_frozen-reader") as reader:
                assert [name for name in reader.ops if "." in name] == ["second.ranker"]


@pytest.mark.heavy
@each_release
def test_a_frozen_export_is_imported_whole(data_dir, folder, sqlite, tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.write(folder / "registry.json", "registry.json")
        for name, data in json.loads((folder / "arrays.json").read_text()).items():
            archive.writestr(name, bytes.fromhex(data))
    with serving(data_dir, sqlite, allow_native_kernels=True) as yard:
        command("import", tmp_path / "export.zip", "--url", yard.url)
        assert_is_whole(yard, folder)


def test_todays_formats_are_frozen():
    manifest = json.loads((FOLDERS[-1] / "registry.json").read_text())
    definitions = [json.loads(record["definition"]) for record in manifest["records"]]
    newest = max(definitions, key=lambda each: each["format"])
    frozen = (manifest["format"], newest["format"], newest["body"]["version"])
    assert frozen == (moving.FORMAT, formats.FORMAT, FORMAT_VERSION)
    assert f"\"opyard_schema\" VALUES('{REVISIONS[-1]}')" in (FOLDERS[-1] / "store.sql").read_text()
