"""The threads on which the CPU's native steps run."""

import ctypes
import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

from opyard_service.codegen import scalars
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.queue.call_context import SLICE_SECONDS

_SOURCE = scalars.headers("cpu.h", "scheduler.h") + (
    resources.files(__package__).joinpath("launcher.c").read_text()
)
_WORD = ctypes.c_int64
_LAUNCHERS: list[ctypes.CDLL] = []
"""Their helpers never end, so they must stay loaded."""


class ThreadPool:
    """Only a call that has a turn may use the functions of launcher.c."""

    def __init__(self, toolchain: Toolchain, threads: int, most_callers: int) -> None:
        self.toolchain = toolchain
        library = toolchain.load_at_start(_SOURCE)
        _LAUNCHERS.append(library)

        def brief(name: str, count: int) -> Callable[..., Any]:
            """It returns nothing, and keeps Python's lock."""
            return ctypes.PYFUNCTYPE(None, *[_WORD] * count)((name, library))

        for function, count in (
            (library.new_thread_pool, 3),
            (library.launch, 6),
            (library.finish, 2),
        ):
            function.restype, function.argtypes = _WORD, [_WORD] * count
        thread_pool = library.new_thread_pool(threads, most_callers, round(SLICE_SECONDS * 1e9))
        if not thread_pool:
            raise MemoryError("The system has no memory for the CPU's thread pool.")
        self.launch = functools.partial(library.launch, thread_pool)
        self.set_callers = functools.partial(brief("set_callers", 2), thread_pool)
        self.rest = functools.partial(brief("rest", 1), thread_pool)
        self._leave_behind = functools.partial(brief("leave_behind", 6), thread_pool)
        self._finish = functools.partial(library.finish, thread_pool)
        self._free_tails = list(reversed(range(most_callers)))
        functions = (library.call_kernel, library.read_clock)
        addresses = (ctypes.cast(x, ctypes.c_void_p).value for x in functions)
        self.for_routines = thread_pool, threads, *addresses
        """The first fields of `Run` in routine.h."""

    def leave_behind(self, table: int, first: int, end: int, slots: int) -> int:
        """Gives the number with which `finish` must be called."""
        self._leave_behind(tail := self._free_tails.pop(), table, first, end, slots)
        return tail

    def finish(self, tail: int) -> int:
        status: int = self._finish(tail)
        self._free_tails.append(tail)
        return status
