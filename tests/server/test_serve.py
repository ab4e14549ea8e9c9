"""`opyard serve`: its settings, how it starts, and how it stops."""

import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import opyard
from opyard_service.cli import serve, startup
from opyard_service.cli.settings import Settings
from server.doors import connect, head, open_door, run
from support.servers import ServerProcess
from support.waiting import PATIENCE


@pytest.fixture
def settings_from(monkeypatch):
    """The settings that a command line would serve with. Nothing is bound."""
    found = []
    monkeypatch.setattr(startup, "run_server", lambda settings, **_: found.append(settings))
    app = typer.Typer()
    app.command()(serve.serve)

    def parse(*flags, **variables):
        env = {"CC": None, **{f"OPYARD_{k}": str(v) for k, v in variables.items()}}
        result = CliRunner().invoke(app, list(map(str, flags)), env=env, catch_exceptions=False)
        return found.pop() if found else result

    return parse


def failure_of(data_dir, *flags):
    command = [sys.executable, "-m", "opyard_service", "serve", "--data-dir", data_dir, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def test_the_default_is_loopback_with_no_token(settings_from, data_dir):
    settings = settings_from(DEVICE="")
    assert settings == Settings(data_dir=data_dir)
    assert (settings.host, settings.port, settings.token) == ("127.0.0.1", 8470, None)


def test_each_flag_is_also_a_variable(settings_from, tmp_path):
    given = {
        "host": "[::1]",
        "data-dir": tmp_path,
        "database": "sqlite:///store.db",
        "kernel-seconds": 2,
        "device": "cpu",
        "allow-host": "a.test,b.test",
        "tls-cert": tmp_path / "cert",
        "tls-key": tmp_path / "key",
        "log-level": "debug",
        "threads": 3,
        "memory-limit": "2GiB",
        "gpu-memory-limit": "1GiB",
        "resident-quota": "5 MB",
        "lease-seconds": 1.5,
    }
    expected = Settings(
        host="::1",
        port=9,
        data_dir=tmp_path,
        database="sqlite:///store.db",
        allow_native_kernels=True,
        kernel_seconds=2,
        device="cpu",
        no_auth=True,
        allowed_hosts=("a.test", "b.test"),
        tls_cert=tmp_path / "cert",
        tls_key=tmp_path / "key",
        log_level="debug",
        threads=3,
        memory_limit=2**31,
        gpu_memory_limit=2**30,
        resident_quota=5_000_000,
        lease_seconds=1.5,
    )
    flags = [f"--{name}={value}" for name, value in given.items()]
    variables = {name.upper().replace("-", "_"): value for name, value in given.items()}
    assert settings_from(*flags, "--port=9", "--no-auth", "--allow-native-kernels") == expected
    assert settings_from(**variables, HTTP_PORT=9, NO_AUTH=1, ALLOW_NATIVE_KERNELS=1) == expected


def test_a_flag_beats_its_variable_and_the_port_of_kubernetes_is_ignored(settings_from):
    assert settings_from("--port", 9, HTTP_PORT=10).port == 9
    assert settings_from(PORT="tcp://service.test:80").port == 8470


@pytest.mark.parametrize(
    "flag",
    [
        "--port=65536",
        "--threads=0",
        "--device=tpu",
        "--log-level=loud",
        "--memory-limit=lots",
        "--memory-limit=-1",
        "--kernel-seconds=0",
        "--lease-seconds=0",
        "--lease-seconds=nan",
    ],
)
def test_a_bad_flag_is_named(settings_from, flag):
    result = settings_from(flag)
    assert result.exit_code == 2
    assert flag[2:].partition("=")[0] in result.output


def test_the_token_comes_from_a_variable_or_a_file(settings_from, tmp_path):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbfsecret\r\n")
    assert settings_from(ADMIN_TOKEN="secret").token == "secret"
    assert settings_from(ADMIN_TOKEN_FILE=file).token == "secret"
    with pytest.raises(opyard.Error, match="not both"):
        settings_from(ADMIN_TOKEN="secret", ADMIN_TOKEN_FILE=file)
    file.write_text("\n")
    with pytest.raises(opyard.Error, match="not empty"):
        settings_from(ADMIN_TOKEN_FILE=file)


def test_the_ready_line_has_the_port_that_was_picked(server):
    assert re.fullmatch(r"http://127\.0\.0\.1:[1-9]\d*", server.url)


@pytest.mark.slow
def test_a_port_in_use_is_one_line(data_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert re.search(f"{port}.*in use.*--port", failure_of(data_dir, "--port", port))


@pytest.mark.slow
def test_cuda_with_no_gpu_is_one_line(data_dir, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "needs a GPU" in failure_of(data_dir, "--port", 0, "--device", "cuda")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
@pytest.mark.slow
def test_a_signal_stops_it_cleanly_with_connections_open(data_dir, capfd, how):
    with (
        ServerProcess(data_dir) as server,
        open_door("json", server.url) as http,
        open_door("stream", server.url) as stream,
        connect(server.url),
        connect(server.url) as halfway,
    ):
        halfway.sendall(head("GET /v1/stream", {})[:-2])
        run(http, "add", 1, 2, options={"keep": True})
        run(stream, "add", 1, 2)
        assert server.stop(how) == 0
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_signal_stops_it_in_the_middle_of_an_endless_kernel(data_dir):
    with ServerProcess(data_dir, "--threads", 2) as server, opyard.connect(server.url) as yard:

        def total(x, length):
            return np.sin(np.broadcast_to(x, (2, length))).sum(axis=-1)

        yard.jit(total)(np.ones(1), 8)  # compiles it
        with pytest.raises(opyard.Timeout):
            yard.using(timeout=0.5).jit(total)(np.ones(1), 2**37)
        assert server.stop(signal.SIGTERM) == 0
