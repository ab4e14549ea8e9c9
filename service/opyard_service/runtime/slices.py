"""Slices of resident tensors. They need no plan, since a loop's keys would each need another."""

import time
from collections.abc import Hashable, Sequence
from typing import Any

from opyard._core.errors import Error
from opyard._core.spec import Spec
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import PlanMeter
from opyard_service.ir.strides import Strided, Strides, strides_of
from opyard_service.registry.signatures import Parameter
from opyard_service.runtime.cluster import ShardedTensor
from opyard_service.runtime.planner import Planner

SLICE = "slice"
_KEY = Parameter("key", "Index")


class Slicing:
    """Takes the views of one key. A plan has the last word on any call that it declines."""

    def __init__(self, key: Sequence[Any]) -> None:
        self._key = key
        self._last: tuple[Hashable, int, Spec, Strides] | None = None
        """A tensor's key, and where its view lies."""

    @classmethod
    def of(cls, op: str, args: Sequence[Any]) -> "Slicing | None":
        if op != SLICE or len(args) != 2:
            return None
        try:
            return cls(_KEY.coerce(args[1]))
        except Error:
            return None

    def take(self, inputs: Sequence[Tensor], planner: Planner) -> Tensor | None:
        start, x = time.monotonic(), inputs[0] if inputs else None
        # A write in place gives its tensor a completion, and may then put another in its place.
        if x is None or x.storage is None or x.is_pending or isinstance(x, ShardedTensor):
            return None
        if (last := self._last) is None or last[0] != x.key:
            try:
                part = Strided(x.array.shape, strides_of(x.array)).sliced(self._key)
            except Error:
                return None
            spec = Spec(part.shape, x.array.dtype)
            last = self._last = x.key, part.offset * spec.dtype.itemsize, spec, part.strides
        _, offset, spec, strides = last
        view = type(x)(x.view(offset, spec, strides), x.storage, x.offset + offset)
        meter = planner.meters.of((SLICE,), x.storage.device, is_built_in=True)
        PlanMeter(meter).count(time.monotonic() - start)
        return view
