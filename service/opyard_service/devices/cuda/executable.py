"""A plan made ready to run on a GPU."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cupy.cuda import runtime

from opyard_service.compiler.plan import Plan, Step
from opyard_service.devices.cuda.launches import Launches
from opyard_service.devices.cuda.memory import CudaTensor, Temporaries
from opyard_service.devices.queue import Waiter
from opyard_service.devices.steps import (
    Seconds,
    Slots,
    Stage,
    constants_of,
    kept_results,
    python_stage,
    reader,
)
from opyard_service.devices.storage import Tensor
from opyard_service.registry.launch import Grid, View

if TYPE_CHECKING:
    from opyard_service.devices.cuda.device import CudaDevice


class CudaExecutable:
    """Each stage ends with the GPU idle, so nothing is freed or read while it is being written."""

    def __init__(self, plan: Plan, gpu: "CudaDevice") -> None:
        self._plan, self._gpu = plan, gpu
        on_host = plan.host_slots
        self._uploaded = [
            slot
            for slot, argument in enumerate(plan.arguments)
            if not argument.device and slot in plan.read_slots and slot not in on_host
        ]
        self._buffers = [
            (spec, slot in on_host) for slot, spec in enumerate(plan.buffers, plan.first_buffer)
        ]
        needed = [spec for spec, is_on_host in self._buffers if not is_on_host]
        needed += [plan.arguments[slot].spec for slot in self._uploaded]
        self._nbytes = sum(spec.nbytes for spec in needed)
        gpu.pool.require(self._nbytes)
        self._constants = [
            each if slot in on_host else gpu.copies_in([each.array])[0]
            for slot, each in enumerate(constants_of(plan), len(plan.arguments))
        ]
        gpu.functions(run.source for s in plan.steps if isinstance(run := s.launch.run, Grid))
        work = [at for at, step in enumerate(plan.steps) if not isinstance(step.launch.run, View)]
        self._stages: list[Stage] = []
        for kind, group in itertools.groupby(work, lambda at: _kind(plan.steps[at])):
            if kind == "cupy":
                self._stages += map(self._cupy_stage, group)
            elif kind == "host":
                self._stages.append(self._host_stage(list(group)))
            else:
                self._stages.append(Launches(plan, list(group), gpu).run)
        # CuPy keeps a cuBLAS handle for each thread, with megabytes that no limit would count.
        self._on_one_thread = any(_kind(plan.steps[at]) == "cupy" for at in work)
        self._outputs = [reader(plan, place) for place in plan.outputs]
        self._downloaded = [at for at, out in enumerate(plan.outputs) if out.slot not in on_host]

    def run(self, inputs: Sequence[Tensor], waiter: Waiter, seconds: Seconds) -> Sequence[Any]:
        with self._gpu.admission.of(self._nbytes, waiter):
            return self._run(inputs, waiter, seconds)

    def _run(self, inputs: Sequence[Tensor], waiter: Waiter, seconds: Seconds) -> Sequence[Any]:
        gpu, slots = self._gpu, [*inputs, *self._constants]
        with gpu.current():
            copies = gpu.copies_in([slots[slot].array for slot in self._uploaded])
            for slot, copy in zip(self._uploaded, copies, strict=True):
                slots[slot] = copy
            gpu.queue.run(
                lambda: self._compute(slots, seconds), waiter, parallel=self._on_one_thread
            )
            arrays = [read(slots) for read in self._outputs]
            if self._plan.keep:
                return kept_results(self._plan, slots, arrays, gpu.quota)
            results = gpu.copies_out([arrays[at] for at in self._downloaded])
            for at, result in zip(self._downloaded, results, strict=True):
                arrays[at] = result
            return arrays

    def _compute(self, slots: Slots, seconds: Seconds) -> None:
        gpu = self._gpu
        if self._on_one_thread:
            runtime.setDevice(gpu.index)
        slots += [
            Tensor(gpu.host.pool.empty(spec.shape, spec.dtype))
            if on_host
            else CudaTensor(gpu.pool.empty(spec.shape, spec.dtype))
            for spec, on_host in self._buffers
        ]
        for stage in self._stages:
            stage(slots, seconds)

    def _host_stage(self, indices: list[int]) -> Stage:
        host = self._gpu.host
        stages = host.stages(self._plan, indices)
        return lambda slots, seconds: host.queue.run(
            lambda: stages.run(slots, seconds), Waiter(), parallel=stages.parallel
        )

    def _cupy_stage(self, index: int) -> Stage:
        gpu, kernel = self._gpu, self._plan.steps[index].launch.run
        assert callable(kernel)
        return python_stage(
            self._plan,
            index,
            lambda *arrays: Temporaries(gpu.pool, gpu.stream).run(kernel, *arrays),
        )


def _kind(step: Step) -> str:
    return "host" if step.node.on_host else "cupy" if callable(step.launch.run) else "launches"
