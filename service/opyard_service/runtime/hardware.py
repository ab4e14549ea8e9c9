"""A server's devices, and which of them a name or a call means."""

from collections.abc import Iterable, Iterator

from opyard._errors import InvalidValue, NoKernel
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.cuda.backend import CudaBackend
from opyard_service.devices.device import Device
from opyard_service.registry.declarations import Declaration


class Hardware:
    def __init__(self, cpu: CpuDevice, cuda: CudaBackend) -> None:
        self.cpu, self.cuda = cpu, cuda
        self.default: Device = cuda.gpus[0] if cuda.gpus else cpu
        self.named = {device.name: device for device in self}

    def __iter__(self) -> Iterator[Device]:
        return iter([self.cpu, *self.cuda.gpus])

    def kernels(self, declarations: Iterable[Declaration]) -> list[Declaration]:
        """Those that each op's own rules give it."""
        return [*self.cpu.kernels(declarations), *self.cuda.kernels(declarations)]

    def matching(self, name: str | None) -> list[Device]:
        """A kind, such as "cuda", names every device of that kind."""
        return [device for device in self if name in (None, device.name, device.kind)]

    def choose(self, name: str | None, homes: set[str]) -> Device:
        """The device of a call that asks for `name`, with resident inputs on `homes`."""
        matches = self.matching(name)
        if not matches:
            names = ", ".join(device.name for device in self)
            why = self.cuda.absent if name and name.startswith("cuda") else None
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
