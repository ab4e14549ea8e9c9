"""A plan made ready to run: its kernels loaded, and its native steps joined into tables."""

import array
import ctypes
import itertools
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opyard._dtypes import NDArray
from opyard._errors import Error, KernelFailed, LimitExceeded
from opyard._spec import Spec
from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.devices.cpu.pool import Pool
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.storage import Quota, Storage, Tensor
from opyard_service.registry.launch import ConstantBuffer, Native, contiguous_strides

LAUNCHER = resources.files(__package__).joinpath("launcher.c").read_text()

# Nanoseconds of work. A plan needs enough to pay for waking the launch thread and its team.
_PARALLEL_PLAN = 250_000
_PARALLEL_STEP = 8_000

Slots: TypeAlias = list[Tensor]
Seconds: TypeAlias = list[float] | None
"""Where each step's time is added, if the call is profiled."""
_Pointer: TypeAlias = tuple[int, int]
"""A slot, and an offset in bytes."""


class _NativeCall(NamedTuple):
    step: int
    native: Native
    pointers: list[_Pointer]


class _Kept(NamedTuple):
    """A constant buffer that stays with a resident input's storage."""

    source: Place
    buffer: ConstantBuffer
    build: Callable[[Slots, Seconds], None]


class Executable:
    def __init__(self, plan: Plan, pool: Pool, toolchain: Toolchain | None) -> None:
        self.plan = plan
        self._pool = pool
        self._constants = [Tensor(np.ascontiguousarray(c).reshape(c.shape)) for c in plan.constants]
        self._buffers = [(spec.shape, spec.dtype) for spec in plan.buffers]
        natives = [n for step in plan.steps for n in _natives(step)]
        self.parallel = sum(each.work for each in natives if each.threads > 1) >= _PARALLEL_PLAN
        sources = [LAUNCHER, *(native.source for native in natives)]
        self._libraries = toolchain.load(sources) if toolchain and natives else {}
        self._kept: list[_Kept] = []
        self._stages: list[Callable[[Slots, Seconds], None]] = []
        numbered = list(enumerate(plan.steps))
        for is_native, run in itertools.groupby(
            numbered, lambda each: not callable(each[1].launch.run)
        ):
            if not is_native:
                self._stages += [self._python_stage(*each) for each in run]
            elif calls := [call for each in run for call in self._native_calls(*each)]:
                self._stages.append(self._native_stage(calls))
        self._outputs = list(map(self._reader, plan.outputs))

    def run(self, inputs: Sequence[Tensor], seconds: Seconds = None) -> Slots:
        empty = self._pool.empty
        slots = [*inputs, *self._constants, *[Tensor(empty(*buffer)) for buffer in self._buffers]]
        for kept in self._kept:
            slots.append(self._constant_buffer(kept, slots, seconds))
        for stage in self._stages:
            stage(slots, seconds)
        return slots

    def arrays(self, slots: Slots) -> list[NDArray]:
        return [read(slots) for read in self._outputs]

    def residents(self, slots: Slots, quota: Quota) -> list[Tensor]:
        """The results as resident tensors. A view of a resident input shares its storage."""
        tensors = []
        for place, result in zip(self.plan.outputs, self.arrays(slots), strict=True):
            owner = slots[place.slot]
            storage = owner.storage or Storage(owner.array, quota)
            tensors.append(Tensor(result, storage, owner.offset + place.offset))
        return tensors

    def _constant_buffer(self, kept: _Kept, slots: Slots, seconds: Seconds) -> Tensor:
        source = slots[kept.source.slot]
        assert source.storage is not None

        def build() -> Tensor:
            built = Tensor(self._pool.empty((kept.buffer.nbytes,), np.dtype(np.uint8)))
            kept.build([source, built], seconds)
            return built

        return source.storage.constant(
            (source.offset + kept.source.offset, kept.buffer.layout), build
        )

    def _reader(self, place: Place | Spec | None) -> Callable[[Slots], Any]:
        if not isinstance(place, Place):
            return lambda _: place
        plan, (slot, offset, spec, strides) = self.plan, place
        if slot < len(plan.arguments):
            whole, whole_strides, _ = plan.arguments[slot]
        else:
            at = slot - len(plan.arguments)
            known = len(plan.constants)
            whole = Spec.of(plan.constants[at]) if at < known else plan.buffers[at - known]
            whole_strides = contiguous_strides(whole)
        is_alike = (spec.shape, spec.dtype, strides) == (whole.shape, whole.dtype, whole_strides)
        if is_alike and not offset:
            return lambda slots: slots[slot].array
        return lambda slots: slots[slot].view(offset, spec, strides)

    def _python_stage(self, index: int, step: Step) -> Callable[[Slots, Seconds], None]:
        # A header-only input has no place, and the kernel gets its spec.
        inputs = [p or spec for p, spec in zip(step.inputs, step.node.call.inputs, strict=True)]
        kernel, readers = step.launch.run, [self._reader(p) for p in (*inputs, *step.outputs)]
        assert callable(kernel)
        quiet = np.errstate(all="ignore")(kernel)

        def stage(slots: Slots, seconds: Seconds) -> None:
            start = time.perf_counter()
            try:
                quiet(*[read(slots) for read in readers])
            except Exception as error:
                raise _blamed(error, step) from error
            if seconds is not None:
                seconds[index] += time.perf_counter() - start

        return stage

    def _native_calls(self, index: int, step: Step) -> list[_NativeCall]:
        native, buffer = step.launch.run, step.launch.constant
        if not isinstance(native, Native):
            return []
        pointers = [_pointer(place) for place in (*step.inputs, *step.outputs, step.scratch)]
        if buffer is None:
            return [_NativeCall(index, native, pointers)]
        source = step.inputs[buffer.input]
        assert source is not None
        if step.constant is not None:
            build = _NativeCall(index, buffer.build, [_pointer(source), _pointer(step.constant)])
            return [build, _NativeCall(index, native, [*pointers, _pointer(step.constant)])]
        plan = self.plan
        slot = len(plan.arguments) + len(plan.constants) + len(plan.buffers) + len(self._kept)
        build = _NativeCall(index, buffer.build, [(0, source.offset), (1, 0)])
        self._kept.append(_Kept(source, buffer, self._native_stage([build])))
        return [_NativeCall(index, native, [*pointers, (slot, 0)])]

    def _native_stage(self, calls: list[_NativeCall]) -> Callable[[Slots, Seconds], None]:
        used = {slot: at for at, slot in enumerate({s for call in calls for s, _ in call.pointers})}
        table = array.array("q")
        for _, native, pointers in calls:
            kernel = getattr(self._libraries[native.source], native.entry)
            threads = native.threads if self.parallel and native.work >= _PARALLEL_STEP else 1
            address = ctypes.c_void_p.from_buffer(kernel).value or 0
            table.extend((address, threads, len(pointers), len(native.params)))
            table.extend(number for slot, offset in pointers for number in (used[slot], offset))
            table.extend(native.params)
        launch, steps = self._libraries[LAUNCHER].launch, self.plan.steps
        launch.restype, launch.argtypes = ctypes.c_int64, [ctypes.c_int64] * 4

        def stage(slots: Slots, seconds: Seconds) -> None:
            addresses = array.array("q", [slots[slot].address for slot in used])
            times = array.array("d", () if seconds is None else bytes(8 * len(calls)))
            status = launch(_address(table), len(calls), _address(addresses), _address(times))
            if status:
                index, fault = divmod(status, 2**32)
                error, message, origin = steps[calls[index].step].launch.faults[fault - 1]
                raise error(message, node=origin or "")
            if seconds is not None:
                for call, took in zip(calls, times, strict=True):
                    seconds[call.step] += took

        return stage


def _address(numbers: "array.array[Any]") -> int:
    return numbers.buffer_info()[0] if numbers else 0


def _pointer(place: Place | None) -> _Pointer:
    return (place.slot, place.offset) if place else (0, 0)


def _natives(step: Step) -> list[Native]:
    run, buffer = step.launch.run, step.launch.constant
    return [run, *([buffer.build] if buffer else [])] if isinstance(run, Native) else []


def _blamed(error: Exception, step: Step) -> Error:
    if isinstance(error, MemoryError):
        error = LimitExceeded(f"{step.node.call} ran out of memory: {error}")
    elif not isinstance(error, Error):
        error = KernelFailed(f"{step.node.call} failed: {error!r}")
    error.context.setdefault("node", step.node.origin or "")
    return error
