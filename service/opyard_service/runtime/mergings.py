"""Whether the calls of one plan merge, and the plans that merge them, for all of its lengths."""

import collections
import threading
from typing import NamedTuple

from opyard._core.errors import Error
from opyard._core.lengths import Binding, Guards
from opyard_service.compiler.plan import Plan
from opyard_service.compiler.transforms.merging import Batching, batching_of, compile_merged
from opyard_service.compiler.variants import MAX_VARIANTS
from opyard_service.devices.device import Device, Prepared
from opyard_service.devices.queue.call_context import CallContext


class Merged(NamedTuple):
    plan: Plan
    prepared: Prepared


class _Attempt(NamedTuple):
    size: int
    batching: Batching
    guards: Guards
    merged: Merged | None


class Mergings:
    """Each answer is found when a call first needs it, and serves all lengths that pass its guards.
    In the plan cache, the merged plans of one large graph would push each other out."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._batchings = collections.deque[tuple[Guards, Batching]](maxlen=MAX_VARIANTS)
        self._attempts = collections.deque[_Attempt](maxlen=MAX_VARIANTS)
        self._proving, self._compiling = threading.Lock(), threading.Lock()

    @property
    def plans(self) -> list[Plan]:
        return [each.merged.plan for each in self._attempts.copy() if each.merged]

    def batching(self, values: Binding) -> Batching:
        with self._proving:
            for guards, batching in self._batchings:
                if guards.admit(values):
                    return batching
            guards = self._plan.guards.with_hints(values)
            self._batchings.append((guards, batching := batching_of(self._plan, guards)))
            return batching

    def merged(self, values: Binding, batching: Batching, size: int) -> Merged | None:
        """None if there can be no plan for `size` calls, as under a limit on memory."""
        with self._compiling:
            for each in self._attempts:
                is_alike = (each.size, each.batching.stacked) == (size, batching.stacked)
                if is_alike and each.batching.cuts == batching.cuts and each.guards.admit(values):
                    return each.merged
            guards = self._plan.guards.with_hints(values)
            try:
                plan = compile_merged(self._plan, guards, batching, size)
                merged = Merged(plan, self._device.load(plan, CallContext()))
            except (Error, MemoryError):
                merged = None
            self._attempts.append(_Attempt(size, batching, guards, merged))
            return merged
