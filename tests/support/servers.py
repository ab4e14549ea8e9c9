"""Real servers on loopback: in a child process, or in a thread with a test's own declarations."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import uuid

import psutil

from opyard_service.api.server import Server
from opyard_service.cli.assembly import build_catalog
from opyard_service.cli.auth import build_access
from opyard_service.cli.settings import Settings
from opyard_service.cli.startup import listen, serve_on
from opyard_service.cli.tls import server_context

READY = "opyard ready on "
START_SECONDS = 60
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}
"""For a server whose memory is capped, since each further arena would reserve 64 MiB."""


def fresh_database(data_dir):
    """Servers share a data folder for its compiled kernels, but each has a store of its own."""
    return f"sqlite:///{data_dir}/stores/{uuid.uuid4()}.db"


class ServerProcess:
    """`opyard serve` with the given flags. It also ends if the test run is killed.

    With OPYARD_DATABASE empty in `env`, it uses the data folder's own store.
    """

    def __init__(self, data_dir, *flags, env=None, stderr=None, within=()):
        self._command = [*within, sys.executable, "-m", "opyard_service", "serve"]
        self._command += ["--exit-with-stdin", "--data-dir", str(data_dir), *map(str, flags)]
        own_store = {"OPYARD_DATABASE": fresh_database(data_dir)}
        self._env = {**os.environ, **own_store, **(env or {})}
        self._stderr = stderr
        self.port = 0

    def start(self):
        """Start, on the port of the last start if there was one."""
        self.process = subprocess.Popen(
            [*self._command, "--port", str(self.port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
            env=self._env,
        )
        deadline = threading.Timer(START_SECONDS, self.process.kill)
        deadline.start()
        line = next((each for each in self.process.stdout if each.startswith(READY)), None)
        deadline.cancel()
        assert line, f"the server exited with {self.process.wait()} before it was ready"
        self.url = line.removeprefix(READY).strip()
        self.port = int(self.url.rpartition(":")[2])
        return self

    def stop(self, how=signal.SIGKILL):
        if self.process.returncode is None:
            self.process.send_signal(how)
            self.process.wait(timeout=START_SECONDS)
            self.process.communicate()
        return self.process.returncode

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


def cap_memory(server, headroom):
    """Its address space may grow by this many bytes, and no more."""
    most = psutil.Process(server.process.pid).memory_info().vms + headroom
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, (most, resource.RLIM_INFINITY))


@contextlib.contextmanager
def server_thread(data_dir, extra=(), **settings):
    """A server whose registry also holds `extra`. Gives its URL and its engine."""
    settings = {"port": 0, "device": "cpu", "database": fresh_database(data_dir), **settings}
    settings = Settings(data_dir=data_dir, **settings)
    catalog, ready = build_catalog(settings, extra), threading.Event()
    with listen(settings) as listener:
        tls = server_context(settings.tls_cert, settings.tls_key)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        server = Server(catalog, build_access(settings, catalog), ready.set, tls)
        thread = threading.Thread(
            target=serve_on, args=(listener.dup(), server, settings), daemon=True
        )
        thread.start()
        assert ready.wait(START_SECONDS), "the server did not start"
        try:
            yield url, catalog.engine
        finally:
            server.should_exit = True
            thread.join(START_SECONDS)
            catalog.close()
            catalog.engine.close()
