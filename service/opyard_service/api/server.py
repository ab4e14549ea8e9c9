"""Both transports on one port."""

import asyncio
import functools
import logging
import socket
import ssl
import time
from collections.abc import Callable

import uvicorn

from opyard_service.api.access import Access
from opyard_service.api.routes import (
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
from opyard_service.api.transports.access_log import AccessLog
from opyard_service.api.transports.connections import Connection, Connections
from opyard_service.api.transports.http import create_app
from opyard_service.api.transports.http_connection import HttpConnection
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
)
ROUTES = Routes(route for table in _TABLES for route in table.routes)

_LOOK_SECONDS = 0.01
_NEVER = 10**6
"""For uvicorn's timer of idle connections, since `Connections` times those of both transports."""

_log = logging.getLogger("opyard")


class Server(uvicorn.Server):
    """`run(sockets=[listener])` serves until a signal, or until `should_exit` is set."""

    def __init__(
        self,
        catalog: Catalog,
        access: Access,
        on_ready: Callable[[], None],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._bounds = catalog.engine.bounds
        self._connections = connections = Connections(self._bounds)
        access_log = AccessLog(catalog.engine.registry)
        config = uvicorn.Config(
            create_app(catalog, ROUTES, access, connections, access_log),
            interface="asgi3",
            loop="uvloop",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # its warnings are about what callers send, and any caller can
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_NEVER,
        )
        super().__init__(config)
        streams = Streams(catalog, ROUTES, access, connections, access_log)
        self._new_connection = functools.partial(
            HttpConnection,
            connections,
            access_log,
            streams,
            config=config,
            server_state=self.server_state,
        )
        self._access, self._tls, self._on_ready = access, tls, on_ready
        self.is_retired = False
        catalog.engine.hardware.cuda.on_loss = self.retire

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own listeners would give a TLS handshake a fixed minute.
        await super().startup([])
        self._loop = asyncio.get_running_loop()
        patience = self._bounds.stall_seconds if self._tls else None
        for listener in sockets or ():
            server = await self._loop.create_server(
                self._new_connection,
                sock=listener,
                backlog=self.config.backlog,
                ssl=self._tls,
                ssl_handshake_timeout=patience,
                ssl_shutdown_timeout=patience,
            )
            self.servers.append(server)
        self._watching = [asyncio.create_task(x.watch()) for x in (self._connections, self._access)]
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open meanwhile, to say that the server is not ready."""
        connections = self._connections
        connections.is_draining = not self.is_retired
        if running := [each for each in connections.all() if each.finish()]:
            await self._drain(running)
        connections.is_closed = True
        for server in self.servers:
            server.close()
        for each in connections.all():
            each.drop()
        await asyncio.sleep(_LOOK_SECONDS)  # in which the loop tells those that they are closed

    async def _drain(self, running: list[Connection]) -> None:
        _log.info("Stopping once the running calls end.", extra={"fields": {"calls": len(running)}})
        deadline = time.monotonic() + self._bounds.drain_seconds
        while running and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_SECONDS)
            still_open = set(self._connections.all())
            running = [each for each in running if each in still_open and not each.has_left()]
        if running:
            _log.warning(
                "Calls were cut off by the stop.", extra={"fields": {"calls": len(running)}}
            )

    def retire(self) -> None:
        """From a request's thread: once this returns, any new request is left for a successor."""

        async def stop_accepting() -> None:
            for listener in self.servers:
                listener.close()
            # Only now, or a caller that is turned away could connect to this process again.
            self._connections.is_closed = True
            for connection in list(self.server_state.connections):
                connection.shutdown()
            self.should_exit = True

        self.is_retired = True
        asyncio.run_coroutine_threadsafe(stop_accepting(), self._loop).result()
