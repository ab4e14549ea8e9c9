"""From settings to a running server."""

import contextlib
import dataclasses
import functools
import gc
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from opyard._client.local import READY
from opyard._errors import InvalidValue, Unavailable
from opyard._limits import LIMITS
from opyard._wire.addresses import is_loopback
from opyard_service.api.access import Access
from opyard_service.api.server import Server
from opyard_service.cli.assembly import build_catalog, join_cluster
from opyard_service.cli.settings import DATABASE_FILE, Settings
from opyard_service.cli.supervisor import REPLACE_ME, STOPS, supervise
from opyard_service.devices.cuda.backend import missing_software
from opyard_service.publishing.principals import Principal
from opyard_service.publishing.tokens import digest_of
from opyard_service.runtime.engine import Engine
from opyard_service.store.database import Database

TOKEN_FILE = "admin-token.sha256"
_BACKLOG = 2048
# Plans are many objects that last, and that need no collector to go. At the default rates, a third
# of planning's time is collections.
_COLLECTION_THRESHOLDS = (10_000, 1, 500)


def run_server(settings: Settings, *, exit_with_stdin: bool, private: bool) -> NoReturn:
    """A private server's store goes with it."""
    LIMITS.adopt(settings.limits)
    with listen(settings) as listener, contextlib.ExitStack() as temporary:
        if private or not _can_store(settings):
            folder = temporary.enter_context(tempfile.TemporaryDirectory(prefix="opyard-"))
            settings = dataclasses.replace(settings, database=Path(folder, DATABASE_FILE))
        may_use_gpu = settings.device != "cpu" and not missing_software()
        tell_supervisor = supervise() if may_use_gpu else lambda: None
        catalog = build_catalog(settings)
        temporary.enter_context(join_cluster(settings, catalog))
        for remark in _remarks(catalog.engine, settings, quiet=private and not may_use_gpu):
            print(remark, file=sys.stderr)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"

        def announce() -> None:
            tell_supervisor()
            print(READY + url, flush=True)

        server = Server(catalog, build_access(settings, catalog.principals), announce)
        if exit_with_stdin:
            threading.Thread(target=_stop_at_end_of_input, args=(server,), daemon=True).start()
        # Once it has stopped, uvicorn raises its signal again, and these then make that harmless.
        for stop in STOPS:
            signal.signal(stop, server.handle_exit)
        # What exists now lives as long as the server, so collections need not walk it.
        gc.freeze()
        gc.set_threshold(*_COLLECTION_THRESHOLDS)
        server.run(sockets=[listener])
        catalog.close()
        if server.is_retired:
            os._exit(REPLACE_ME)
    # A normal exit would wait for a running kernel, whose result nobody can receive any more.
    sys.stderr.flush()
    os._exit(0)


def _can_store(settings: Settings) -> bool:
    """A server with nowhere to make its default store still serves, and says so."""
    try:
        if not settings.database and not (settings.data_dir / DATABASE_FILE).exists():
            Database(settings.store).close()
    except OSError as error:
        advice = "Choose another --data-dir, or what is registered will not outlive this server."
        print(f"warning: There can be no store: {error}. {advice}", file=sys.stderr)
        return False
    return True


def _remarks(engine: Engine, settings: Settings, *, quiet: bool) -> Iterator[str]:
    cpu, cuda = engine.hardware.cpu, engine.hardware.cuda
    for name, error in engine.plugins:
        if error:
            yield f"warning: The plugin {name} is broken, and was left out. {error}"
    yield from (f"warning: {orphan}" for orphan in engine.registry.orphans())
    if cpu.no_compiler:
        yield f"warning: Nothing will be fused, and NumPy will serve. {cpu.no_compiler}"
    if settings.device == "auto" and cuda.absent and not quiet:
        yield f"note: Running on the CPU, with no GPU. {cuda.absent}"


def build_access(settings: Settings, principals: Mapping[bytes, Principal]) -> Access:
    access = functools.partial(Access, principals=principals)
    if settings.token and settings.no_auth:
        raise InvalidValue("--no-auth and an admin token contradict each other. Remove one.")
    if settings.token:
        return access(digest_of(settings.token))
    names = {name.strip().lower() for name in settings.allowed_hosts}
    if is_loopback(settings.host):
        return access(hosts=frozenset(names))
    if settings.no_auth:
        names |= {settings.host.lower(), socket.gethostname().lower()}
        return access(hosts=frozenset(names), any_address=True)
    return access(_stored_token_digest(settings))


def _stored_token_digest(settings: Settings) -> bytes:
    """Only the hash is kept, so the token can be shown just once."""
    path = settings.data_dir / TOKEN_FILE
    if not path.exists():
        token = secrets.token_urlsafe()
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_text(f"{digest_of(token).hex()}\n")
        draft.replace(path)
        print(f"admin token (shown only now; delete {path} for a new one): {token}", flush=True)
    try:
        digest = bytes.fromhex(path.read_text())
    except ValueError:
        digest = b""
    if len(digest) != len(digest_of("")):
        raise InvalidValue(f"{path} is damaged. Delete it, and a new token will be made.")
    return digest


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise Unavailable(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None


def _stop_at_end_of_input(server: Server) -> None:
    """The pipe closes when the parent does, however that ends."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    server.should_exit = True
