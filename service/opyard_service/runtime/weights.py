"""Stored arrays in memory: the weights of ops, and arrays that have a name."""

import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.spec import Spec
from opyard_service.compiler.passes.precompute import Weight
from opyard_service.devices.cpu.kernels.pieces import in_pieces
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.device import Device
from opyard_service.devices.memory.pool import Reservation
from opyard_service.devices.memory.storage import Tensor
from opyard_service.ir.strides import strides_of
from opyard_service.registry.op import Call

_IDLE_SECONDS = 600


class Weights:
    """Each is read from the store at its first use on a device, and counts against the quota."""

    def __init__(self, read_into: Callable[[str, NDArray], None], pool: HostPool) -> None:
        """`read_into` fills an array with the stored one of a digest."""
        self._read_into, self._pool = read_into, pool
        self.named: dict[str, tuple[str, Spec]] = {}
        """The digest and the spec for each name."""
        self._loaded = weakref.WeakValueDictionary[tuple[str, str], Tensor]()
        """By digest and device: all that a plan, a handle or `_recent` holds."""
        self._recent: dict[tuple[str, str], tuple[Tensor, float]] = {}
        self._loading = threading.Lock()

    def on(self, device: Device, weight: Weight) -> Tensor:
        key = (weight.digest, device.name)
        if (tensor := self._loaded.get(key)) is None:
            with self._loading:
                if (tensor := self._loaded.get(key)) is None:
                    device.quota.make_room(weight.spec.nbytes)
                    tensor = device.upload(weight.array(self.read, self._compute))
                    assert tensor.storage is not None
                    tensor.storage.is_stored, self._loaded[key] = True, tensor
        if weight.node is None:  # one that was computed goes with the last plan that reads it
            self._recent[key] = (tensor, time.monotonic())
        return tensor

    def read(self, digest: str, spec: Spec) -> NDArray:
        array = self._pool.empty(spec.shape, spec.dtype)
        self._read_into(digest, array)
        return array

    def _compute(self, call: Call, inputs: Sequence[NDArray | None]) -> list[NDArray]:
        """By the reference kernel, within the memory limit."""
        strides = [() if each is None else strides_of(each) for each in inputs]
        launch = in_pieces(call, strides, call.reference(np))
        assert callable(launch.run)
        with Reservation(self._pool) as workspace:
            workspace.grow(launch.workspace)
            return call.computed(inputs, launch.run, self._pool.empty)

    def forget(self, digests: Collection[str]) -> None:
        """Plans and handles that hold one of them keep it."""
        for key in [key for key in list(self._recent) if key[0] in digests]:
            self._recent.pop(key, None)

    def expire(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        before = time.monotonic() - idle_seconds
        for key in [key for key, (_, used) in list(self._recent.items()) if used <= before]:
            self._recent.pop(key, None)
