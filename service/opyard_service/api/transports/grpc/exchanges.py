"""An RPC as a connection, and its messages as the exchanges that `Dispatcher` takes."""

import abc
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import grpc
from google.protobuf.json_format import ParseDict

from opyard._core.errors import Error, Malformed, NotFound, Unavailable
from opyard._core.wire.channel import Wait
from opyard_service.api.access import NOBODY, Access
from opyard_service.api.dispatch import Dispatcher, Exchange
from opyard_service.api.kserve import app as kserve
from opyard_service.api.routing import Context, Found
from opyard_service.api.transports.access_log import offered_id
from opyard_service.api.transports.connections import Connection
from opyard_service.api.transports.grpc.inference import Inference
from opyard_service.api.transports.grpc.methods import METHODS
from opyard_service.api.transports.grpc.schema import MESSAGES, SIGNATURES
from opyard_service.api.transports.grpc.wire import parsed
from opyard_service.api.transports.prepared_calls import PreparedCalls
from opyard_service.devices.memory.pool import Reservation
from opyard_service.publishing.principals import Principal

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ALREADY_EXISTS,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MOST_DETAIL_BYTES = 2000
"""It travels in a header, where a byte may take three, and clients take 8 KiB of those."""
_INFER = kserve.model_route_of("POST /infer", "", "")[0]
_SERVING, _NOT_SERVING = 1, 2


class Refusal(NamedTuple):
    status: int
    detail: str
    request_id: str


class Rpc(Connection):
    """It counts as a connection until its reply has been sent, or it is cancelled. grpcio shows
    only whole messages, so one that takes `--stall-seconds` has stalled."""

    transport_name = "grpc"

    def __init__(
        self, dispatcher: Dispatcher, messages: Iterator[bytes], context: grpc.ServicerContext
    ) -> None:
        self._connections = connections = dispatcher.connections
        super().__init__(
            connections.new_id(), urllib.parse.unquote(context.peer().partition(":")[2])
        )
        self._messages, self._context = messages, context
        self._received = self._sent = 0
        self._wait: Wait | None = None
        self.room = Reservation(dispatcher.engine.host_pool)
        """For its messages, which are grpcio's."""
        self.headers: dict[str, Any] = dict(context.invocation_metadata())
        # grpcio hides the host that was asked for. Only a web page could abuse that, and none
        # can send gRPC's header `te`.
        self.headers["host"] = "localhost"
        connections.add(self)

    def receive(self, wait: Wait = "receiving") -> bytes | None:
        """None, once its caller has no more to send or has left."""
        self._wait = wait
        try:
            data = next(self._messages, None)
        except grpc.RpcError:
            data = None
        self._wait = None
        self._received += len(data or b"")
        return data

    def sending(self, data: bytes) -> bytes:
        self._wait, self._sent = "sending", self._sent + len(data)
        return data

    def fail(self, refusal: Refusal) -> None:
        self._context.set_code(_CODES.get(refusal.status, grpc.StatusCode.INTERNAL))
        self._context.set_details(
            refusal.detail.encode()[:_MOST_DETAIL_BYTES].decode(errors="ignore")
        )
        self._context.set_trailing_metadata((("x-request-id", refusal.request_id),))

    def close_when_sent(self) -> None:
        if not self._context.add_callback(self._close):
            self._close()

    def traffic(self) -> tuple[int, int]:
        return self._received, self._sent

    def waiting(self) -> Wait | None:
        return self._wait

    def finish(self) -> bool:
        return self._wait != "idle"

    def drop(self) -> None:
        self._context.cancel()

    def has_left(self) -> bool:
        return not self._context.is_active()

    def _close(self) -> None:
        self.room.shrink(self.room.nbytes)
        self._connections.remove(self)


class _Exchange(Exchange[bytes | Refusal]):
    def __init__(self, rpc: Rpc, found: Found | None = None) -> None:
        self.connection = self._rpc = rpc
        self._found = found
        rpc.requests += 1

    @property
    def id(self) -> str:
        return offered_id(self._rpc.headers) or self._rpc.request_id

    def authenticate(self, access: Access) -> Principal:
        return access.check(self._rpc.headers, socket_inode=0)

    def find_route(self) -> Found | None:
        return self._found

    def refuse(self, problem: Mapping[str, Any]) -> bytes | Refusal:
        return Refusal(problem["status"], problem["detail"], problem["request_id"])

    @abc.abstractmethod
    def answer(self, context: Context) -> bytes: ...

    def _message(self) -> bytes:
        if (data := self._rpc.receive()) is None:
            raise Malformed("No whole message came, or it was longer than --max-kserve-bytes.")
        self._rpc.room.grow(len(data))
        return data


class Described(_Exchange):
    """A call of one of `METHODS`."""

    def __init__(self, rpc: Rpc, name: str) -> None:
        self._method, self._signature = METHODS[name], SIGNATURES[name]
        self._named: dict[str, str] = {}
        super().__init__(rpc, (self._method.route, self._named))

    def answer(self, context: Context) -> bytes:
        takes, gives = self._signature
        found, body = self._method.request(parsed(takes, self._message(), self._rpc.room.grow))
        self._named.update(found[1])
        reply = self._method.answer(context, found, body)
        encoded: bytes = ParseDict(reply, gives(), ignore_unknown_fields=True).SerializeToString()
        return encoded


class Inferred(_Exchange):
    def __init__(self, rpc: Rpc, known: PreparedCalls) -> None:
        super().__init__(rpc, (_INFER, named := dict[str, str]()))
        self._known, self._inference = known, Inference(named, is_streamed=False)

    def answer(self, context: Context) -> bytes:
        return self._inference.answer(context, self._known, self._message(), self._rpc.room)


class StreamOpening(_Exchange):
    """So that only a caller who may run can hold a stream open."""

    def __init__(self, rpc: Rpc) -> None:
        super().__init__(rpc, (_INFER, {}))

    def answer(self, context: Context) -> bytes:
        return b""


class Streamed(_Exchange):
    """Its failure is a message, unless the stream has no future."""

    def __init__(self, rpc: Rpc, known: PreparedCalls, data: bytes) -> None:
        super().__init__(rpc, (_INFER, named := dict[str, str]()))
        self._known, self._inference, self._data = known, Inference(named, is_streamed=True), data
        self._was_let_in = False

    def answer(self, context: Context) -> bytes:
        self._was_let_in = True
        self._rpc.room.grow(len(self._data))
        return self._inference.answer(context, self._known, self._data, self._rpc.room)

    def refuse(self, problem: Mapping[str, Any]) -> bytes | Refusal:
        if self._was_let_in:
            return self._inference.failure(problem["detail"])
        return super().refuse(problem)


class Probe(_Exchange):
    """Of the server's health, which anyone may ask. Its message is not read."""

    is_urgent = True

    def __init__(self, rpc: Rpc, dispatcher: Dispatcher, name: str) -> None:
        super().__init__(rpc)
        self._dispatcher, self._name = dispatcher, name

    def authenticate(self, access: Access) -> Principal:
        return NOBODY

    def answer(self, context: Context) -> bytes:
        if self._name == "ServerLive":
            reply = MESSAGES["Live"](live=True)
        elif self._name == "ServerReady":
            reply = MESSAGES["Ready"](ready=self._is_ready())
        else:
            reply = MESSAGES["Health"](status=_SERVING if self._is_ready() else _NOT_SERVING)
        encoded: bytes = reply.SerializeToString()
        return encoded

    def _is_ready(self) -> bool:
        try:
            self._dispatcher.require_ready(self._rpc)
        except Unavailable:
            return False
        return True


class Unknown(_Exchange):
    def __init__(self, rpc: Rpc, method: str) -> None:
        super().__init__(rpc)
        self._method = method

    def answer(self, context: Context) -> bytes:
        raise self._error()

    def _error(self) -> Error:
        reasons = (why for word, why in kserve.NOT_OFFERED_METHODS.items() if word in self._method)
        return NotFound(next(reasons, f"There is no method {self._method[:200]!r}."), status=501)
