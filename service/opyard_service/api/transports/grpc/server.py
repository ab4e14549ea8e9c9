"""grpcio's server, with our limits, and the handler of each method."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc

from opyard._core.errors import Unavailable
from opyard._core.limits import LIMITS
from opyard_service.api.dispatch import Dispatcher, Exchange
from opyard_service.api.transports.connections import SPARE_CONNECTIONS
from opyard_service.api.transports.grpc import exchanges
from opyard_service.api.transports.grpc.exchanges import Refusal, Rpc
from opyard_service.api.transports.grpc.inference import MAX_MESSAGE_BYTES
from opyard_service.api.transports.grpc.methods import METHODS
from opyard_service.api.transports.grpc.schema import SERVICE
from opyard_service.api.transports.grpc.threads import Threads
from opyard_service.api.transports.prepared_calls import PreparedCalls

_COPIES = 4
"""Of a message at once, as it is received: grpcio's three, and then our tensors."""
_PING_MILLISECONDS = 1000


class Certificate(NamedTuple):
    """In PEM."""

    key: bytes
    chain: bytes


class GrpcServer:
    def __init__(
        self, dispatcher: Dispatcher, host: str, port: int, certificate: Certificate | None
    ) -> None:
        """Binds the port. `host` is as in a URL."""
        bounds = dispatcher.connections.bounds
        threads: Any = Threads()
        self._server = grpc.server(
            threads,
            [_Handlers(dispatcher)],
            options=list(_options(dispatcher).items()),
            # `Connections` refuses RPCs first, and knows which are probes.
            maximum_concurrent_rpcs=2 * (bounds.connections + SPARE_CONNECTIONS),
        )
        try:
            if certificate:
                credentials = grpc.ssl_server_credentials([certificate])
                self.port = self._server.add_secure_port(f"{host}:{port}", credentials)
            else:
                self.port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            advice = "Choose another --grpc-port or --host."
            raise Unavailable(f"Cannot listen for gRPC on {host}:{port}. {advice}") from None

    def __enter__(self) -> None:
        self._server.start()

    def __exit__(self, *_: object) -> None:
        self._server.stop(grace=0)


def _options(dispatcher: Dispatcher) -> dict[str, int]:
    bounds, memory = dispatcher.connections.bounds, dispatcher.engine.host_pool.limit
    wanted = {
        "so_reuseport": 0,  # or a second server would silently take some of the calls
        "max_receive_message_length": min(LIMITS.kserve_bytes, memory // _COPIES),
        "max_allowed_incoming_connections": bounds.connections + SPARE_CONNECTIONS,
        "max_connection_idle_ms": bounds.idle_seconds * 1000,
        "server_handshake_timeout_ms": bounds.stall_seconds * 1000,
        "keepalive_permit_without_calls": 1,
        "http2.min_ping_interval_without_data_ms": _PING_MILLISECONDS,
    }
    return {f"grpc.{key}": math.ceil(min(n, MAX_MESSAGE_BYTES)) for key, n in wanted.items()}


class _Handlers(grpc.GenericRpcHandler):
    """Each takes a stream of messages, which on the wire is the same as one. So it can check the
    caller's token before it asks for any."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._known = dispatcher, PreparedCalls()
        probe = functools.partial(exchanges.Probe, dispatcher=dispatcher)
        unary: dict[str, Callable[[Rpc], Exchange[bytes | Refusal]]] = {
            SERVICE + "ModelInfer": functools.partial(exchanges.Inferred, known=self._known),
            **{SERVICE + x: functools.partial(exchanges.Described, name=x) for x in METHODS},
            **{
                SERVICE + x: functools.partial(probe, name=x) for x in ("ServerLive", "ServerReady")
            },
            "/grpc.health.v1.Health/Check": functools.partial(probe, name="Check"),
        }
        self._handlers = {path: self._unary(make) for path, make in unary.items()}
        self._handlers[SERVICE + "ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
            self._stream
        )

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        unknown = functools.partial(exchanges.Unknown, method=method)
        return self._handlers.get(method) or self._unary(unknown)

    def _unary(self, make: Callable[[Rpc], Exchange[bytes | Refusal]]) -> Any:
        def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            rpc = Rpc(self._dispatcher, messages, context)
            try:
                if isinstance(reply := self._dispatcher.dispatch(make(rpc)), Refusal):
                    rpc.fail(reply)
                    reply = b""
                return rpc.sending(reply)
            finally:
                rpc.close_when_sent()

        return grpc.stream_unary_rpc_method_handler(handle)

    def _stream(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Its calls run one at a time, in order."""
        rpc, dispatch = Rpc(self._dispatcher, messages, context), self._dispatcher.dispatch
        try:
            reply = dispatch(exchanges.StreamOpening(rpc))
            while not isinstance(reply, Refusal):
                reply = b""
                rpc.room.shrink(rpc.room.nbytes)
                if (data := rpc.receive("idle")) is None:
                    return
                reply = dispatch(exchanges.Streamed(rpc, self._known, data))
                del data
                if not isinstance(reply, Refusal):
                    yield rpc.sending(reply)
            rpc.fail(reply)
        finally:
            rpc.close_when_sent()
