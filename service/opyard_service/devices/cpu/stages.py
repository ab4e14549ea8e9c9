"""Steps made ready to run on the CPU: their kernels loaded, and native ones joined into tables."""

import array
import ctypes
import itertools
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.steps import Pointer, Seconds, Slots, Stage, pointer, python_stage
from opyard_service.devices.storage import Tensor
from opyard_service.registry.launch import ConstantBuffer, Native

LAUNCHER = resources.files(__package__).joinpath("launcher.c").read_text()

_WAKING_NANOSECONDS = 350_000  # the launch thread and its team, and then the caller's thread
_PARALLEL_STEP = 8_000  # nanoseconds of work


class _NativeCall(NamedTuple):
    step: int
    native: Native
    pointers: list[Pointer]


class _Kept(NamedTuple):
    """A constant buffer that stays with a resident input's storage."""

    source: Place
    buffer: ConstantBuffer
    build: Stage


class Stages:
    """Consecutive steps of a plan."""

    def __init__(
        self, plan: Plan, indices: Sequence[int], pool: HostPool, toolchain: Toolchain | None
    ) -> None:
        self._plan = plan
        self._pool = pool
        natives = [native for index in indices for native in _natives(plan.steps[index])]
        self.nanoseconds = sum(each.work / max(each.threads, 1) for each in natives)
        """Roughly, of its native steps."""
        self.parallel = sum(each.work for each in natives) - self.nanoseconds >= _WAKING_NANOSECONDS
        sources = [LAUNCHER, *(s for each in natives for s in (each.source, each.epilogue) if s)]
        self._libraries = toolchain.load(sources) if toolchain and natives else {}
        self._kept: list[_Kept] = []
        self._stages: list[Stage] = []
        runs = {index: plan.steps[index].launch.run for index in indices}
        for _, group in itertools.groupby(runs.items(), lambda each: callable(each[1])):
            calls = []
            for index, run in group:
                if isinstance(run, Native):
                    calls += self._native_calls(index, run)
                elif callable(run):
                    self._stages.append(python_stage(plan, index, run))
            if calls:
                self._stages.append(self._native_stage(calls))

    @property
    def has_constant_buffers(self) -> bool:
        return bool(self._kept)

    def add_constant_buffers(self, slots: Slots, seconds: Seconds) -> None:
        for kept in self._kept:
            slots.append(self._constant_buffer(kept, slots, seconds))

    def run(self, slots: Slots, seconds: Seconds) -> None:
        if self._kept:
            self.add_constant_buffers(slots, seconds)
        self.compute(slots, seconds)

    def compute(self, slots: Slots, seconds: Seconds) -> None:
        for stage in self._stages:
            stage(slots, seconds)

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

    def _native_calls(self, index: int, native: Native) -> list[_NativeCall]:
        step = self._plan.steps[index]
        pointers = [pointer(place) for place in (*step.inputs, *step.outputs, step.scratch)]
        if (buffer := step.launch.constant) is None:
            return [_NativeCall(index, native, pointers)]
        source = step.inputs[buffer.input]
        assert source is not None
        if step.constant is not None:
            build = _NativeCall(index, buffer.build, [pointer(source), pointer(step.constant)])
            return [build, _NativeCall(index, native, [*pointers, pointer(step.constant)])]
        slot = self._plan.first_buffer + len(self._plan.buffers) + len(self._kept)
        build = _NativeCall(index, buffer.build, [(0, source.offset), (1, 0)])
        self._kept.append(_Kept(source, buffer, self._native_stage([build])))
        return [_NativeCall(index, native, [*pointers, (slot, 0)])]

    def _function(self, source: str, name: str) -> int:
        return ctypes.c_void_p.from_buffer(getattr(self._libraries[source], name)).value or 0

    def _native_stage(self, calls: list[_NativeCall]) -> Stage:
        used = {slot: at for at, slot in enumerate({s for call in calls for s, _ in call.pointers})}
        table = array.array("q")
        for _, native, pointers in calls:
            address, params = self._function(native.source, native.entry), native.params
            if native.epilogue:
                params = (self._function(native.epilogue, "epilogue"), *params[1:])
            threads = native.threads if self.parallel and native.work >= _PARALLEL_STEP else 1
            table.extend((address, threads, len(pointers), len(params)))
            table.extend(number for slot, offset in pointers for number in (used[slot], offset))
            table.extend(params)
        launch, steps = self._libraries[LAUNCHER].launch, self._plan.steps
        launch.restype, launch.argtypes = ctypes.c_int64, [ctypes.c_int64] * 4

        def stage(slots: Slots, seconds: Seconds) -> None:
            addresses = array.array("q", [slots[slot].address for slot in used])
            times = array.array("d", () if seconds is None else bytes(8 * len(calls)))
            status = launch(_address(table), len(calls), _address(addresses), _address(times))
            if status:
                index, fault = divmod(status, 2**32)
                raise steps[calls[index].step].launch.faults[fault - 1].raised()
            if seconds is not None:
                for call, took in zip(calls, times, strict=True):
                    seconds[call.step] += took

        return stage


def _address(numbers: "array.array[Any]") -> int:
    return numbers.buffer_info()[0] if numbers else 0


def _natives(step: Step) -> list[Native]:
    run, buffer = step.launch.run, step.launch.constant
    return [run, *([buffer.build] if buffer else [])] if isinstance(run, Native) else []
