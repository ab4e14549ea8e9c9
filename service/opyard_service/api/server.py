"""Both doors on one port."""

import asyncio
import socket
import time
from collections.abc import Callable

import uvicorn

from opyard_service.api import (
    administration,
    arrays,
    calls,
    kernels,
    models,
    ops,
    queries,
    survey,
    tensors,
)
from opyard_service.api.access import Access
from opyard_service.api.http import create_app
from opyard_service.api.routing import Routes
from opyard_service.api.stream import Streams
from opyard_service.publishing.catalog import Catalog

_TABLES = (queries, calls, tensors, ops, models, kernels, arrays, administration, survey)
ROUTES = Routes(route for table in _TABLES for route in table.routes)

# Far longer than any client keeps an idle connection, so that the two never race to close it.
_KEEP_ALIVE_SECONDS = 600
_SHUTDOWN_SECONDS = 5


class Server(uvicorn.Server):
    """`run(sockets=[listener])` serves until a signal, or until `should_exit` is set."""

    def __init__(self, catalog: Catalog, access: Access, on_ready: Callable[[], None]) -> None:
        self._streams = Streams(catalog, ROUTES, access)
        config = uvicorn.Config(
            create_app(catalog, ROUTES, access),
            http=self._streams.protocol(),
            loop="uvloop",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._on_ready = on_ready
        self.is_retired = False
        catalog.engine.hardware.cuda.on_loss = self.retire

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._loop = asyncio.get_running_loop()
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        self._streams.closing = True
        await super().shutdown(sockets)
        while self._streams.busy and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def retire(self) -> None:
        """From a request's thread: once this returns, any new request is left for a successor."""

        async def close_doors() -> None:
            for listener in self.servers:
                listener.close()
            # Only now, or a caller that is turned away could connect to this process again.
            self._streams.closing = True
            for connection in list(self.server_state.connections):
                connection.shutdown()
            self.should_exit = True

        self.is_retired = True
        asyncio.run_coroutine_threadsafe(close_doors(), self._loop).result()
