"""The threads on which the CPU's native steps run."""

import ctypes
import functools
from importlib import resources

from opyard_service.codegen import scalars
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.queue.call_context import SLICE_SECONDS

_SOURCE = scalars.headers("cpu.h", "scheduler.h") + (
    resources.files(__package__).joinpath("launcher.c").read_text()
)
_LAUNCHERS: list[ctypes.CDLL] = []
"""Their helpers never end, so they must stay loaded."""


class ThreadPool:
    """Only a thread that has the device's turn may use the functions of launcher.c."""

    def __init__(self, toolchain: Toolchain, threads: int) -> None:
        self.toolchain = toolchain
        library = toolchain.load_at_start(_SOURCE)
        _LAUNCHERS.append(library)
        for function, count in (
            (library.new_thread_pool, 2),
            (library.launch, 7),
            (library.finish, 1),
        ):
            function.restype, function.argtypes = ctypes.c_int64, [ctypes.c_int64] * count
        thread_pool = library.new_thread_pool(threads, round(SLICE_SECONDS * 1e9))
        self.launch = functools.partial(library.launch, thread_pool)
        self.finish = functools.partial(library.finish, thread_pool)
        functions = (library.call_kernel, library.read_clock)
        addresses = (ctypes.cast(x, ctypes.c_void_p).value for x in functions)
        self.for_routines = thread_pool, threads, *addresses
        """The first fields of `Run` in routine.h."""
