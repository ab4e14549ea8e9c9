"""`AsyncClient`: the blocking client's own methods, awaited."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from opyard._array.array import Array
from opyard._client.async_transports import AsyncConnection
from opyard._client.awaiting import TaskLocks, awaitable
from opyard._client.backoff import RETRY_SECONDS
from opyard._client.calls import Caller
from opyard._client.catalog import Call, Mirror, OpFunction, Ops
from opyard._client.client import Client, checked_timeout
from opyard._client.connection import Traffic, Transport
from opyard._client.transports import Verify
from opyard._core.errors import InvalidType, Unavailable
from opyard._core.reports import Step
from opyard._tracing.jit import Jitted

P = ParamSpec("P")
T = TypeVar("T")

MAX_IN_FLIGHT = 32


class AsyncArray(Array):
    """A resident array of an `AsyncClient`. Its operators work only inside a jit function."""

    __slots__ = ()
    _locks = TaskLocks

    numpy = awaitable(Array.numpy)  # type: ignore[assignment]
    item = awaitable(Array.item)
    tolist = awaitable(Array.tolist)
    to_device = awaitable(Array.to_device)  # type: ignore[assignment]
    to_sbp = awaitable(Array.to_sbp)
    wait = awaitable(Array.wait)  # type: ignore[assignment]
    free = awaitable(Array.free)  # type: ignore[assignment]

    def __repr__(self) -> str:
        """Without the id, which a view may have to ask the server for."""
        return f"AsyncArray({self._value.spec}, device={self.device!r})"

    __str__ = __repr__


class AsyncJitted(Jitted):
    __call__ = awaitable(Jitted.__call__)
    explain = awaitable(Jitted.explain)  # type: ignore[assignment]


class _Caller(Caller):
    array_type = AsyncArray


class _Ops(Ops):
    """The catalog as it was last listed. A call finds a registered op that is newer."""

    def __getitem__(self, name: str) -> OpFunction:
        if not (isinstance(name, str) and "." in name):
            self._mirror.last_seen(name)
        return OpFunction(name, self._mirror.last_seen, self._call)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._mirror.listed

    def __iter__(self) -> Iterator[str]:
        return iter(self._mirror.listed)

    def __len__(self) -> int:
        return len(self._mirror.listed)


class _Client(Client):
    _jitted = AsyncJitted

    def _ops(self, mirror: Mirror, call: Call) -> Ops:
        return _Ops(mirror, awaitable(call))


def _awaited(
    method: Callable[Concatenate[Client, P], T], *, changes_ops: bool = False
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    def on_client(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        result = method(self._client, *args, **kwargs)
        if changes_ops:
            self._client._caller.mirror.refreshed()
        return result

    return awaitable(on_client)


def _giving_array(
    method: Callable[Concatenate[Client, P], Array],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, AsyncArray]]:
    return _awaited(cast("Callable[Concatenate[Client, P], AsyncArray]", method))


class AsyncClient:
    """A client for asyncio, which connects on `async with`, or when it is awaited.

    It takes the arguments of `connect`. Calls beyond `max_in_flight` wait for their turn here.
    Cancelling a task drops its call on the server.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        timeout: float | None = None,
        transport: Transport = "auto",
        verify: Verify = True,
        *,
        retry_seconds: float = RETRY_SECONDS,
        max_in_flight: int = MAX_IN_FLIGHT,
    ) -> None:
        self._timeout = checked_timeout(timeout)
        self._open = functools.partial(
            AsyncConnection,
            url,
            token=token,
            timeout=timeout,
            transport=transport,
            verify=verify,
            retry_seconds=retry_seconds,
            max_in_flight=max_in_flight,
        )
        self._connecting = TaskLocks()
        self._connected: Client | None = None

    @awaitable
    def _connect(self) -> None:
        with self._connecting.own:
            if self._connected is None:
                self._connected = _Client._on(self._open(), _Caller, self._timeout)

    @property
    def _client(self) -> Client:
        if self._connected is None:
            raise Unavailable("This client has not connected. Use `async with`, or await it.")
        return self._connected

    @property
    def ops(self) -> Ops:
        return self._client.ops

    @property
    def xp(self) -> Any:
        """The Array API namespace, for use inside a jit function."""
        return self._client.xp

    @property
    def url(self) -> str:
        return self._client.url

    @property
    def transport(self) -> Transport:
        return self._client.transport

    @property
    def traffic(self) -> Traffic:
        return self._client.traffic

    def using(self, **options: Any) -> Self:
        """A view of this client, with the options of `Client.using`."""
        view = copy.copy(self)
        view._connected = self._client.using(**options)
        return view

    def jit(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """As `Client.jit`. The function is an ordinary one, and its calls are awaited."""
        if function is None:
            return functools.partial(self.jit, **options)
        if inspect.iscoroutinefunction(function):
            raise InvalidType("A jit function is written with def, and awaits nothing.")
        return self._client.jit(function, **options)

    def profile(self) -> contextlib.AbstractContextManager[list[Step]]:
        """Collect the steps that this task's calls run, and those of the tasks that it starts."""
        return self._client.profile()

    @awaitable
    def refresh(self) -> None:
        """List the catalog again, for `in`, iteration and `help` to see what others registered."""
        self._client._caller.mirror.refreshed()

    put = _giving_array(Client.put)
    get = _giving_array(Client.get)
    arrays = _awaited(Client.arrays)
    delete = _awaited(Client.delete)
    infer = _awaited(Client.infer)
    explain = _awaited(Client.explain)
    kernels = _awaited(Client.kernels)
    has_kernel = _awaited(Client.has_kernel)
    register_op = _awaited(Client.register_op, changes_ops=True)
    load_onnx = _awaited(Client.load_onnx, changes_ops=True)
    rollback = _awaited(Client.rollback, changes_ops=True)
    remove_op = _awaited(Client.remove_op, changes_ops=True)
    register_kernel = _awaited(Client.register_kernel)
    disable_kernel = _awaited(Client.disable_kernel)
    enable_kernel = _awaited(Client.enable_kernel)
    remove_kernel = _awaited(Client.remove_kernel)

    @awaitable
    def close(self) -> None:
        if self._connected is not None:
            self._connected.close()

    aclose = close

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"Async{self._connected!r}" if self._connected else "AsyncClient(not connected)"
