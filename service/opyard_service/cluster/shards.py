"""A shard as Dask holds it, and moves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray, bytes_of
from opyard_service.devices.device import Device
from opyard_service.devices.memory.storage import Tensor
from opyard_service.publishing.checks.usage import Usage
from opyard_service.store.session import Record

_NOTHING = np.empty(0)


class Shard:
    """It stays on its worker's device, with whatever kernels have built from it. It becomes a
    NumPy array only to travel, or for Dask to spill it.

    Its size is what it holds of the CPU's memory. Dask asks for that once, so it never changes.
    """

    def __init__(self, array: NDArray, nbytes: int | None = None) -> None:
        self._array = array
        self._resident: tuple[Tensor, Device] | None = None
        self._nbytes = array.nbytes if nbytes is None else nbytes

    @classmethod
    def of(cls, tensor: Tensor, device: Device, *, is_view: bool) -> "Shard":
        shard = cls(_NOTHING, 0 if is_view or device.kind != "cpu" else tensor.array.nbytes)
        shard._resident = tensor, device
        return shard

    def on(self, device: Device) -> Tensor:
        array = self._array
        if self._resident is None:
            self._resident = device.upload(np.require(array, requirements=["C", "A"])), device
            if device.kind == "cpu":
                self._array = _NOTHING
        return self._resident[0]

    def numpy(self) -> NDArray:
        array = self._array
        if self._resident is None or array is not _NOTHING:
            return np.require(array, requirements="C")
        tensor, device = self._resident
        if tensor.is_plain:
            return device.download(tensor)
        assert tensor.storage is not None
        whole, view = device.download(Tensor(tensor.storage.whole)), tensor.array
        memory = bytes_of(whole)
        return np.ndarray(view.shape, view.dtype, memory.data, tensor.offset, view.strides).copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # Dask receives a message's first array behind its header, at any address, and each later
        # one in memory of its own. Aligning a shard would take as much memory again.
        return _second, (np.zeros(1), self.numpy())

    def __sizeof__(self) -> int:
        return self._nbytes


def _second(_: NDArray, array: NDArray) -> Shard:
    return Shard(array)


class KernelNews(NamedTuple):
    """What a published kernel has done on a worker, since the last task that told of it."""

    record: Record
    usage: Usage
    wrong_calls: Sequence[tuple[Any, ...]]
    """The arguments of each `Call`, but for its op."""


@dataclass(eq=False, repr=False)
class Bundle:
    """What a Dask future holds."""

    shards: Sequence[Shard]
    seconds: Mapping[str, float] | None = None
    """Of each step of the task that made it, by the name of the step's first output."""
    news: Sequence[KernelNews] = ()

    def __sizeof__(self) -> int:
        return sum(shard.__sizeof__() for shard in self.shards)
