"""Running code that was written to block on an event loop, without blocking the loop.

The code runs in a greenlet. Where it would block, it hands an awaitable to the task that started
it, and goes on with the outcome. So it needs no twin written with `await`, which a user's traced
function could not have, and the blocking client pays nothing.
"""

import asyncio
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from greenlet import getcurrent, greenlet

from opyard._core.errors import InvalidType
from opyard._core.locks import Lock, Locks

P = ParamSpec("P")
T = TypeVar("T")

_MOST_IDLE = 32
_WOULD_BLOCK = (
    "This needs the server, and with an AsyncClient only what is awaited may reach it. "
    "Put operators, indexing and NumPy's functions in a jit function, or write "
    "`await yard.ops.add(a, b)` for `a + b`, and `await a.numpy()` to read an array."
)


class _Call(greenlet):
    """Runs one function after another, since a new greenlet maps fresh pages for its frames."""

    def __init__(self) -> None:
        self.held: list[Any] = []
        """The function to run, and then its result."""
        super().__init__(functools.partial(_run_each, self.held))


def _run_each(held: list[Any]) -> None:
    """It holds nothing between functions, not even its greenlet. One that raises ends it."""
    while True:
        held.append(held.pop()())
        getcurrent().parent.switch()  # type: ignore[union-attr]


class _Idle(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_IDLE = _Idle()


def awaitable(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Within another such call, as in a traced function, it gives its result at once."""

    @functools.wraps(function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Any:
        if isinstance(getcurrent(), _Call):
            return function(*args, **kwargs)
        call: Any = _run(functools.partial(function, *args, **kwargs))
        call.__qualname__ = start.__qualname__  # for the warning that it was never awaited
        return call

    return start


async def _run(function: Callable[[], Any]) -> Any:
    idle = _IDLE.calls
    call = idle.pop() if idle else _Call()
    call.parent, call.gr_context = getcurrent(), contextvars.copy_context()
    call.held.append(function)
    given = call.switch()
    while not call.held:
        try:
            outcome = await given()
        except BaseException as error:  # a cancellation too, so the call closes its connection
            given = call.throw(error)
        else:
            given = call.switch(outcome)
    call.gr_context = None
    if len(idle) < _MOST_IDLE:
        idle.append(call)
    return call.held.pop()


def wait(begin: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`await begin(*args, **kwargs)`, for code that runs under `awaitable`."""
    if not isinstance(call := getcurrent(), _Call):
        raise InvalidType(_WOULD_BLOCK)
    assert call.parent is not None
    outcome: T = call.parent.switch(functools.partial(begin, *args, **kwargs))
    return outcome


class _TaskLock:
    """A thread's lock would let in every task of that thread."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._holder: object = None
        self._depth = 0

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._holder is not getcurrent():
            try:
                wait(self._take, None if timeout < 0 else timeout)
            except TimeoutError:
                return False
            self._holder = getcurrent()
        self._depth += 1
        return True

    async def _take(self, timeout: float | None) -> None:
        async with asyncio.timeout(timeout):
            await self._lock.acquire()

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
            self._lock.release()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


class TaskLocks(Locks):
    __slots__ = ()

    def _new(self) -> Lock:
        return _TaskLock()
