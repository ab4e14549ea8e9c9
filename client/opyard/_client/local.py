"""A private server in a child process."""

import contextlib
import importlib.util
import os
import secrets
import subprocess
import sys
import weakref

from opyard._client.client import Client, connect
from opyard._client.connection import Transport
from opyard._core.errors import Unavailable
from opyard._core.wire.addresses import READY

_EXIT_SECONDS = 5.0
_ACCESS_SETTINGS = ("OPYARD_NO_AUTH", "OPYARD_ADMIN_TOKEN_FILE")
_SERVERS: "weakref.WeakSet[subprocess.Popen[str]]" = weakref.WeakSet()


def local(
    *,
    timeout: float | None = None,
    transport: Transport = "auto",
    allow_native_kernels: bool = False,
    cluster: str | None = None,
) -> Client:
    """Start a server for this client alone. It ends with the client, or with this process.

    What is registered on it goes with it. `cluster` is as for `opyard serve`, such as "local:2".
    """
    if importlib.util.find_spec("opyard_service") is None:
        raise Unavailable("local() needs the server. Install opyard in place of opyard-client.")
    # Other users of this machine can reach loopback too.
    token = secrets.token_urlsafe()
    environment = {key: value for key, value in os.environ.items() if key not in _ACCESS_SETTINGS}
    arguments = ["serve", "--host", "127.0.0.1", "--port", "0", "--exit-with-stdin", "--private"]
    arguments += ["--allow-native-kernels"] * allow_native_kernels
    arguments += [] if cluster is None else [f"--cluster={cluster}"]
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "opyard_service", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment | {"OPYARD_ADMIN_TOKEN": token},
        start_new_session=True,  # Ctrl-C in a terminal interrupts a call, not the server
    )
    _SERVERS.add(child)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_stop, child)
        assert child.stdout is not None
        announcement = next((line for line in child.stdout if line.startswith(READY)), None)
        if announcement is None:
            raise Unavailable(f"The local server exited with status {child.wait()} at its start.")
        client = connect(announcement.removeprefix(READY), token, timeout, transport)
        client._connection.on_close.push(on_failure.pop_all())
    return client


def _stop(child: "subprocess.Popen[str]") -> None:
    try:
        child.communicate(timeout=_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        child.communicate()


def _leave_to_parent() -> None:
    """A server ends when its input does, which a forked child would hold open."""
    for server in _SERVERS:
        for pipe in filter(None, (server.stdin, server.stdout)):
            pipe.close()
        server.poll()  # which finds that it is no child of this process


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
