"""`opyard doctor` finds each fault, says how to fix it, and changes nothing."""

import json
import os
import socket
import subprocess
import sys

import pytest

import opyard
from client.proxies import proxy_to
from opyard._cli import doctor
from opyard_service.cli import checkup
from opyard_service.store.database import Database
from server.doors import open_door
from support.plugins import with_plugins
from support.servers import server_thread
from support.stores import sql


def examine(*flags, **variables):
    """The status, and each check's findings."""
    command = [sys.executable, "-m", "opyard", "doctor", "--json", *map(str, flags)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=300)
    assert done.stderr == b""
    findings = json.loads(done.stdout)["findings"]
    assert all(bool(f["fix"]) == (f["verdict"] in ("warning", "failed")) for f in findings)
    return done.returncode, [(f["check"], f["verdict"], f["detail"]) for f in findings]


def assert_finds(findings, *expected):
    assert [each[:2] for each in findings] == [each[:2] for each in expected], findings
    for found, (*_, words) in zip(findings, expected, strict=True):
        assert words in " ".join(filter(None, found[2:]))


@pytest.fixture
def store(tmp_path):
    database = Database(tmp_path / "registry.db")
    database.prepare(migrate=False)
    database.close()
    return database.file


@pytest.mark.heavy
def test_a_sound_machine_passes_and_is_left_as_it_was(server, store):
    before = store.read_bytes()
    status, findings = examine("--url", server.url, "--data-dir", store.parent)
    assert status == 0
    assert_finds(
        [each for each in findings if "MiB free" not in each[2]],
        ("install", "ok", opyard.__version__),
        ("compiler", "ok", "built a library"),
        ("store", "ok", f"{store} is sound"),
        ("driver", "skipped", "cpu"),
        ("connection", "ok", "by the stream"),
    )
    assert (list(store.parent.iterdir()), store.read_bytes()) == ([store], before)


@pytest.mark.heavy
def test_one_fault_does_not_hide_the_next(server, tmp_path):
    (tmp_path / "noisy.py").write_text("print('hello')\nraise RuntimeError('out of order')")
    variables = with_plugins(tmp_path, os.environ, noisy="noisy:library")
    variables |= {"CC": "no-such-cc", "OPYARD_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    folder = tmp_path / "noisy.py/data"
    status, findings = examine("--url", "ftp://x", "--data-dir", folder, **variables)
    assert status == 1
    assert_finds(
        findings,
        ("install", "ok", "opyard"),
        ("install", "warning", "out of order"),
        ("compiler", "warning", "no-such-cc"),
        ("store", "failed", "Not a directory"),
        ("driver", "failed", ""),
        ("connection", "failed", "not a URL"),
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("source", "words"),
    [("import not_there", "No module named 'not_there'"), ("import os; os._exit(7)", "status 7")],
)
def test_a_broken_install_is_reported_and_the_connection_still_checked(
    server, tmp_path, source, words
):
    (tmp_path / "threadpoolctl.py").write_text(source)
    (twin := tmp_path / "opyard_client-1.dist-info").mkdir()
    (twin / "METADATA").write_text("Metadata-Version: 2.1\nName: opyard-client\nVersion: 1\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    status, findings = examine("--url", server.url, PYTHONPATH=path)
    assert status == 1
    assert_finds(
        findings,
        ("install", "failed", "Both opyard and opyard-client"),
        ("install", "failed", words),
        *((check, "skipped", "") for check in ("compiler", "store", "driver")),
        ("connection", "ok", server.url),
    )


def test_a_store_that_is_not_there_is_not_made(tmp_path):
    folder = tmp_path / "new/data"
    findings = [*checkup.check_folder(folder), checkup.check_store(f"sqlite:///{folder}/a.db")]
    assert_finds(findings[-1:], ("store", "ok", "will make"))
    assert not any(tmp_path.iterdir())


def test_a_store_that_is_too_new_or_damaged_fails(store):
    whole = store.read_bytes()
    sql(f"sqlite:///{store}", "UPDATE opyard_schema SET version_num = '9999'")
    assert_finds([checkup.check_store(store)], ("store", "failed", "from a newer opyard"))
    for content, words in [
        (b"junk" * 1024, "not a database"),
        (whole[:36] + (5).to_bytes(4) + whole[40:], "is damaged"),  # the count of free pages
    ]:
        store.write_bytes(content)
        assert_finds([checkup.check_store(store)], ("store", "failed", words))
        assert store.read_bytes() == content


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.heavy
def test_a_postgres_out_of_reach_fails_without_its_password(closed_port):
    finding = checkup.check_store(f"postgresql://ann:hunter2@127.0.0.1:{closed_port}/yard")
    assert_finds([finding], ("store", "failed", "that PostgreSQL runs"))
    assert "hunter2" not in str(finding)


def test_a_card_with_no_driver_is_told_from_no_card(tmp_path, monkeypatch):
    monkeypatch.setattr(checkup, "PCI_DEVICES", tmp_path)
    for module in ("cli.checkup", "devices.cuda.backend"):
        monkeypatch.setattr(f"opyard_service.{module}.has_driver", lambda: False)
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text("0x8086\n")
    assert_finds([checkup.check_driver(None, "auto")], ("driver", "ok", "no NVIDIA card"))
    (tmp_path / "slot/vendor").write_text("0x10de\n")
    assert_finds([checkup.check_driver(None, "auto")], ("driver", "warning", "Install NVIDIA's"))


def connection(url, token=None):
    return list(doctor._connection(url, token))


def test_no_server_is_a_failure_only_if_one_was_named(closed_port, monkeypatch):
    url = f"http://127.0.0.1:{closed_port}"
    monkeypatch.setattr("opyard._client.connection.DEFAULT_URL", url)
    assert_finds(connection(url), ("connection", "failed", "Check that the server runs"))
    assert_finds(connection(None), ("connection", "warning", "opyard serve"))


def test_a_proxy_that_drops_the_upgrade_and_another_version_are_warnings(server, monkeypatch):
    monkeypatch.setattr("opyard._cli.doctor.__version__", "0.0.0")
    with proxy_to(server.port) as proxy:
        proxy.edit_request = lambda data: data.replace(b"Upgrade:", b"Ignored:")
        assert_finds(
            connection(proxy.url),
            ("connection", "ok", "by HTTP"),
            ("connection", "warning", "nginx.conf"),
            ("connection", "warning", "this client 0.0.0"),
        )


@pytest.mark.heavy
def test_tokens_and_a_server_with_no_compiler(tmp_path):
    with server_thread(tmp_path, token="right", compiler="no-such-cc") as (url, _):
        with open_door("json", url, {"Authorization": "Bearer right"}) as door:
            reader = door("POST /v1/tokens", name="reader", scopes=["read"])["token"]
        for token in (None, "wrong"):
            assert_finds(connection(url, token), ("connection", "failed", "OPYARD_TOKEN"))
        assert_finds(
            connection(url, reader),
            ("connection", "warning", "--scope run"),
            ("connection", "warning", "no C compiler"),
        )
