"""A client's kernel as source, and what it is built into."""

import contextlib
import dataclasses
import functools
import math
import os
import signal
import subprocess
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from opyard._core.errors import KernelFailed, Rejected, Unavailable
from opyard_service.devices.compiling.environment import without_secrets
from opyard_service.devices.compiling.scratch import scratch_folder
from opyard_service.devices.cpu.health import CompilerFailed
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.native import abi
from opyard_service.registry.conditions import Expression
from opyard_service.registry.facts import facts_of
from opyard_service.registry.op import Call

if TYPE_CHECKING:
    from opyard_service.devices.cuda.compiler import Compiler

_HOST = resources.files(__package__).joinpath("host.c").read_text()
_INTERLEAVING = resources.files(__package__).joinpath("interleaving.c").read_text()
_COMPILE_SECONDS = 60
_LIMITED = ("sh", "-c", f'ulimit -v {2**21}; ulimit -f {2**19}; exec "$@"', "sh")
_LONGEST_LOG = 4000
# NVRTC has no standard headers, but it and opyard.h declare what kernels take from these.
_ALREADY_DECLARED = ("cuda_runtime.h", "math.h", "stdbool.h", "stddef.h", "stdint.h")


class Sizes(NamedTuple):
    scratch: int
    launch: tuple[int, ...]
    """For CUDA: the grid's three lengths, the block's three, and the shared bytes."""


@dataclass(frozen=True)
class Code:
    """All but the first two are expressions in the language of conditions."""

    source: str
    language: abi.Language
    scratch: str = "0"
    grid: str | None = None
    """By default, a thread for each element of the first output."""
    block: str = "256"
    shared: str = "0"

    @functools.cached_property
    def expressions(self) -> dict[str, Expression]:
        texts = dataclasses.asdict(self).items()
        return {k: Expression(text) for k, text in list(texts)[2:] if text is not None}

    @property
    def device(self) -> str:
        return "cuda" if self.language == "cuda" else "cpu"

    def sizes(self, call: Call) -> Sizes:
        facts = facts_of(call)

        def counts(name: str, most: int) -> tuple[int, ...]:
            found = self.expressions[name].counts(facts)
            if not 1 <= len(found) <= most:
                raise Rejected(f"{name} is 1 to {most} numbers, not {found}.")
            return found + (1,) * (most - len(found))

        block = counts("block", 3)
        blocks = -(-call.out.size // max(math.prod(block), 1))
        grid = (blocks, 1, 1) if self.grid is None else counts("grid", 3)
        if max(launch := (*grid, *block, *counts("shared", 1))) >= 2**31:
            raise Rejected(f"The grid {grid} or the block {block} is too large for {call}.")
        return Sizes(counts("scratch", 1)[0], launch)


def build_worker(
    source: str, header: str, toolchain: Toolchain, *, interleaves: bool = False
) -> bytes:
    """The executable of a process that runs this C kernel. A compile error is `Rejected`.
    One that `interleaves` its threads is for finding races."""
    ours = {"host.c": _HOST} | ({"interleaving.c": _INTERLEAVING} if interleaves else {})
    identity = "\n".join([toolchain.identity, *ours.values(), header, source])
    path = toolchain.cache.path(identity, ".worker")
    if (executable := toolchain.cache.read(path)) is None:
        with scratch_folder() as folder:
            for name, text in {"kernel.c": source, "opyard.h": header, **ours}.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            command = [*toolchain.command, "-fopenmp", "-I.", "-include", "opyard.h"]
            try:
                checks = ["-fmax-errors=10", *["-fsanitize=thread"] * interleaves]
                _compile([*command, *checks, "-c", "kernel.c"], folder)
                _compile([*command, "-o", "worker", "kernel.o", *ours, "-lm"], folder)
            except Rejected:
                _require_working(toolchain)
                raise
            toolchain.cache.write(path, executable := Path(folder, "worker").read_bytes())
    return executable


def _require_working(toolchain: Toolchain) -> None:
    """A kernel must not be blamed, and left unverified for good, for a compiler that is broken."""
    try:
        toolchain.require_working()
    except CompilerFailed as error:
        raise Unavailable(f"The server cannot compile kernels now. {error}") from None


def _compile(command: list[str], folder: str) -> None:
    with (
        Path(folder, "log").open("w+", errors="replace") as log,
        subprocess.Popen(
            [*_LIMITED, *command],
            cwd=folder,
            env=without_secrets() | {"TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as compiler,
    ):
        try:
            compiler.wait(_COMPILE_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(compiler.pid, signal.SIGKILL)
            raise Rejected(f"The kernel did not compile within {_COMPILE_SECONDS} s.") from None
        if compiler.returncode:
            log.seek(0)
            raise Rejected(f"The kernel does not compile:\n{log.read(_LONGEST_LOG).strip()}")


def build_cubin(source: str, header: str, compiler: "Compiler") -> bytes:
    try:
        headers = {"opyard.h": header, **dict.fromkeys(_ALREADY_DECLARED, "")}
        return compiler.build(f"#include <opyard.h>\n#line 1\n{source}", headers)
    except KernelFailed as error:
        raise Rejected(f"The kernel does not compile. {error}") from None
