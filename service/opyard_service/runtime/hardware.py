"""A server's devices, and which of them a name or a call means."""

from collections.abc import Iterable, Iterator
from typing import Any

from opyard._core.errors import InvalidValue, NoKernel
from opyard._core.sbp import CLUSTER
from opyard_service.devices.compiling.compiles import Compiles
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cuda.backend import CudaBackend
from opyard_service.devices.device import Device
from opyard_service.registry.declarations import Declaration
from opyard_service.runtime.cluster import Cluster


class Hardware:
    def __init__(self, cpu: CpuDevice, cuda: CudaBackend) -> None:
        self.cpu, self.cuda = cpu, cuda
        self.default: Device = cuda.gpus[0] if cuda.gpus else cpu
        self.cluster: Cluster | None = None

    def __iter__(self) -> Iterator[Device]:
        """This machine's own."""
        return iter([self.cpu, *self.cuda.gpus])

    def kernels(self, declarations: Iterable[Declaration]) -> list[Declaration]:
        """Those that each op's own rules give it."""
        return [*self.cpu.kernels(declarations), *self.cuda.kernels(declarations)]

    def compiles(self) -> dict[str, Compiles[Any]]:
        """By the name of each device that has a compiler."""
        on_cpu = {self.cpu.name: self.cpu.toolchain.kernels} if self.cpu.toolchain else {}
        return {**on_cpu, **{gpu.name: gpu.kernels for gpu in self.cuda.gpus}}

    def trim(self) -> None:
        """Give idle memory back. Freeing what a GPU knows of, as it does the CPU's pinned memory,
        waits for its kernel and stalls its other calls, so a busy GPU puts that off."""
        idle = [gpu for gpu in self.cuda.gpus if not gpu.queue.is_busy]
        for gpu in idle:
            gpu.pool.trim()
        if len(idle) == len(self.cuda.gpus):
            self.cpu.pool.trim()

    def require_cluster(self) -> Cluster:
        self.choose(CLUSTER, set())
        assert self.cluster is not None
        return self.cluster

    def matching(self, name: str | None) -> list[Device]:
        """A kind, such as "cuda", names every device of that kind."""
        if name == CLUSTER:
            return [self.cluster] if self.cluster else []
        return [device for device in self if name in (None, device.name, device.kind)]

    def choose(self, name: str | None, homes: set[str]) -> Device:
        """The device of a call that asks for `name`, with resident inputs on `homes`."""
        if CLUSTER in (name, *homes):  # which takes what it needs from the server's memory
            name, homes = name or CLUSTER, homes - {"cpu"}
        matches = self.matching(name)
        if not matches:
            names = ", ".join(device.name for device in self)
            why = self.cuda.absent if name and name.startswith("cuda") else None
            why = "Start it with --cluster." if name == CLUSTER else why
            raise NoKernel(f"This server has no device {name!r}, only {names}. {why or ''}".strip())
        if not homes:
            return matches[0] if name else self.default
        for device in matches:
            if homes == {device.name}:
                return device
        asked = f", and the call asks for {name}" if name else ""
        raise InvalidValue(
            f"The inputs are on {' and '.join(sorted(homes))}{asked}. "
            "Move them to one device with to_device."
        )
