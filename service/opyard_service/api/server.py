"""Both doors on one port."""

import socket
from collections.abc import Callable

import uvicorn

from opyard_service.api import calls, catalog, tensors
from opyard_service.api.access import Access
from opyard_service.api.http import create_app
from opyard_service.api.routing import Routes
from opyard_service.api.stream import Streams
from opyard_service.runtime.engine import Engine

ROUTES = Routes([*catalog.routes, *calls.routes, *tensors.routes])

# Far longer than any client keeps an idle connection, so that the two never race to close it.
_KEEP_ALIVE_SECONDS = 600
_SHUTDOWN_SECONDS = 5


class Server(uvicorn.Server):
    """`run(sockets=[listener])` serves until a signal, or until `should_exit` is set."""

    def __init__(self, engine: Engine, access: Access, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            create_app(engine, ROUTES, access),
            http=Streams(engine, ROUTES, access).protocol(),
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

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()
