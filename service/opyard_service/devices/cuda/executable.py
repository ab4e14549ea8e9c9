"""A plan made ready to run on a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cupy.cuda import runtime

from opyard_service.compiler.plan import Plan, Step
from opyard_service.devices.cuda.gpu import Gpu
from opyard_service.devices.cuda.launches import Launches, length_of
from opyard_service.devices.cuda.memory import CudaTensor, Temporaries
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import (
    Seconds,
    Slots,
    Stage,
    constants_of,
    kept_results,
    promised,
    python_stage,
    reader,
    readers_of,
    run_stages,
    steps_before_reply,
)
from opyard_service.registry.launch import Grid, View

SLICE_LENGTH = 200
"""Nothing stops a CUDA graph, so one ends with the step that brings it to about 20 ms."""


class CudaExecutable:
    """Each stage ends with the GPU idle, so nothing is freed or read while it is being written."""

    def __init__(self, plan: Plan, gpu: Gpu, context: CallContext) -> None:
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
        runs = (step.launch.run for step in plan.steps)
        modules = gpu.kernels.load((run.source for run in runs if isinstance(run, Grid)), context)
        work = [at for at, step in enumerate(plan.steps) if not isinstance(step.launch.run, View)]
        self._stages: list[Stage] = []
        for kind, group in itertools.groupby(work, lambda at: _kind(plan.steps[at])):
            if kind == "cupy":
                self._stages += map(self._cupy_stage, group)
            elif kind == "host":
                self._stages.append(self._host_stage(list(group), context))
            else:
                self._stages += (Launches(plan, s, gpu, modules).run for s in _slices(plan, group))
        # CuPy keeps a cuBLAS handle for each thread, with megabytes that no limit would count.
        self._on_one_thread = any(_kind(plan.steps[at]) == "cupy" for at in work)
        self._outputs = reader(plan, plan.outputs)
        self._downloaded = [at for at, out in enumerate(plan.outputs) if out.slot not in on_host]
        is_on_gpu = all(_kind(step) == "launches" for step in plan.steps)
        is_long = sum(length_of(plan.steps[at]) for at in work) >= 1
        # A card can fail at any step, and a write would then have lost the old values.
        is_safe = not (plan.writes or steps_before_reply(plan))
        self._replies_early = is_on_gpu and is_long and is_safe

    def run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        with self._gpu.memory_admission.of(self._nbytes, context):
            return self._run(inputs, context, seconds)

    def _run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        gpu, slots = self._gpu, [*inputs, *self._constants]
        with gpu.current():
            copies = gpu.copies_in([slots[slot].array for slot in self._uploaded])
            for slot, copy in zip(self._uploaded, copies, strict=True):
                slots[slot] = copy
            if self._replies_early and context.wants_early_reply and not context.has_turn:
                return self._start(slots, context)
            gpu.queue.run(
                lambda: self._compute(slots, seconds, context),
                context,
                on_own_thread=self._on_one_thread,
            )
            arrays = self._outputs(slots)
            if self._plan.keep:
                return kept_results(self._plan, slots, arrays, gpu.quota)
            results = gpu.copies_out([arrays[at] for at in self._downloaded])
            for at, result in zip(self._downloaded, results, strict=True):
                arrays[at] = result
            return arrays

    def _start(self, slots: Slots, context: CallContext) -> list[Tensor]:
        def rest(readers: CallContext) -> None:
            with self._gpu.current():
                run_stages(self._stages, slots, None, readers)

        def prepare() -> tuple[list[Tensor], Callable[[], None]]:
            slots.extend(self._fresh_buffers())
            arrays = self._outputs(slots)
            results = kept_results(self._plan, slots, arrays, self._gpu.quota)
            return results, functools.partial(rest, readers_of(results))

        return promised(self._plan, *self._gpu.queue.start(prepare, context))

    def _compute(self, slots: Slots, seconds: Seconds, context: CallContext) -> None:
        if self._on_one_thread:
            runtime.setDevice(self._gpu.index)
        slots += self._fresh_buffers()
        run_stages(self._stages, slots, seconds, context)

    def _fresh_buffers(self) -> Slots:
        gpu = self._gpu
        return [
            Tensor(gpu.host.pool.empty(spec.shape, spec.dtype))
            if on_host
            else CudaTensor(gpu.pool.empty(spec.shape, spec.dtype))
            for spec, on_host in self._buffers
        ]

    def _host_stage(self, indices: list[int], loading: CallContext) -> Stage:
        host = self._gpu.host
        stages = host.stages(self._plan, indices, loading)

        def stage(slots: Slots, seconds: Seconds, context: CallContext) -> None:
            guest = CallContext(context.deadline, context.has_left, context.owner, context.client)
            host.queue.run(lambda: stages.run(slots, seconds, guest), guest)

        return stage

    def _cupy_stage(self, index: int) -> Stage:
        gpu, kernel = self._gpu, self._plan.steps[index].launch.run
        assert callable(kernel)
        return python_stage(
            self._plan,
            index,
            lambda *arrays: Temporaries(gpu.pool, gpu.stream).run(kernel, *arrays),
            gpu.meters,
        )


def _slices(plan: Plan, indices: Iterable[int]) -> Iterator[list[int]]:
    steps: list[int] = []
    length = 0.0
    for index in indices:
        if length >= SLICE_LENGTH:
            yield steps
            steps, length = [], 0.0
        steps.append(index)
        length += length_of(plan.steps[index])
    yield steps


def _kind(step: Step) -> str:
    return "host" if step.node.on_host else "cupy" if callable(step.launch.run) else "launches"
