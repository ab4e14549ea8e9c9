"""Write today's stored formats as text, for later releases to read. Run it when a format changes:

    PYTHONPATH=tests python tests/publishing/freeze.py tests/publishing/frozen/NAME

A folder that has been released is never changed.
"""

import json
import sqlite3
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path
from unittest import mock

from support.stores import (
    add_draws,
    add_forest,
    add_kernels,
    add_model,
    add_short_name,
    command,
    fill,
    serving,
)

ADMIN = "open-sesame"


def freeze(folder, scratch):
    folder.mkdir()
    with serving(scratch, None, allow_native_kernels=True, token=ADMIN) as yard:
        where = ("--url", yard.url, "--token", ADMIN)
        fill(yard)
        add_kernels(yard)
        add_model(yard)
        add_forest(yard)
        add_draws(yard)
        add_short_name(yard)
        for name in ("ann", "gone"):
            with mock.patch("secrets.token_urlsafe", return_value=f"frozen-{name}"):
                flags = ("--scope", "run,write", "--namespace", "team", *where)
                command("token", "create", name, *flags)
        with mock.patch("secrets.token_urlsafe", return_value="frozen-reader"):
            command("token", "create", "reader", "--read-namespace", "second", *where)
        command("token", "revoke", "gone", *where)
        command("export", scratch / "export.zip", *where)
    with closing(sqlite3.connect(scratch / "registry.db")) as store:
        (folder / "store.sql").write_text("".join(f"{line}\n" for line in store.iterdump()))
    with zipfile.ZipFile(scratch / "export.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (folder / "registry.json").write_bytes(members.pop("registry.json") + b"\n")
    in_hex = {name: data.hex() for name, data in members.items()}
    (folder / "arrays.json").write_text(json.dumps(in_hex, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(sys.argv[1]), Path(scratch))
