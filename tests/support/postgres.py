"""A PostgreSQL cluster of the tests' own, on loopback."""

import contextlib
import glob
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

START_SECONDS = 60
MISSING = (
    "These tests need PostgreSQL's initdb and postgres, on PATH or under /usr/lib/postgresql. "
    "Run .ci/install-postgres on Debian or Ubuntu, or install conda-forge's postgresql."
)

# The end of its input stops it at once, so it also ends if the test run is killed.
_UNTIL_END_OF_INPUT = '"$@" & read _; kill -QUIT $!; wait'
_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "shared_buffers": "16MB",
    "fsync": "off",  # the tests kill processes, and not the machine
}


def _programs():
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
    if not (initdb := shutil.which("initdb") or (debian and debian[-1])):
        pytest.fail(MISSING, pytrace=False)
    return Path(initdb).resolve().parent


def _unprivileged():
    """Options for a subprocess. PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Cluster:
    def __init__(self, folder):
        self._programs, self._folder, user = _programs(), folder, _unprivileged()
        self._options = {**user, "cwd": folder, "env": {"LC_ALL": "C"}}
        self.password = secrets.token_hex(8)
        (folder / "password").write_text(self.password)
        for path in (folder, folder / "password") if user else ():
            os.chown(path, user["user"], user["group"])
        flags = ["--username=opyard", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        initdb = [self._programs / "initdb", "--encoding=UTF8", *flags, "data"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._options)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def url(self, name):
        return f"postgresql://opyard:{self.password}@127.0.0.1:{self.port}/{name}"

    def execute(self, statement):
        import psycopg  # slow to import, and most runs start no cluster

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        self.execute(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(4)}')}")
        return self.url(name)

    def start(self):
        settings = [f"--{name}={value}" for name, value in {**_SETTINGS, "port": self.port}.items()]
        command = [self._programs / "postgres", "-D", "data", *settings]
        log = self._folder / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _UNTIL_END_OF_INPUT, "sh", *command],
                stdin=subprocess.PIPE,
                stderr=output,
                **self._options,
            )
        deadline = time.monotonic() + START_SECONDS
        while "ready to accept connections" not in (text := log.read_text()):
            assert time.monotonic() < deadline and "is shut down" not in text, text
            time.sleep(0.02)

    def stop(self):
        """As abruptly as a crash."""
        self._process.communicate(timeout=START_SECONDS)


@contextlib.contextmanager
def running_cluster():
    # Another user cannot reach pytest's own temporary folders.
    with tempfile.TemporaryDirectory(prefix="opyard-postgres-") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
