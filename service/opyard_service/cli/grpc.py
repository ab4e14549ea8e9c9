"""From settings to a gRPC server. Nothing of gRPC is imported without `--grpc-port`."""

import contextlib
import logging
import os

from opyard._core.errors import Unavailable
from opyard_service.api.dispatch import Dispatcher
from opyard_service.cli.settings import Settings


def grpc_server(
    settings: Settings, dispatcher: Dispatcher
) -> contextlib.AbstractContextManager[None]:
    """Its port is bound now, and it serves for the block."""
    if settings.grpc_port is None:
        return contextlib.nullcontext()
    # Its own messages would break the log's JSON, and no child of this process uses it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        from opyard_service.api.transports.grpc.server import Certificate, GrpcServer
    except ImportError as error:
        raise Unavailable(f'--grpc-port needs "opyard[grpc]" to be installed ({error}).') from None
    certificate = None
    if chain := settings.tls_cert:
        certificate = Certificate((settings.tls_key or chain).read_bytes(), chain.read_bytes())
    server = GrpcServer(dispatcher, settings.url_host, settings.grpc_port, certificate)
    dispatcher.catalog.served.grpc_port = server.port
    logging.getLogger("opyard").info("Serving gRPC on %s:%d.", settings.url_host, server.port)
    return server
