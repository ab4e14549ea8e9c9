"""A transport for Dask that only a server and its child processes can use.

Dask runs pickles from whoever reaches it, and its TLS is several times slower than its TCP. So a
local cluster talks over Unix sockets, at each end of which the kernel names the other's process.
In `opyard://PID:NUMBER`, PID is the server's, and NUMBER is the name that Linux gave the socket.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from distributed.comm import CommClosedError, parse_host_port, registry
from distributed.comm.core import BaseListener, Connector
from distributed.comm.tcp import MAX_BUFFER_SIZE, TCP
from tornado.iostream import IOStream
from tornado.tcpserver import TCPServer

SCHEME = "opyard"

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid and gid


def _is_ours(connection: socket.socket, server: int) -> bool:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    with contextlib.suppress(OSError):  # it has ended, or is in another namespace
        return uid == os.geteuid() and server in (pid, _parent_of(pid))
    return False


def _parent_of(pid: int) -> int:
    _state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(parent)


class _Socket(socket.socket):
    def setsockopt(self, level: int, *option: Any) -> None:
        """Dask sets TCP's timeouts on every stream."""
        if level != socket.IPPROTO_TCP:
            super().setsockopt(level, *option)


class _Listener(BaseListener):  # type: ignore[misc]
    prefix = f"{SCHEME}://"

    def __init__(
        self,
        location: str,
        handle: Callable[[TCP], Awaitable[None]],
        deserialize: bool,
        allow_offload: bool,
    ) -> None:
        super().__init__()
        self._server = int(parse_host_port(location, 0)[0])
        self._handle, self._deserialize, self._allow_offload = handle, deserialize, allow_offload
        self._acceptor = TCPServer(max_buffer_size=MAX_BUFFER_SIZE)
        self._acceptor.handle_stream = self._accept  # type: ignore[method-assign, assignment]

    async def start(self) -> None:
        listening = socket.socket(socket.AF_UNIX)
        listening.bind("")  # Linux picks five hex digits, in the namespace that has no files
        listening.listen(socket.SOMAXCONN)
        listening.setblocking(False)
        self._address = f"{self.prefix}{self._server}:{int(listening.getsockname()[1:], 16)}"
        self._acceptor.add_socket(listening)

    def stop(self) -> None:
        self._acceptor.stop()

    @property
    def listen_address(self) -> str:
        return self._address

    contact_address = listen_address

    async def _accept(self, stream: IOStream, _: object) -> None:
        if not _is_ours(stream.socket, self._server):
            stream.close()
            return
        stream.socket = _Socket(fileno=stream.socket.detach())
        stream.socket.setblocking(False)
        comm = TCP(stream, self._address, f"{self.prefix}{self._server}:0", self._deserialize)
        comm.allow_offload = self._allow_offload
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return
        await self._handle(comm)


class _Connector(Connector):  # type: ignore[misc]
    async def connect(self, address: str, deserialize: bool = True, **_: Any) -> TCP:
        server, number = parse_host_port(address)
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(_Socket(socket.AF_UNIX))
            connection.setblocking(False)  # it connects or fails at once, and Dask tries again
            connection.connect(f"\0{number:05x}")
            # Anyone may take the name of a worker that has died, and its replies are pickles too.
            if not _is_ours(connection, int(server)):
                raise CommClosedError(f"Another program listens at {SCHEME}://{address}.")
            on_failure.pop_all()
        stream = IOStream(connection, max_buffer_size=MAX_BUFFER_SIZE)
        return TCP(stream, f"{SCHEME}://{server}:0", f"{SCHEME}://{address}", deserialize)


class _Backend(registry.Backend):  # type: ignore[misc]
    def get_connector(self) -> _Connector:
        return _Connector()

    def get_listener(
        self, loc: str, handle_comm: Any, deserialize: bool, allow_offload: bool = True, **_: Any
    ) -> _Listener:
        return _Listener(loc, handle_comm, deserialize, allow_offload)

    def get_address_host(self, loc: str) -> str:
        return self.get_address_host_port(loc)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        server, number = parse_host_port(loc, 0)
        return server, number

    def resolve_address(self, loc: str) -> str:
        return loc

    def get_local_address_for(self, loc: str) -> str:
        return self.get_address_host(loc)


registry.backends[SCHEME] = _Backend()
