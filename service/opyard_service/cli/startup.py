"""From settings to a running server."""

import contextlib
import dataclasses
import gc
import logging
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path
from typing import NoReturn

from opyard._core.errors import Unavailable
from opyard._core.limits import LIMITS
from opyard._core.wire.addresses import READY
from opyard._core.wire.channel import SOCKET_OPTIONS
from opyard_service.api.server import Server
from opyard_service.api.transports.connections import SPARE_CONNECTIONS
from opyard_service.cli.assembly import build_catalog
from opyard_service.cli.auth import build_access
from opyard_service.cli.cluster import join_cluster
from opyard_service.cli.grpc import grpc_server
from opyard_service.cli.logs import start_logging
from opyard_service.cli.models import list_repository, load_models
from opyard_service.cli.settings import DATABASE_FILE, Settings
from opyard_service.cli.supervisor import REPLACE_ME, STOPS, supervise
from opyard_service.cli.tls import server_context
from opyard_service.devices.cpu.memory import use_one_arena
from opyard_service.devices.cuda.backend import missing_software
from opyard_service.runtime.engine import Engine

_BACKLOG = 2048
# Plans are many objects that last, and that need no collector to go. At the default rates, a third
# of planning's time is collections.
_COLLECTION_THRESHOLDS = (10_000, 1, 500)
_OTHER_DESCRIPTORS = 1024  # for the store, compilers, kernel processes and shared memory
_PRIVATE_DRAIN_SECONDS = 3.0  # `local()` kills its server 5 s after telling it to stop

_log = logging.getLogger("opyard")


def run_server(settings: Settings, *, exit_with_stdin: bool, private: bool) -> NoReturn:
    """A private server's store goes with it."""
    use_one_arena()
    LIMITS.adopt(settings.limits)
    start_logging(settings.log_level or ("warning" if private else "info"))
    tls = server_context(settings.tls_cert, settings.tls_key)
    _allow_descriptors(settings.bounds.connections, ports=1 + (settings.grpc_port is not None))
    if private:
        bounds = dataclasses.replace(settings.bounds, drain_seconds=_PRIVATE_DRAIN_SECONDS)
        # Its environment may be that of another server, as in a container.
        settings = dataclasses.replace(
            settings, bounds=bounds, grpc_port=None, model_repository=None, warm=()
        )
    with listen(settings) as listener, contextlib.ExitStack() as temporary:
        if private:
            folder = temporary.enter_context(tempfile.TemporaryDirectory(prefix="opyard-"))
            settings = dataclasses.replace(settings, database=Path(folder, DATABASE_FILE))
        may_use_gpu = settings.device != "cpu" and not missing_software()
        supervision = supervise() if may_use_gpu else None
        catalog = build_catalog(settings)
        if supervision:
            catalog.kernel_loader.sandbox.deadlines = supervision.deadlines
            catalog.kernel_loader.disable_hung(supervision.hung_kernels)
        temporary.enter_context(join_cluster(settings, catalog))
        _remark_on(catalog.engine, settings, is_gpu_expected=may_use_gpu)
        url = f"{'https' if tls else 'http'}://{settings.url_host}:{listener.getsockname()[1]}"

        def announce() -> None:
            if supervision:
                supervision.tell_ready()
            print(READY + url, flush=True)

        server = Server(catalog, build_access(settings, catalog), announce, tls)
        if exit_with_stdin:
            threading.Thread(target=_stop_at_end_of_input, args=(server,), daemon=True).start()
        for stop in STOPS:
            signal.signal(stop, server.handle_exit)
        # What exists now lives as long as the server, so collections need not walk it.
        gc.freeze()
        gc.set_threshold(*_COLLECTION_THRESHOLDS)
        serve_on(listener, server, settings)
        catalog.close()
        if server.is_retired:
            os._exit(REPLACE_ME)
    # A normal exit would wait for a running kernel, whose result nobody can receive any more.
    sys.stderr.flush()
    os._exit(0)


def serve_on(listener: socket.socket, server: Server, settings: Settings) -> None:
    """And on the gRPC port, until the server is told to stop."""
    catalog = server.dispatcher.catalog
    list_repository(settings, catalog)
    with grpc_server(settings, server.dispatcher):
        server.run(listener, lambda: load_models(settings, catalog, lambda: server.should_exit))


def _allow_descriptors(connections: int, ports: int) -> None:
    """The usual soft limit, 1,024, would be met before the bound on connections is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = ports * (connections + SPARE_CONNECTIONS) + _OTHER_DESCRIPTORS
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    if hard < wanted:
        advice = f"Raise `ulimit -n` to {wanted}, or lower --max-connections."
        _log.warning("Only %d files may be open at once. %s", hard, advice)


def _remark_on(engine: Engine, settings: Settings, *, is_gpu_expected: bool) -> None:
    cpu, cuda = engine.hardware.cpu, engine.hardware.cuda
    for name, error in engine.plugins:
        if error:
            _log.warning("The plugin %s is broken, and was left out. %s", name, error)
    for orphan in engine.registry.orphans():
        _log.warning("%s", orphan)
    if cpu.no_compiler:
        _log.warning("Nothing will be fused, and NumPy will serve. %s", cpu.no_compiler)
    if settings.device == "auto" and cuda.absent:
        level = logging.WARNING if is_gpu_expected else logging.INFO
        _log.log(level, "Running on the CPU, with no GPU. %s", cuda.absent)


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        address = (settings.host, settings.port)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise Unavailable(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None
    for option in SOCKET_OPTIONS:  # which its connections inherit
        listener.setsockopt(*option)
    return listener


def _stop_at_end_of_input(server: Server) -> None:
    """The pipe closes when the parent does, however that ends."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    server.should_exit = True
