"""The threads on which the CPU's native steps run."""

import ctypes
import functools
from importlib import resources

from opyard_service.codegen import scalars
from opyard_service.devices.cpu.toolchain import Toolchain

_SOURCE = scalars.headers("cpu.h", "crew.h") + (
    resources.files(__package__).joinpath("launcher.c").read_text()
)


class Team:
    """Only a thread that has the device's turn may use the functions of launcher.c."""

    def __init__(self, toolchain: Toolchain, threads: int) -> None:
        self.toolchain = toolchain
        library = toolchain.load([_SOURCE])[_SOURCE]
        for function, count in ((library.new_team, 1), (library.launch, 6), (library.finish, 1)):
            function.restype, function.argtypes = ctypes.c_int64, [ctypes.c_int64] * count
        team = library.new_team(threads)
        self.launch = functools.partial(library.launch, team)
        self.finish = functools.partial(library.finish, team)

    def function(self, source: str, name: str) -> int:
        """Its address."""
        library = self.toolchain.load([source])[source]
        return ctypes.c_void_p.from_buffer(getattr(library, name)).value or 0
