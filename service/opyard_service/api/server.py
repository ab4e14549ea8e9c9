"""The listening socket, a thread for each of its connections, and stopping."""

import contextlib
import logging
import select
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable

from opyard_service.api.access import Access
from opyard_service.api.dispatch import Dispatcher
from opyard_service.api.routes import (
    activity,
    administration,
    arrays,
    calls,
    inference,
    introspection,
    kernels,
    models,
    ops,
    queries,
    tensors,
)
from opyard_service.api.routing import Routes
from opyard_service.api.transports.connections import Connection
from opyard_service.api.transports.http.connection import HttpConnection
from opyard_service.api.transports.http.exchange import Endpoints
from opyard_service.api.transports.stream import Streams
from opyard_service.publishing.catalog import Catalog

_TABLES = (
    queries,
    calls,
    inference,
    tensors,
    ops,
    models,
    kernels,
    arrays,
    administration,
    introspection,
    activity,
)
ROUTES = Routes(route for table in _TABLES for route in table.routes)

_LOOK_SECONDS = 0.1
_DRAIN_LOOK_SECONDS = 0.01

_log = logging.getLogger("opyard")


class Server:
    def __init__(
        self,
        catalog: Catalog,
        access: Access,
        on_ready: Callable[[], None],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.dispatcher = Dispatcher(catalog, access)
        self.should_exit = self.is_retired = self._is_impatient = False
        self._connections = self.dispatcher.connections
        self._endpoints = Endpoints(self.dispatcher, ROUTES)
        self._streams = Streams(self.dispatcher, ROUTES)
        self._tls, self._on_ready = tls, on_ready
        self._accepting = threading.Lock()
        self._next_tick = 0.0
        self._failure: Exception | None = None
        catalog.engine.hardware.cuda.on_loss = self.retire

    def run(self, listener: socket.socket, prepare: Callable[[], None] = lambda: None) -> None:
        """Serve until `should_exit` is set and the running calls have ended.

        The server is ready once `prepare` has returned. If that raises, so does this.
        """
        connections = self._connections
        with listener:
            listener.setblocking(False)
            threading.Thread(
                target=self._start, args=[prepare], name="opyard-start", daemon=True
            ).start()
            while not self.should_exit:
                self._attend(listener, min(_LOOK_SECONDS, connections.tick))
            connections.is_draining = not self.is_retired
            if running := [each for each in connections.all() if each.finish()]:
                self._drain(listener, running)
            connections.is_closed = True
        for each in connections.all():
            each.drop()
        if self._failure:
            raise self._failure

    def handle_exit(self, number: int, _: object) -> None:
        """For a signal. A second Ctrl-C cuts the running calls off."""
        self._is_impatient |= self.should_exit and number == signal.SIGINT
        self.should_exit = True

    def retire(self) -> None:
        """From a request's thread: once this returns, any new request is left for a successor."""
        # Together, or a caller that is turned away could connect to this process again.
        with self._accepting:
            self.is_retired = self._connections.is_closed = self.should_exit = True
        # Now, or a client would try each of its idle connections in turn.
        for each in self._connections.all():
            if not each.finish():
                each.hang_up()

    def _start(self, prepare: Callable[[], None]) -> None:
        try:
            prepare()
            if not self.should_exit:
                self.dispatcher.is_starting = False
                self._on_ready()
        except Exception as error:
            if not self.should_exit:
                self._failure, self.should_exit = error, True

    def _drain(self, listener: socket.socket, running: list[Connection]) -> None:
        """The port stays open meanwhile, to say that the server is not ready."""
        _log.info("Stopping once the running calls end.", extra={"fields": {"calls": len(running)}})
        deadline = time.monotonic() + self._connections.bounds.drain_seconds
        while running and not self._is_impatient and time.monotonic() < deadline:
            self._attend(listener, _DRAIN_LOOK_SECONDS)
            still_open = set(self._connections.all())
            running = [each for each in running if each in still_open and not each.has_left()]
        if running:
            _log.warning(
                "Calls were cut off by the stop.", extra={"fields": {"calls": len(running)}}
            )

    def _attend(self, listener: socket.socket, seconds: float) -> None:
        """Take a connection if one comes in that time, and drop those that are overdue."""
        waiting = select.poll()
        if not self.is_retired:
            waiting.register(listener, select.POLLIN)
        if waiting.poll(seconds * 1000):
            try:
                with self._accepting, contextlib.suppress(BlockingIOError, ConnectionError):
                    if not self.is_retired:
                        self._accept(listener)
            except (OSError, RuntimeError, MemoryError) as error:  # no descriptor, or no thread
                _log.warning("A connection could not be taken: %s.", error)
                time.sleep(_LOOK_SECONDS)
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + self._connections.tick
            self._connections.drop_overdue()
        self.dispatcher.access.end_stale_streams()

    def _accept(self, listener: socket.socket) -> None:
        accepted, (host, port, *_) = listener.accept()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(accepted)
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            made = HttpConnection(accepted, address, self._tls, self._endpoints, self._streams)
            self._connections.add(made)
            on_failure.callback(self._connections.remove, made)
            threading.Thread(target=made.serve, name="opyard-connection", daemon=True).start()
            on_failure.pop_all()
