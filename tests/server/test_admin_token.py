"""How a server's owner gets an admin token, and that it reaches no log."""

import contextlib
import hashlib
import os
import re
import shlex
import sqlite3
import sys
from pathlib import Path

import pytest

import opyard
from opyard_service.cli.assembly import build_catalog
from opyard_service.cli.auth import TOKEN_FILE, build_access
from opyard_service.cli.settings import DATABASE_FILE, Settings
from server.doors import refused
from support.servers import server_thread
from support.stores import command

TOKEN = "open-sesame"
OUTSIDE = "0.0.0.0"  # only ever given to build_access, which binds nothing
NO_SOCKET = 0
FROZEN = Path(__file__).parents[1] / "publishing/frozen/0001/store.sql"


@pytest.fixture(scope="module")
def catalog(data_dir, tmp_path_factory):
    """Its store never has a token."""
    database = tmp_path_factory.mktemp("store") / DATABASE_FILE
    with catalog_of(Settings(data_dir=data_dir, database=database, device="cpu")) as catalog:
        yield catalog


@contextlib.contextmanager
def catalog_of(settings):
    with contextlib.closing(build_catalog(settings)) as catalog, contextlib.closing(catalog.engine):
        yield catalog


def is_admin(access, token):
    return "admin" in access.check({"authorization": f"Bearer {token}"}, NO_SOCKET).scopes


def test_a_first_start_in_a_terminal_shows_a_token_once(data_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    store = tmp_path / DATABASE_FILE
    settings = Settings(data_dir=data_dir, database=store, host=OUTSIDE, device="cpu")
    with catalog_of(settings) as catalog:
        build_access(settings, catalog)
        token = capsys.readouterr().out.split()[-1]
        access = build_access(settings, catalog)
        assert capsys.readouterr().out == ""
        assert is_admin(access, token)
    assert token.encode() not in store.read_bytes()


@pytest.mark.parametrize("host", ["", "::", OUTSIDE, "192.0.2.1", "box.test"])
def test_off_loopback_a_token_is_needed_and_the_log_says_how_to_make_one(
    catalog, tmp_path, capsys, caplog, host
):
    access = build_access(Settings(data_dir=tmp_path, host=host), catalog)
    assert f"`opyard admin-token --data-dir {tmp_path}`" in caplog.text
    assert (capsys.readouterr().out, catalog.tokens.principals) == ("", {})
    with refused(401, "needs a token"):
        access.check({"host": "localhost"}, NO_SOCKET)


def test_the_log_does_not_quote_a_databases_url(catalog, tmp_path, caplog):
    database = "postgresql://ann:her-password@127.0.0.1/store"
    build_access(Settings(data_dir=tmp_path, host=OUTSIDE, database=database), catalog)
    assert "opyard admin-token" in caplog.text and "her-password" not in caplog.text


@pytest.mark.slow
def test_the_logs_command_lets_the_owner_into_an_old_store_that_has_no_admin(tmp_path, caplog):
    (folder := tmp_path / "ann's data").mkdir(mode=0o700)
    with contextlib.closing(sqlite3.connect(folder / DATABASE_FILE)) as store:
        store.executescript(FROZEN.read_text())
    (folder / DATABASE_FILE).chmod(0o666)
    with server_thread(folder, database=None) as (url, _):
        assert (folder / DATABASE_FILE).stat().st_mode & 0o777 == 0o660
        with refused(401, "needs a token"):
            opyard.connect(url)
        arguments = shlex.split(re.search(r"run `opyard (.*?)`", caplog.text)[1])
        (first,) = command(*arguments).split()
        assert "ann" in command("token", "list", "--url", url, "--token", first)

        (second,) = command(*arguments).split()
        assert "ann" in command("token", "list", "--url", url, "--token", second)
        with refused(401, "revoked"):
            opyard.connect(url, first)
        opyard.connect(url, "opy_frozen-ann").close()
    assert first not in caplog.text and second not in caplog.text


def test_the_command_makes_no_store_where_there_is_none(tmp_path):
    for place in (("--data-dir", tmp_path), ("--database", f"sqlite:///{tmp_path}/typo.db")):
        with pytest.raises(SystemExit, match="no store at"):
            command("admin-token", *place)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("host", [OUTSIDE, "127.0.0.1"])
def test_a_token_file_of_the_first_release_still_admits_its_token(catalog, tmp_path, caplog, host):
    (tmp_path / "admin-token.sha256").write_text(f"{hashlib.sha256(TOKEN.encode()).hexdigest()}\n")
    assert is_admin(build_access(Settings(data_dir=tmp_path, host=host), catalog), TOKEN)
    assert "no admin token" not in caplog.text
    chosen = build_access(Settings(data_dir=tmp_path, host=host, token="another"), catalog)
    with refused(401, "wrong"):
        is_admin(chosen, TOKEN)


@pytest.mark.parametrize("content", [b"", b"abcd", b"\xff"])
def test_a_damaged_token_file_admits_nobody(catalog, tmp_path, content):
    (tmp_path / TOKEN_FILE).write_bytes(content)
    with pytest.raises(opyard.Error, match="damaged"):
        build_access(Settings(data_dir=tmp_path, host=OUTSIDE), catalog)


@pytest.mark.parametrize("whose", ["everyone's", "another user's"])
def test_a_token_file_that_others_could_have_written_admits_nobody(catalog, tmp_path, whose):
    (file := tmp_path / TOKEN_FILE).write_text(hashlib.sha256(TOKEN.encode()).hexdigest())
    if whose == "everyone's":
        file.chmod(0o666)
    elif os.geteuid() == 0:
        os.chown(file, 65534, -1)
    else:
        pytest.skip("Only root can give a file away.")
    with pytest.raises(opyard.Error, match="Another user"):
        build_access(Settings(data_dir=tmp_path), catalog)


def test_no_auth_still_refuses_a_web_page(catalog, tmp_path):
    settings = Settings(data_dir=tmp_path, host=OUTSIDE, no_auth=True, allowed_hosts=("Box.test",))
    access = build_access(settings, catalog)
    for host in ("192.0.2.1:8470", "box.test:8470"):
        access.check({"host": host}, NO_SOCKET)
    with refused(403, "Host"):
        access.check({"host": "page.test"}, NO_SOCKET)
    with refused(403, "Origin"):
        access.check({"host": "box.test", "origin": "http://page.test"}, NO_SOCKET)


def test_no_auth_with_a_token_is_an_error(catalog, tmp_path):
    with pytest.raises(opyard.Error, match="contradict"):
        build_access(Settings(data_dir=tmp_path, token=TOKEN, no_auth=True), catalog)
