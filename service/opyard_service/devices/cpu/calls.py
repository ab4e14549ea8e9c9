"""The calls of native kernels that a plan's steps make."""

import array
from collections.abc import Hashable
from typing import Any, NamedTuple

from opyard._core.lengths import deferred
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.words import Function
from opyard_service.devices.meters import KernelMeters
from opyard_service.devices.steps import Pointer, pointer, pointers_of
from opyard_service.registry.launch import Native

PARALLEL_STEP = 8_000  # nanoseconds of work


class NativeCall(NamedTuple):
    step: int
    native: Native
    pointers: list[Pointer]
    threads: int
    meter: "array.array[float]"

    @property
    def words(self) -> list[Any]:
        """As `call_kernel` in launcher.c takes them."""
        native = self.native
        params: list[Any] = list(native.params)
        if native.epilogue:
            params[0] = Function(native.epilogue, "epilogue")
        kernel = Function(native.source, native.entry)
        return [kernel, self.meter.buffer_info()[0], self.threads, *params]


class Kept(NamedTuple):
    """A constant buffer that stays with a resident input's storage."""

    slot: int
    offset: int
    nbytes: int
    layout: Hashable


class Calls:
    def __init__(self, plan: Plan, meters: KernelMeters, is_parallel: int) -> None:
        self._plan, self._meters, self._is_parallel = plan, meters, is_parallel
        self.kept: list[tuple[Kept, NativeCall]] = []
        """Their slots follow the plan's. Each has the call that builds slot 1 from slot 0."""

    def of(self, index: int) -> list[NativeCall]:
        """The step's own call is the last."""
        step = self._plan.steps[index]
        native = step.launch.run
        assert isinstance(native, Native)
        pointers = pointers_of(step, step.scratch)
        if (buffer := step.launch.constant) is None:
            return [self._call(index, native, pointers)]
        if step.constant is not None:
            builds = [self._build(index)] if step.built_before == index else []
            return [*builds, self._call(index, native, [*pointers, pointer(step.constant)])]
        slot, offset = pointer(step.inputs[buffer.input])
        kept = (self._plan.slot_count + len(self.kept), 0)
        build = self._call(index, buffer.build, [(0, offset), (1, 0)])
        self.kept.append((Kept(slot, offset, buffer.nbytes, buffer.layout), build))
        return [self._call(index, native, [*pointers, kept])]

    def before(self, loop: int) -> list[NativeCall]:
        """They build the constant buffers whose sources the loop leaves alone."""
        steps = self._plan.steps
        inner = range(loop + 1, loop + 1 + steps[loop].inner_steps)
        return [self._build(at) for at in inner if steps[at].built_before == loop]

    def _build(self, index: int) -> NativeCall:
        step = self._plan.steps[index]
        assert step.launch.constant is not None
        source = step.inputs[step.launch.constant.input]
        return self._call(
            index, step.launch.constant.build, [pointer(source), pointer(step.constant)]
        )

    def _call(self, index: int, native: Native, pointers: list[Pointer]) -> NativeCall:
        step = self._plan.steps[index]
        threads = _threads(native.work, native.threads, self._is_parallel)
        meter = self._meters.of_step(step, "" if native is step.launch.run else ":constant")
        return NativeCall(index, native, pointers, threads, meter)


@deferred()
def _threads(work: int, most: int, is_parallel: int) -> int:
    return max(most, 1) if is_parallel and work >= PARALLEL_STEP else 1
