"""A plan made ready to run on a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from cupy.cuda import runtime

from opyard._core.dtypes import DType, NDArray
from opyard._core.lengths import is_symbolic
from opyard._core.spec import Shape
from opyard_service.compiler.plan import Plan, Step
from opyard_service.devices.control import stage_makers
from opyard_service.devices.cuda.gpu import Gpu
from opyard_service.devices.cuda.launches import Launches, length_of
from opyard_service.devices.cuda.memory import CudaTensor, Temporaries
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import PlanMeter
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.sections import Section, Sections
from opyard_service.devices.steps import (
    Seconds,
    Slots,
    Stage,
    StageMaker,
    bound_step,
    in_turn,
    promised,
    python_stage,
    readers_of,
    run_stages,
    steps_before_reply,
)
from opyard_service.ir.binding import Binder
from opyard_service.registry.launch import Grid, View

SLICE_LENGTH = 200
"""Nothing stops a CUDA graph, so one ends with the step that brings it to about 20 ms."""


class GpuMachine:
    """Each stage ends with the GPU idle, so nothing is freed or read while it is being written. The
    host drives a loop, and replays its body's launches as a CUDA graph."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.queue = gpu, gpu.queue

    def require(self, nbytes: int) -> None:
        self._gpu.pool.require(nbytes)

    def allocate(self, shape: Shape, dtype: DType, on_host: bool, varies: bool) -> Tensor:
        if on_host:
            return self._gpu.host.allocate(shape, dtype, on_host, varies)
        return CudaTensor(self._gpu.pool.empty(shape, dtype, varies))

    def constant(self, array: NDArray, *, on_host: bool) -> Tensor:
        tensor = self._gpu.host.constant(array, on_host=True)
        return tensor if on_host else self._gpu.copies_in([tensor.array])[0]

    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        def copy() -> None:
            for target, source in zip(targets, sources, strict=True):
                target[...] = source

        Temporaries(self._gpu.pool, self._gpu.stream).run(copy)

    def beside_turn(self, job: Callable[[], None]) -> None:
        with self._gpu.current():
            Temporaries(self._gpu.pool, self._gpu.uploads).run(job)

    def fetch(self, array: Any) -> NDArray:
        if isinstance(array, np.ndarray):
            return array
        fetched: NDArray = self._gpu.copies_out([array])[0]
        return fetched

    def stages(self, plan: Plan, indices: range, context: CallContext) -> StageMaker:
        runs = (plan.steps[at].launch.run for at in indices)
        # All at once, so that they compile side by side.
        self._gpu.kernels.load((run.source for run in runs if isinstance(run, Grid)), context)
        straight = functools.partial(self._straight, plan, context)
        return in_turn(stage_makers(plan, indices, self, straight))

    def _straight(
        self, plan: Plan, context: CallContext, indices: Sequence[int]
    ) -> list[StageMaker]:
        work = [at for at in indices if not isinstance(plan.steps[at].launch.run, View)]
        makers: list[StageMaker] = []
        for kind, group in itertools.groupby(work, lambda at: _kind(plan.steps[at])):
            if kind == "cupy":
                makers += (functools.partial(self._cupy_stage, plan, at) for at in group)
            elif kind == "host":
                ours = list(group)  # any steps between them are views
                host = self._gpu.host.stages(plan, range(ours[0], ours[-1] + 1), context)
                makers.append(functools.partial(self._host_stage, host))
            else:
                makers.append(functools.partial(self._launches, plan, list(group)))
        if any(_kind(plan.steps[at]) == "cupy" for at in work):
            return [functools.partial(self._on_one_thread, in_turn(makers))]
        return makers

    def _on_one_thread(self, make: StageMaker, binder: Binder, binding: CallContext) -> Stage:
        """CuPy keeps a cuBLAS handle for each thread, with megabytes that no limit would count."""
        inner = make(binder, binding)

        def job(*arguments: Any) -> None:
            runtime.setDevice(self._gpu.index)
            inner(*arguments)

        return lambda *arguments: self.queue.on_own_thread(functools.partial(job, *arguments))

    def _launches(
        self, plan: Plan, indices: list[int], binder: Binder, context: CallContext
    ) -> Stage:
        gpu, steps = self._gpu, {at: bound_step(plan.steps[at], binder) for at in indices}
        runs = (step.launch.run for step in steps.values())
        modules = gpu.kernels.load((run.source for run in runs if isinstance(run, Grid)), context)
        stages = [Launches(plan, each, gpu, modules).run for each in _slices(steps)]
        return functools.partial(run_stages, stages)

    def _host_stage(self, make: StageMaker, binder: Binder, binding: CallContext) -> Stage:
        queue, inner, meter = self._gpu.host.queue, make(binder, binding), PlanMeter()

        def stage(slots: Slots, seconds: Seconds, context: CallContext) -> None:
            guest = CallContext(context.deadline, context.has_left, context.owner, context.client)
            guest.meter = meter
            queue.run(lambda: inner(slots, seconds, guest), guest)

        return stage

    def _cupy_stage(self, plan: Plan, index: int, binder: Binder, _: CallContext) -> Stage:
        gpu, step = self._gpu, bound_step(plan.steps[index], binder)
        kernel = step.launch.run
        assert callable(kernel)
        return python_stage(
            step,
            index,
            lambda *arrays: Temporaries(gpu.pool, gpu.stream).run(kernel, *arrays),
            gpu.meters,
        )


class CudaPlan:
    def __init__(self, plan: Plan, gpu: Gpu, context: CallContext) -> None:
        self.plan, self.gpu = plan, gpu
        on_host = plan.host_slots
        self.uploaded = [
            slot
            for slot, argument in enumerate(plan.arguments)
            if not argument.device and slot in plan.read_slots and slot not in on_host
        ]
        self.downloaded = [at for at, out in enumerate(plan.outputs) if out.slot not in on_host]
        buffers = enumerate(plan.buffers, plan.first_buffer)
        nbytes = sum(spec.nbytes for slot, spec in buffers if slot not in on_host)
        if not is_symbolic(nbytes):  # before any time is spent compiling
            gpu.pool.require(nbytes)
        self.sections = Sections(plan, GpuMachine(gpu), context)
        is_on_gpu = all(_kind(step) == "launches" for step in plan.steps)
        # A card can fail at any step, and a write would then have lost the old values.
        self.may_reply_early = is_on_gpu and not (plan.writes or steps_before_reply(plan))

    def bind(self, binder: Binder, context: CallContext) -> "CudaExecutable":
        with self.gpu.current():
            return CudaExecutable(self, binder, context)


class CudaExecutable:
    def __init__(self, of: CudaPlan, binder: Binder, context: CallContext) -> None:
        self._of, self._plan, self._gpu = of, of.plan, of.gpu
        self._first = Section(of.sections, binder, context)
        sent = sum(binder(of.plan.arguments[slot].spec).nbytes for slot in of.uploaded)
        self._nbytes = self._first.nbytes + sent
        of.gpu.pool.require(self._nbytes)
        work = (step for step in of.plan.steps if not isinstance(step.launch.run, View))
        lengths = (length_of(bound_step(step, binder)) for step in work)
        self._replies_early = of.may_reply_early and sum(lengths) >= 1

    def run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        with self._gpu.memory_admission.of(self._nbytes, context):
            return self._run(inputs, context, seconds)

    def _run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        gpu, of, slots = self._gpu, self._of, self._of.sections.slots(inputs)
        with gpu.current():
            copies = gpu.copies_in([slots[slot].array for slot in of.uploaded])
            for slot, copy in zip(of.uploaded, copies, strict=True):
                slots[slot] = copy
            if self._replies_early and context.wants_early_reply and not context.has_turn:
                return self._start(slots, context)
            last = gpu.queue.run(lambda: self._first.run(slots, seconds, context), context)
            if self._plan.keep:
                return last.kept(slots, gpu.quota)
            arrays = last.sent(slots)
            results = gpu.copies_out([arrays[at] for at in of.downloaded])
            for at, result in zip(of.downloaded, results, strict=True):
                arrays[at] = result
            return arrays

    def _start(self, slots: Slots, context: CallContext) -> list[Tensor]:
        def rest(readers: CallContext) -> None:
            with self._gpu.current():
                self._first.stage(slots, None, readers)

        def prepare() -> tuple[list[Tensor], Callable[[], None]]:
            self._first.fill(slots)
            results = self._first.kept(slots, self._gpu.quota)
            return results, functools.partial(rest, readers_of(results))

        reads = [each.storage for each in slots[: len(self._plan.arguments)]]
        return promised(self._plan, *self._gpu.queue.start(prepare, context, reads))


def _slices(steps: Mapping[int, Step]) -> Iterator[dict[int, Step]]:
    taken: dict[int, Step] = {}
    length = 0.0
    for index, step in steps.items():
        if length >= SLICE_LENGTH:
            yield taken
            taken, length = {}, 0.0
        taken[index] = step
        length += length_of(step)
    yield taken


def _kind(step: Step) -> str:
    return "host" if step.node.on_host else "cupy" if step.launch.is_python else "launches"
